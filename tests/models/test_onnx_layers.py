"""The nodes of ONNX Runtime's own, which ONNX's node cases do not have, and QDQ groups."""

import numpy as np
from absl.testing import absltest, parameterized

from jaxval.frontends.models import open_model
from jaxval.frontends.models.feeds import feeds_for
from jaxval.targets import sessions
from tests import support
from tests.models import building
from tests.models.building import codes, normal

QUANTIZATION = {"s": 0.03, "z": np.uint8(120), "t": 0.07, "u": np.uint8(100), "sw": 0.002}
UNSIGNED = {"w": codes(6, 4, 3, 3, low=0, high=255, dtype=np.uint8), "zw": np.uint8(131)}
MATRIX = {"w": codes(16, 8, low=-60, high=60), "zw": np.int8(0), "b": codes(8, dtype=np.int32)}
VECTORS = {"g": normal(16), "b": normal(16, seed=1)}


def quantized(body, shape="[1,4,6,6]"):
    return f"(uint8{shape} x, uint8{shape} v) => (uint8 y) {{ y = {body} }}"


def floats(body, shape="[2,5,16]"):
    return f"(float{shape} x, float{shape} v) => (float y) {{ {body} }}"


def unshaped(graph):
    return graph.replace("uint8 y)", "uint8[] y)").replace("float y)", "float[] y)")


NODES = {
    "conv": (quantized("QLinearConv <pads=[1,0,1,0]> (x, s, z, w, sw, zw, t, u)"), UNSIGNED),
    "matmul": (quantized("QLinearMatMul(x, s, z, w, sw, zw, t, u)", "[3,16]"), MATRIX),
    "gemm": (quantized("com.microsoft.QGemm(x, s, z, w, sw, zw, b, t, u)", "[3,16]"), MATRIX),
    "add": (quantized("com.microsoft.QLinearAdd(x, s, z, v, t, u, t, z)"), {}),
    "concat": (quantized("com.microsoft.QLinearConcat <axis=1> (t, u, x, s, z, v, t, z)"), {}),
    "leaky_relu": (quantized("com.microsoft.QLinearLeakyRelu <alpha=0.2> (x, s, z, s, u)"), {}),
    "pool": (
        quantized(
            "com.microsoft.QLinearAveragePool <kernel_shape=[2,3], channels_last=1> (x, s, z, s, u)"
        ),
        {},
    ),
    "dynamic": (floats("y = com.microsoft.DynamicQuantizeMatMul(x, w, sw, zw)"), MATRIX),
    "scaled": (
        "(uint8[3,16] x) => (float y) { y = com.microsoft.MatMulIntegerToFloat(x, w, s, sw, z) }",
        MATRIX,
    ),
    **{
        f"four_bits_at_level_{level}": (
            floats(
                "y = com.microsoft.MatMulNBits <K=64, N=8, bits=4, block_size=32,"
                f" accuracy_level={level}> (x, w, scales, zeros)",
                "[3,64]",
            ),
            {
                "w": codes(8, 2, 16, low=0, high=255, dtype=np.uint8),
                "scales": np.abs(normal(16)),
                "zeros": codes(8, low=0, high=255, dtype=np.uint8),
            },
        )
        for level in (0, 4)
    },
    "four_bit_table": (
        "(int64[2,3] x) => (float y) {"
        " y = com.microsoft.GatherBlockQuantized <block_size=16> (w, x, scales) }",
        {"w": codes(5, 16, low=0, high=255, dtype=np.uint8), "scales": np.abs(normal(5, 2))},
    ),
    "fused_matmul": (floats("y = com.microsoft.FusedMatMul <transB=1, alpha=0.3> (x, v)"), {}),
    "skip_norm": (floats("y = com.microsoft.SkipLayerNormalization(x, v, g, b, b)"), VECTORS),
    "heads": (floats("y = com.microsoft.MultiHeadAttention <num_heads=2> (x, v, v)"), {}),
    "attention": (
        floats("y = com.microsoft.Attention <num_heads=2, unidirectional=1> (x, w, b)"),
        {"w": normal(16, 48) / 4, "b": normal(48)},
    ),
    "embedding": (
        "(int32[2,5] x) => (float y) {"
        " y, n = com.microsoft.EmbedLayerNormalization(x, , w, p, , g, b) }",
        VECTORS | {"w": normal(9, 16), "p": normal(5, 16)},
    ),
}
CONVOLUTIONS = """(float[1,3,12,12] x) => (float[] y) {
    a = Conv <pads=[1,1,1,1]> (x, first, bias)  b = Relu(a)
    c = Conv <pads=[1,1,1,1], group=32> (b, depthwise)  d = Clip(c, low, high)
    e = Conv(d, pointwise, bias)  f = Add(e, b)  g = Relu(f)
    h = MaxPool <kernel_shape=[2,2], strides=[2,2]> (g)
    i = Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
        (h, , twice)
    j = Conv(i, last)  y = GlobalAveragePool(j)
}"""
GROUP = """(float[1,4,6,6] x) => (float[] y) {
    q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
    weights = DequantizeLinear <axis=0> (w, sw)  bias = DequantizeLinear <axis=0> (b, sb)
    [conv] c = Conv(d, weights, bias)  r = Relu(c)  p = QuantizeLinear(r, t, z)
    e = DequantizeLinear(p, t, z)
    [hard] h = HardSigmoid(e)  k = QuantizeLinear(h, fine, z)  y = DequantizeLinear(k, fine, z)
}"""


def group_constants(bias_scale=1.0, zero_point=np.uint8(120)):  # noqa: B008
    scales = np.abs(normal(6)) / 300
    given = {"w": codes(6, 4, 3, 3, low=-60, high=60), "b": 20 * codes(6, dtype=np.int32)}
    return (
        QUANTIZATION
        | given
        | {
            "sw": scales,
            "sb": scales * np.float32(0.03 * bias_scale),
            "z": zero_point,
            "fine": 0.01,
        }
    )


@building.needs_onnx
class LayerTest(support.TestCase):
    @parameterized.parameters(*NODES)
    def test_a_node_of_the_runtime_is_judged(self, name):
        graph, constants = NODES[name]
        path = building.onnx_file(self.folder(), unshaped(graph), **QUANTIZATION | constants)
        building.assert_every_layer_is_judged(self, path, "onnxruntime")

    def test_what_the_runtime_makes_of_float_convolutions_is_judged(self):
        filters = {"first": (32, 3, 3, 3), "depthwise": (32, 1, 3, 3), "pointwise": (32, 32, 1, 1)}
        constants = {name: normal(*shape) for name, shape in filters.items()}
        constants |= {"last": normal(20, 32, 1, 1), "bias": normal(32), "low": 0.0, "high": 6.0}
        path = building.onnx_file(
            self.folder(), CONVOLUTIONS, **constants, twice=np.float32([1, 1, 2, 2])
        )
        network = open_model(path)
        inputs = list(feeds_for(network.ports, {}, 0).values())
        _, data = sessions.with_rewritten(network.untouched().data, inputs, sessions.USUAL)
        rewritten = network.rewritten(data)
        kinds = building.assert_every_layer_is_judged(self, path, "onnxruntime", rewritten)
        self.assertNotIn("Relu", kinds)

    @parameterized.parameters(np.uint8(120), np.int8(-8))
    def test_a_group_is_one_layer_whether_or_not_it_is_fused(self, zero_point):
        path = building.onnx_file(self.folder(), GROUP, **group_constants(zero_point=zero_point))
        kinds = building.assert_every_layer_is_judged(self, path, "onnxruntime")
        self.assertEqual(kinds, ["QuantizeLinear", "Conv", "HardSigmoid", "DequantizeLinear"])

    def test_a_bias_in_other_units_is_not_read_as_a_sum_of_codes(self):
        path = building.onnx_file(self.folder(), GROUP, **group_constants(bias_scale=3))
        network = open_model(path)
        values = building.run_here(network, "onnxruntime")
        (reading,) = network.readings(network.layers[1], values)
        self.assertEqual(reading.call.dtype, "float32")

    def test_scales_along_the_summed_axis_are_not_read_as_those_of_columns(self):
        graph = """(uint8[3,8] x) => (uint8[] y) {
            a = DequantizeLinear(x, s, z)  b = DequantizeLinear <axis=0> (w, sw)
            c = MatMul(a, b)  y = QuantizeLinear(c, t, u)
        }"""
        constants = QUANTIZATION | {"w": codes(8, 8), "sw": np.abs(normal(8)) / 100}
        network = open_model(building.onnx_file(self.folder(), graph, **constants))
        values = dict(
            network.constants, x=codes(3, 8, dtype=np.uint8), y=np.zeros((3, 8), np.uint8)
        )
        (reading,) = network.readings(network.layers[0], values)
        self.assertEqual(reading.call.dtype, "float32")

    def test_an_old_softmax_takes_the_trailing_axes_as_one(self):
        graph = "(float[2,3,4] x) => (float[] y) { y = Softmax(x) }"
        path = building.onnx_file(self.folder(), graph, opset=11)
        building.assert_every_layer_is_judged(self, path, "onnxruntime")


if __name__ == "__main__":
    absltest.main()

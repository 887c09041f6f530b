"""The block formats in `ops`, `reference` and `quant`: against each other, and against oracles."""

import functools
import json
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from jaxval import BlockInfo, QArray, QuantInfo, ops, quant, reference
from jaxval.catalog.blocks import sliced
from jaxval.core.block_formats import BLOCK_FORMATS
from jaxval.core.dtypes import E8M0, NARROW_FLOATS
from jaxval.core.encoding import attribute_from_json, to_json
from jaxval.core.quantized import on_host
from tests.blocks import record_torchao

each_quantizer = parameterized.named_parameters(
    (record_torchao.label(attrs), attrs.items()) for attrs in record_torchao.QUANTIZERS
)
needs_onnxruntime = absltest.skipUnless(find_spec("onnxruntime"), "needs ONNX Runtime")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bits(x):
    return np.ascontiguousarray(x).view(np.uint8)


@np.errstate(all="ignore")
def assert_same(actual, expected):
    """Once `expected` is rounded, and with the signs of zeros."""
    actual = np.asarray(actual)
    pair = [x.astype(np.float64) for x in (actual, np.asarray(expected).astype(actual.dtype))]
    assert_array_equal(*pair, strict=True)
    assert_array_equal(*(np.signbit(x) & (x == 0) for x in pair))


@np.errstate(all="ignore")
def awkward(dtype="float32"):
    """Rows of every size from subnormal to the largest, and of zeros, NaN and infinities."""
    x = normal(131, 135) * np.exp2(np.linspace(-150, 126, 131, dtype=np.float32))[:, None]
    x[60], x[61, :32], x[129, 3], x[130, 130], x[70, 40] = -0.0, 0, np.nan, -np.inf, np.inf
    return x.astype(dtype)


class AgreementTest(parameterized.TestCase):
    def assert_agree(self, x, **attrs):
        ours, wanted = ops.quantize_blocks(x, **attrs), reference.quantize_blocks(x, **attrs)
        assert_array_equal(bits(ours.values), bits(wanted.values))
        assert_array_equal(bits(ours.qinfo.scale), bits(wanted.qinfo.scale))
        self.assertEqual(on_host(ours).qinfo, wanted.qinfo)
        assert_same(ops.dequantize(ours), reference.dequantize(wanted))
        return ours

    @each_quantizer
    def test_at_every_magnitude(self, attrs):
        self.assert_agree(awkward(), **dict(attrs))

    @parameterized.parameters(("bfloat16", "mxfp8_e5m2", 0), ("float16", "nvfp4", -2))
    def test_halves_along_another_axis(self, dtype, format, axis):
        x = awkward(dtype).reshape(131, 45, 3)
        found = self.assert_agree(x, format=format, axis=axis)
        last = reference.quantize_blocks(np.moveaxis(x, axis, -1), format=format)
        assert_same(quant.dequantize(found), np.moveaxis(reference.dequantize(last), -1, axis))

    def test_a_short_block_is_one_padded_with_zeros(self):
        x = normal(3, 40)
        short, padded = (
            reference.dequantize(reference.quantize_blocks(each, format="mxfp4"))
            for each in (x, np.pad(x, ((0, 0), (0, 24))))
        )
        assert_array_equal(short, padded[:, :40])

    def test_nan_spoils_its_own_block_only(self):
        x = np.where(np.arange(300) == 130, np.float32(np.nan), 1)
        for name in set(BLOCK_FORMATS) - {"fp8_128x128"}:
            real = reference.dequantize(reference.quantize_blocks(x, format=name))
            spoiled = range(128, 128 + BLOCK_FORMATS[name].length)
            assert_array_equal(np.flatnonzero(np.isnan(real)), spoiled, name)

    def test_under_jit_and_vmap_with_a_traced_tensor_scale(self):
        def quantized(x):
            return quant.quantize_blocks(x, format="nvfp4", tensor_scale=abs(x).max() / 2048)

        x = normal(2, 3, 20)
        found = jax.jit(jax.vmap(lambda x: ops.dequantize(quantized(x))))(x)
        for each, row in zip(found, x):
            wanted = reference.quantize_blocks(
                row, format="nvfp4", tensor_scale=abs(row).max() / 2048
            )
            assert_same(each, reference.dequantize(wanted))

    def test_a_tensor_scale_for_each_batch_is_refused(self):
        codes = jax.vmap(lambda x: ops.quantize_blocks(x, format="nvfp4", tensor_scale=0.5))
        with self.assertRaisesRegex(jaxval.UsageError, "inside the vmap"):
            ops.dequantize(codes(normal(2, 20)))

    def test_a_qarray_enters_and_leaves_a_vmap(self):
        x, quantized = normal(2, 70), functools.partial(ops.quantize_blocks, format="mxfp4")
        wanted = reference.dequantize(reference.quantize_blocks(x, format="mxfp4"))
        assert_same(ops.dequantize(jax.vmap(quantized)(x)), wanted)
        assert_same(jax.vmap(ops.dequantize)(quantized(x)), wanted)

    def test_no_elements(self):
        for shape in (0, 5), (3, 0):
            codes = reference.quantize_blocks(np.zeros(shape, np.float32), format="mxfp4")
            self.assertEqual(reference.dequantize(codes).shape, shape)
        self.assert_agree(np.zeros((3, 0), np.float32), format="mxfp4")

    @parameterized.parameters(*NARROW_FLOATS, E8M0)
    def test_casts_of_every_bfloat16(self, to):
        x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
        ways = [{}, {"saturate": False}]
        ways += [{"round_mode": mode} for mode in ("down", "nearest") if to == E8M0]
        found = jax.jit(lambda x: [ops.cast(x, to=to, **way) for way in ways])(x)
        for way, y in zip(ways, found):
            assert_same(y, reference.cast(x, to=to, **way))
            self.assertEqual(jaxval.compare("cast", y, x, to=to, **way).status, "pass")
        if to != E8M0:
            numbers = ~np.isnan(x.astype(np.float32))
            assert_same(np.asarray(found[1])[numbers], x[numbers].astype(np.float32))
        self.assertTrue(jaxval.compare("cast", np.roll(found[0], 1), x, to=to).failed)


class OracleTest(parameterized.TestCase):
    def recorded(self, name):
        with np.load(record_torchao.FILE) as file:
            return [file[f"{name}/{i}"] for i in range(4)]

    @each_quantizer
    def test_torchao(self, attrs):
        x, codes, scale, real = self.recorded(record_torchao.label(attrs := dict(attrs)))
        ours = reference.quantize_blocks(x, **attrs)
        assert_array_equal(bits(ours.values), codes)
        assert_array_equal(bits(ours.qinfo.scale), scale)
        assert_same(real, reference.dequantize(ours))

    @parameterized.parameters(False, True)
    def test_torchao_groups(self, symmetric):
        x, scale, zero_point, codes = self.recorded(f"groups_{symmetric}")
        qinfo = quant.fit_groups(x, "uint4", group_size=32, symmetric=symmetric)
        assert_array_equal(qinfo.scale, scale)
        assert_array_equal(qinfo.zero_point, zero_point)
        found = reference.quantize(x, out_qinfo=qinfo, to="uint4").values
        result = jaxval.compare("quantize", codes.astype("uint4"), x, out_qinfo=qinfo, to="uint4")
        self.assertEqual(result.status, "pass")
        # torchao multiplies by a reciprocal, and a symmetric group's extreme is a tie.
        is_tie = symmetric & np.isclose(abs(x) / scale.repeat(32, 1), 7.5)
        assert_array_equal(found.astype(np.uint8)[~is_tie], codes[~is_tie])

    @absltest.skipUnless(find_spec("gfloat"), "needs gfloat")
    @parameterized.parameters("mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")
    def test_gfloat(self, format):
        import gfloat.formats

        info = getattr(gfloat.formats, f"format_info_{format.replace('fp4', 'fp4_e2m1')}")
        finite = [row for row in awkward()[::2, :32] if np.isfinite(row).all()]
        x = np.concatenate([finite, record_torchao.inputs({"format": format})[2:4].reshape(-1, 32)])
        theirs = [
            gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)
        ]
        assert_array_equal(
            reference.dequantize(reference.quantize_blocks(x, format=format)), theirs
        )

    def in_onnxruntime(self, op, x, constants, result, domain="", **attrs):
        import onnxruntime
        from onnx import helper, numpy_helper

        names = [f"constant{i}" for i in range(len(constants))]
        nodes = [helper.make_node(op, ["x", *names], ["y"], domain=domain, **attrs)]
        if op == "QuantizeLinear":  # its Python API returns no narrow type
            nodes[0].output[0] = "codes"
            nodes.append(helper.make_node("DequantizeLinear", ["codes", *names], ["y"], **attrs))
        given, returned = (
            [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)]
            for name, dtype in (("x", x.dtype), ("y", np.dtype(result)))
        )
        initial = list(map(numpy_helper.from_array, constants, names))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, op, given, returned, initial)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[
            0
        ]

    @needs_onnxruntime
    @parameterized.parameters("int4", "uint4", "int8", "float8_e4m3fn")
    def test_onnxruntime_blocks(self, to):
        x, rng = normal(70, 6) * 4, np.random.default_rng(0)
        x[:, 0] = np.round(x[:, 0] * 4) / 4
        scale = rng.uniform(0.01, 1, (3, 6)).astype(np.float32)
        scale[:, 0] = 0.5
        zero_point = (rng.integers(0, 5, (3, 6)) * ("int" in to)).astype(to)
        blocks = {"axis": 0, "block_size": 32}
        theirs = self.in_onnxruntime("QuantizeLinear", x, [scale, zero_point], "float32", **blocks)
        qinfo = BlockInfo(scale, zero_point, block=(32, 1))
        for side in ops, reference:
            ours = side.dequantize(side.quantize(x, out_qinfo=qinfo, to=to))
            assert_array_equal(np.float32(ours), theirs)

    @needs_onnxruntime
    @parameterized.product(bits=(4, 8), has_zero_point=(False, True), dtype=("float32", "float16"))
    def test_onnxruntime_matmul_n_bits(self, bits, has_zero_point, dtype):
        x, rng = normal(5, 128).astype(dtype), np.random.default_rng(0)
        w = rng.integers(0, 256, (9, 16 * bits), np.uint8)
        scale = (normal(9, 4, seed=1) / 2**bits).astype(dtype)
        zero = rng.integers(0, 2**bits, (9, 4), np.uint8)
        packed = zero if bits == 8 else zero[:, ::2] | zero[:, 1::2] << 4
        constants = [w.reshape(9, 4, -1), scale, packed][: 2 + has_zero_point]
        sizes = {"K": 128, "N": 9, "bits": bits, "block_size": 32}
        y = self.in_onnxruntime("MatMulNBits", x, constants, dtype, "com.microsoft", **sizes)
        inputs = [x, w, scale, zero][: 3 + has_zero_point]
        result = jaxval.compare("weight_only_matmul", y, *inputs, bits=bits, group_size=32)
        self.assertEqual(result.status, "pass", result)


class MatmulTest(parameterized.TestCase):
    def assert_judged(self, a, b, dtype, **attrs):
        y = np.asarray(ops.matmul(a, b, **attrs))
        self.assertEqual(y.dtype, np.dtype(dtype))
        self.assertEqual(jaxval.compare("matmul", y, a, b, **attrs).status, "pass")
        self.assertTrue(jaxval.compare("matmul", y * y.dtype.type(1.06), a, b, **attrs).failed)

    @parameterized.parameters(
        ("mxfp8_e4m3", "mxfp4", {}),
        ("nvfp4", "nvfp4", {"tensor_scale": 0.011}),
        ("fp8_1x128", "fp8_128x128", {}),
    )
    def test_two_block_operands(self, left, right, attrs):
        a = reference.quantize_blocks(normal(2, 5, 200), format=left, **attrs)
        b = reference.quantize_blocks(normal(200, 130, seed=1), format=right, axis=0, **attrs)
        assert_array_equal(
            reference.matmul(a, b), reference.dequantize(a) @ reference.dequantize(b)
        )
        self.assert_judged(a, b, "float32")

    @parameterized.parameters(("float32", "int8"), ("bfloat16", "uint4"))
    def test_floats_times_groups(self, dtype, codes):
        w = normal(30, 200)
        w = quant.quantize(w, quant.fit_groups(w, codes, group_size=64), codes)
        self.assert_judged(normal(7, 200, seed=1).astype(dtype), w, dtype, transpose_b=True)

    def test_scales_whose_operands_float32_cannot_hold(self):
        codes = np.full((1, 32), 448, "float8_e4m3fn")
        a, b = (QArray(codes, BlockInfo(np.array(2.0**k, E8M0), block=32)) for k in (127, -127))
        self.assertEqual(ops.matmul(a, b, transpose_b=True).item(), 32 * 448**2)

    def test_the_activations_have_a_gradient(self):
        w = reference.quantize_blocks(normal(40, 3), format="mxfp4", axis=0)
        found = jax.grad(lambda x: ops.matmul(x, w).sum())(normal(40))
        assert_same(found, reference.dequantize(w).sum(1))


class FakeQuantizationTest(parameterized.TestCase):
    def test_blocks_pass_the_gradient_straight_through(self):
        x, weights = awkward("bfloat16"), normal(131, 135).astype("bfloat16")
        y, pull = jax.vjp(functools.partial(quant.fake_quant_blocks, format="mxfp4"), x)
        assert_same(y, reference.dequantize(reference.quantize_blocks(x, format="mxfp4")))
        assert_same(pull(weights)[0], weights)

    @parameterized.parameters(
        ("int4", [0.5, 3.5, -2], [0.375 + 7, 0.125]),
        ("float4_e2m1fn", [0.25, 3, -2], [-0.125 + 6, 0.125]),
    )
    def test_each_group_learns_its_scale(self, dtype, values, by_scale):
        def faked(x, scale):
            return quant.fake_quant(x, BlockInfo(scale, block=2), dtype)

        y, pull = jax.vjp(faked, jnp.array([0.3125, 99, -2.25]), jnp.array([0.5, 2]))
        self.assertEqual(
            [each.tolist() for each in (y, *pull(jnp.ones(3)))], [values, [1, 0, 1], by_scale]
        )


class BlockInfoTest(parameterized.TestCase):
    def test_it_survives_json_and_any_slice(self):
        x = reference.quantize_blocks(awkward(), format="nvfp4", tensor_scale=0.3)
        qinfo = attribute_from_json(json.loads(json.dumps(to_json(x.qinfo), allow_nan=False)))
        self.assertEqual((qinfo, qinfo.scale.dtype), (x.qinfo, x.qinfo.scale.dtype))
        for axis, part in (0, slice(5, 9)), (1, slice(32, 70)), (1, slice(7, 135)):
            wanted = reference.dequantize(x).take(range(part.start, part.stop), axis)
            assert_array_equal(reference.dequantize(sliced(x, axis, part)), wanted)

    def test_refusals(self):
        codes, ones = np.zeros((4, 40), np.int8), np.ones((4, 2), np.float32)
        x, plain = QArray(codes, BlockInfo(ones, block=32)), QArray(codes, QuantInfo(1.0))
        for words, call in {
            "has (4, 3) blocks": lambda: QArray(codes, BlockInfo(ones, block=16)),
            "has (4, 2) blocks": lambda: QArray(codes, BlockInfo(ones[:, :1], block=32)),
            "more axes": lambda: QArray(codes, BlockInfo(1, block=(1, 1, 32))),
            "positive integers": lambda: BlockInfo(ones, block=0),
            "scale must be floats": lambda: BlockInfo(ones.astype(np.uint8)),
            "zero_point must be one number": lambda: BlockInfo(ones, [1, 2, 3]),
            "need a BlockInfo": lambda: QArray(codes.astype("float8_e5m2"), QuantInfo(1.0)),
            "dequantize x first": lambda: ops.exp(x),
            "dequantize w first": lambda: ops.fully_connected(plain, x),
            "not qasymm8_signed": lambda: ops.matmul(plain, x, transpose_b=True),
            "so b must too": lambda: ops.matmul(x, np.ones((40, 2), np.float32)),
            "a single scale": lambda: ops.neg(plain, out_qinfo=x.qinfo),
            "is for nvfp4": lambda: quant.quantize_blocks(ones, format="mxfp4", tensor_scale=1),
            "an integer type": lambda: quant.fit_groups(ones, "float8_e5m2"),
        }.items():
            with self.assertRaises(jaxval.UsageError, msg=words) as refusal:
                call()
            self.assertIn(words, str(refusal.exception))


if __name__ == "__main__":
    absltest.main()

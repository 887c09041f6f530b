"""Each of LiteRT's operators passes as the runtime computes it, and fails once it is spoiled."""

import numpy as np
from absl.testing import absltest, parameterized

from tests import support
from tests.models import building
from tests.models.building import LiteRtModel, codes, normal

IMAGE = (1, 6, 5, 4)
X = object()
"""Stands for the input."""
WINDOW = {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 2}
RELU6, VALID = {"fusedActivationFunction": 3}, {"padding": 1}
# The kind, the inputs, the shape of the output, and any options.
NODES = [
    ("AVERAGE_POOL_2D", [X], (1, 3, 5, 4), "Pool2D", WINDOW | RELU6),
    ("MAX_POOL_2D", [X], (1, 2, 4, 4), "Pool2D", WINDOW | VALID),
    ("ADD", [X, X], IMAGE, "Add", RELU6),
    ("MUL", [X, X], IMAGE, "Mul", {}),
    ("LEAKY_RELU", [X], IMAGE, "LeakyRelu", {"alpha": 0.25}),
    ("PAD", [X, [[0, 0], [1, 0], [0, 2], [0, 0]]], (1, 7, 7, 4), "", {}),
    ("MIRROR_PAD", [X, [[0, 0], [1, 0], [0, 2], [0, 0]]], (1, 7, 7, 4), "MirrorPad", {"mode": 1}),
    ("CONCATENATION", [X, X], (1, 6, 5, 8), "Concatenation", {"axis": -1}),
    ("RESHAPE", [X, [6, -1]], (6, 20), "", {}),
    ("TRANSPOSE", [X, [0, 3, 1, 2]], (1, 4, 6, 5), "", {}),
    ("SLICE", [X, [0, 1, 2, 0], [1, 3, -1, 4]], (1, 3, 3, 4), "", {}),
    (
        "STRIDED_SLICE",
        [X, [0, 5, 1, 0], [1, 0, 2, 4], [1, -2, 1, 1]],
        (1, 3, 4),
        "StridedSlice",
        {"endMask": 2, "shrinkAxisMask": 4},
    ),
    ("GATHER", [X, [3, 0]], (1, 6, 2, 4), "Gather", {"axis": 2}),
    ("PACK", [X, X], (1, 2, 6, 5, 4), "Pack", {"valuesCount": 2, "axis": 1}),
    ("DEPTH_TO_SPACE", [X], (1, 12, 10, 1), "DepthToSpace", {"blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [X, [2, 2], [[0, 0], [1, 0]]], (4, 3, 3, 4), "", {}),
    ("REDUCE_MAX", [X, [1, -1, 1]], (1, 5), "Reducer", {}),
    *(
        ("RESIZE_NEAREST_NEIGHBOR", [X, [8, 7]], (1, 8, 7, 4), "ResizeNearestNeighbor", options)
        for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
]
FLOAT_NODES = [
    ("RESIZE_BILINEAR", [X, [8, 7]], (1, 8, 7, 4), "ResizeBilinear", {"halfPixelCenters": True}),
    ("L2_POOL_2D", [X], (1, 3, 5, 4), "Pool2D", WINDOW),
    ("MEAN", [X, [1, 2]], (1, 1, 1, 4), "Reducer", {"keepDims": True}),
    ("SOFTMAX", [X], IMAGE, "Softmax", {"beta": 0.5}),
    ("PRELU", [X, normal(1, 1, 4)], IMAGE, "", {}),
    ("HARD_SWISH", [X], IMAGE, "", {}),
    ("L2_NORMALIZATION", [X], IMAGE, "L2Norm", {}),
    ("ADD_N", [X, X, X], IMAGE, "", {}),
    ("BATCH_MATMUL", [X, X], (1, 6, 5, 5), "BatchMatMul", {"adjY": True}),
]
STRIDES = {"strideH": 2, "strideW": 1}
# The kind, the shape of the weights, their axis of channels, the output's shape and the options.
PRODUCTS = [
    ("CONV_2D", (3, 3, 2, 4), 0, (1, 3, 5, 3), "Conv2D", STRIDES | RELU6),
    ("DEPTHWISE_CONV_2D", (1, 3, 3, 8), 3, (1, 3, 5, 8), "DepthwiseConv2D", STRIDES),
    ("FULLY_CONNECTED", (7, 20), 0, (6, 7), "FullyConnected", {}),
    ("TRANSPOSE_CONV", (3, 3, 2, 4), 0, (1, 12, 5, 3), "TransposeConv", STRIDES),
]
CODES = np.int8, (0.05, -7)


@building.needs_litert
class LayerTest(support.TestCase):
    def assert_judged(self, model, target="litert"):
        return building.assert_every_layer_is_judged(self, model.saved(self.folder()), target)

    def test_operators(self):
        for described, nodes in (((), NODES + FLOAT_NODES), (CODES, NODES)):
            model = LiteRtModel()
            x = model.input(IMAGE, *described)
            for kind, inputs, shape, options, values in nodes:
                operands = [x if each is X else each for each in inputs]
                model.node(kind, operands, model.tensor(shape, *described), options, **values)
            self.assertLen(self.assert_judged(model), len(nodes))

    @parameterized.product(
        target=("litert", "litert-optimized", "litert-xnnpack"), mode=("float", "int8", "hybrid")
    )
    def test_products(self, target, mode):
        model, described = LiteRtModel(), CODES if mode == "int8" else ()
        x = model.input(IMAGE, *described)
        for kind, taps, axis, shape, options, values in PRODUCTS:
            scales, bias = np.linspace(0.001, 0.003, taps[axis]), normal(taps[axis])
            w = (
                normal(*taps)
                if mode == "float"
                else model.constant(codes(*taps), (scales, 0, axis))
            )
            if mode == "int8":
                bias = model.constant(9 * codes(len(bias), dtype=np.int32), (0.05 * scales, 0))
            inputs = [list(shape), w, x, bias] if kind == "TRANSPOSE_CONV" else [x, w, bias]
            values = values | ({"depthMultiplier": 2} if axis else {})
            model.node(kind, inputs, model.tensor(shape, *described), options, **values)
        self.assert_judged(model, target)

    def test_conversions_and_several_outputs(self):
        model = LiteRtModel()
        x = model.node("QUANTIZE", [model.input(IMAGE)], model.tensor(IMAGE, *CODES))
        halves = [model.tensor((1, 6, 5, 2), *CODES) for _ in range(2)]
        x = model.node("SPLIT", [np.array(3, np.int32), x], halves, "Split", numSplits=2)
        x = model.node("QUANTIZE", [x], model.tensor((1, 6, 5, 2), np.uint8, (0.05, 121)))
        model.node("DEQUANTIZE", [x], model.tensor((1, 6, 5, 2)))
        self.assert_judged(model)

    def test_sparse_float16_weights_are_unpacked_with_their_layer(self):
        model = LiteRtModel()
        schema, sparse = model.schema, model.constant(normal(6).astype(np.float16))

        def level(size, segments=None, indices=None):
            if segments is None:
                return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)
            vectors = [
                (schema.SparseIndexVector.Int32Vector, schema.Int32VectorT(each))
                for each in (segments, indices)
            ]
            return schema.DimensionMetadataT(
                schema.DimensionType.SPARSE_CSR, 0, *vectors[0], *vectors[1]
            )

        # Three blocks of one row by two columns.
        levels = [level(3), level(0, [0, 2, 2, 3], [0, 1, 1]), level(2)]
        model.graph.tensors[sparse].shape = [3, 4]
        model.graph.tensors[sparse].sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
        w = model.node("DENSIFY", [sparse], model.tensor((3, 4), np.float16))
        w = model.node("DEQUANTIZE", [w], model.tensor((3, 4)))
        inputs = [model.input((5, 4)), w, normal(3)]
        model.node("FULLY_CONNECTED", inputs, model.tensor((5, 3)), "FullyConnected")
        self.assertEqual(self.assert_judged(model), ["FULLY_CONNECTED"])


if __name__ == "__main__":
    absltest.main()

"""Raw int32 accumulators, and weights with a zero point for each channel."""

import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_array_equal

import jaxval
from benchmarks.runtimes import uses_runtime
from jaxval import QArray, QuantInfo, ops, reference
from jaxval.core.quantized import values_of
from jaxval.targets.runtimes import load_runtime
from jaxval.verdict.integer import suspects
from tests.verdict.test_integer_causes import drawn, in_pairs

OUT = {"out_qinfo": QuantInfo(0.4, 128)}
ZEROS = np.array([100, 120, 140, 7])
PAD = ((1, 1), (2, 0))


def weights(shape, storage=np.uint8, zeros=ZEROS):
    return drawn(shape, storage, zeros, np.geomspace(0.011, 0.037, len(zeros)), seed=1)


class ZeroPointsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("conv2d", (1, 5, 5, 4), (3, 3, 2, 4), 3, {"groups": 2, "padding": PAD}),
        ("conv2d", (1, 4, 4, 4), (4, 4, 4, 4), 0, {"layout": "NCHW", "padding": PAD}),
        ("conv_transpose2d", (1, 3, 3, 4), (2, 2, 4, 4), 2, {"groups": 2, "stride": (2, 2)}),
        ("fully_connected", (4, 4), (4, 4), 0, {}),
        ("matmul", (2, 4, 4), (2, 4, 4), 2, {}),
        ("matmul", (4,), (4, 4), 0, {"transpose_b": True}),
    )
    def test_each_channel_has_its_own(self, op, x_shape, w_shape, axis, attrs):
        x, w = drawn(x_shape, np.uint8, 121), weights(w_shape)
        reals = reference.dequantize(x), reference.dequantize(w, axis=axis)
        codes = np.clip(np.rint(getattr(reference, op)(*reals, **attrs) / 0.4) + 128, 0, 255)
        for side in (ops, reference):
            y = getattr(side, op)(x, w, **attrs, **OUT)
            assert_array_equal(y.values, codes)
        self.assertEqual(jaxval.compare(op, y, x, w, **attrs, **OUT).status, "pass")
        shared = QArray(w.values, QuantInfo(w.qinfo.scale, 100))
        self.assertEqual(jaxval.compare(op, y, x, shared, **attrs, **OUT).status, "fail")

    def test_a_batch_that_is_judged_in_blocks_keeps_them_all(self):
        a, b = drawn((40, 64, 64), np.uint8, 121), weights((40, 64, 64), zeros=np.arange(90, 154))
        y = reference.matmul(a, b, **OUT)
        self.assertEqual(jaxval.compare("matmul", y, a, b, **OUT).status, "pass")

    @parameterized.parameters("conv2d", "matmul", "integer_conv2d", "integer_matmul")
    def test_onnxruntime_agrees(self, op):
        if not uses_runtime("onnxruntime"):
            self.skipTest("onnxruntime is not installed, or this is a run for the GPU")
        x_shape, w_shape = ((1, 5, 5, 3), (3, 3, 3, 4)) if "conv" in op else ((9, 6), (6, 4))
        x = drawn(x_shape, np.uint8, 121)
        w = weights(w_shape, zeros=ZEROS[:1].repeat(4) if op == "integer_conv2d" else ZEROS)
        attrs = ({"padding": PAD} if "conv" in op else {}) | ({} if "integer" in op else OUT)
        try:
            theirs = getattr(load_runtime("onnxruntime"), op)(x, w, **attrs)
        except NotImplementedError as refusal:
            self.assertEqual(op, "conv2d", refusal)
            self.skipTest("this release has no zero point for each channel of a convolution")
        assert_array_equal(values_of(theirs), values_of(getattr(reference, op)(x, w, **attrs)))


class AccumulatorTest(parameterized.TestCase):
    def test_rows_and_columns_have_zero_points_and_scales_do_not_count(self):
        a, b = weights((6, 4)), weights((6, 3), np.int8, np.array([-5, 0, 9]))
        sums = np.int32((a.values - ZEROS).T @ (b.values - b.qinfo.zero_point))
        for side in (ops, reference):
            assert_array_equal(side.integer_matmul(a, b, transpose_a=True), sums, strict=True)
        with self.assertRaisesRegex(jaxval.UsageError, "4 entries, not one for each row"):
            reference.integer_matmul(a, drawn((4, 2), np.int8, 0))

    def test_a_sum_past_int32_wraps(self):
        x = QArray(np.full(40_000, 255, np.uint8), QuantInfo(1.0))
        for side in (ops, reference):
            self.assertEqual(side.integer_matmul(x, x), 40_000 * 255**2 - 2**32)

    def test_a_sum_that_is_off_by_one_fails(self):
        x = QArray(np.full(2001, 255, np.uint8), QuantInfo(1.0))
        rounded = np.int32(np.float32(2001 * 255**2))
        self.assertEqual(jaxval.compare("integer_matmul", np.asarray(rounded), x, x).status, "fail")

    @parameterized.parameters(
        (121, False, ""),
        (0, False, suspects.PADDED_WITH_0),
        (121, True, suspects.PAIRS_SATURATE),
    )
    def test_the_causes_of_a_convolution(self, pad_code, saturates, cause):
        x, w = drawn((1, 5, 5, 4), np.uint8, 121), weights((1, 1, 4, 4), np.int8, ZEROS - 90)
        image = np.pad(np.int64(x.values), ((0, 0), *PAD, (0, 0)), constant_values=pad_code)
        rows, filters = image[..., None, :], np.int64(w.values[0, 0].T)
        products, exact = rows * filters, (rows - 121) * (filters - w.qinfo.zero_point[:, None])
        raw = in_pairs(products) if saturates else products.sum(-1)
        y = np.int32(raw + (exact - products).sum(-1))
        result = jaxval.compare("integer_conv2d", y, x, w, padding=PAD)
        self.assertEqual((result.failed, result.cause), (bool(cause), cause))

    def test_a_check_names_saturating_pairs_and_shrinks_the_zero_points_too(self):
        def kernel(a, b):
            if a.values.dtype == b.values.dtype:
                return reference.integer_matmul(a, b)
            products = np.int64(a.values)[:, None] * b.values.T
            return np.int32(reference.integer_matmul(a, b) + in_pairs(products) - products.sum(-1))

        shapes = [((5, 8), (8, 6))]
        options = {"dtypes": "qasymm8", "arrays": "numpy", "opt_in": "per_channel"}
        report = jaxval.check("integer_matmul", kernel, shapes=shapes, **options)
        self.assertEqual({each.cause for each in report.failures}, {suspects.PAIRS_SATURATE})
        failure = next(each for each in report.failures if "per_row" in each.id)
        self.assertEqual(report.shrunk(failure).call.shapes, ((1, 2), (2, 1)))


if __name__ == "__main__":
    absltest.main()

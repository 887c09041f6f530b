"""The NumPy reference against worked examples, naive loops and mpmath."""

import itertools
import math
import warnings
from fractions import Fraction
from unittest import mock

import mpmath
import numpy as np
from absl.testing import absltest, parameterized
from numpy.testing import assert_allclose, assert_array_equal

from jaxval.core.activations import DEFAULT_PARAMETERS
from jaxval.core.dtypes import FLOATS, element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import (
    acl,
    convolution,
    error_function,
    movement,
    pooling,
    quantization,
    reduction,
    unary,
)

INF, NAN = math.inf, math.nan
ARITHMETICS = (None, *acl.ARITHMETICS)


def signed(codes, scale=1.0, zero_point=0):
    return QArray(np.array(codes, np.int8), QuantInfo(scale, zero_point))


def draw(rng, low, high, count):
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def small_integers(rng, shape):
    """Values whose sums are exact in any order, but for a few that are not finite."""
    special = rng.choice([INF, -INF, NAN], shape)
    return np.where(rng.random(shape) < 0.01, special, rng.integers(-9, 10, shape))


def nearest(value: Fraction) -> int:
    return math.floor(abs(value) + Fraction(1, 2)) * (1 if value > 0 else -1)


def pool_case(rng, rank):
    window = draw(rng, 1, 5, rank)
    padding = tuple(draw(rng, 0, taps - 1, 2) for taps in window)
    sizes = [max(k - sum(p), 1) + int(rng.integers(7 - rank)) for k, p in zip(window, padding)]
    geometry = {"window": window, "stride": draw(rng, 1, 3, rank), "padding": padding}
    return (2, *sizes, 2), geometry | {"ceil_mode": bool(rng.integers(2))}


def naive_windows(x, window, stride, padding, ceil_mode):
    """The output shape, and each output's index, input cells and size with the padding."""
    starts = []
    for size, taps, step, (before, after) in zip(x.shape[1:], window, stride, padding):
        steps = (size + before + after - taps) / step
        count = (math.ceil(steps) if ceil_mode else math.floor(steps)) + 1
        starts.append([i * step - before for i in range(count) if i * step - before < size])
    shape, windows = (len(x), *map(len, starts), x.shape[-1]), []
    for index in np.ndindex(shape):
        spans = [
            range(first[i], min(first[i] + taps, size + after))
            for first, i, taps, size, (_, after) in zip(
                starts, index[1:], window, x.shape[1:], padding
            )
        ]
        places = list(itertools.product(*spans))
        inside = [p for p in places if all(0 <= i < size for i, size in zip(p, x.shape[1:]))]
        windows.append((index, [x[index[0], *p, index[-1]] for p in inside], len(places)))
    return shape, windows


def naive_pool(x, kind, exclude_padding, **geometry):
    """Adds one cell at a time, in the dtype of `x`."""
    shape, windows = naive_windows(x, **geometry)
    y = np.zeros(shape, x.dtype)
    with np.errstate(all="ignore"):
        for index, cells, padded_size in windows:
            count = len(cells) if exclude_padding else padded_size
            y[index] = {
                "max": np.max(cells),
                "sum": sum(cells),
                "avg": sum(cells) / count,
                "l2": np.sqrt(sum(cell * cell for cell in cells) / count),
            }[kind]
    return y


def conv_case(rng, rank):
    kernel, dilation = draw(rng, 1, 3, rank), draw(rng, 1, 2, rank)
    padding = tuple(draw(rng, 0, 2, 2) for _ in kernel)
    sizes = [
        max((taps - 1) * spacing + 1 - sum(widths), 1) + int(rng.integers(3))
        for taps, spacing, widths in zip(kernel, dilation, padding)
    ]
    batch, inputs, outputs = draw(rng, 1, 3, 3)
    geometry = {"stride": draw(rng, 1, 3, rank), "padding": padding, "dilation": dilation}
    return (batch, *sizes, inputs), (*kernel, inputs, outputs), geometry


def naive_correlate(x, w, stride, padding, dilation):
    sizes = [
        (size + sum(widths) - (taps - 1) * spacing - 1) // step + 1
        for size, taps, step, widths, spacing in zip(
            x.shape[1:], w.shape, stride, padding, dilation
        )
    ]
    y = np.zeros((len(x), *sizes, w.shape[-1]))
    for output, tap in itertools.product(np.ndindex(*sizes), np.ndindex(w.shape[:-2])):
        cell = [
            i * step + j * spacing - before
            for i, j, step, spacing, (before, _) in zip(output, tap, stride, dilation, padding)
        ]
        if all(0 <= i < size for i, size in zip(cell, x.shape[1:])):
            with np.errstate(all="ignore"):
                y[:, *output] += (x[:, *cell, :, None] * w[tap]).sum(axis=1)
    return y


class ReferenceTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(0)
        self.enter_context(warnings.catch_warnings(action="error"))


class PoolingTest(ReferenceTestCase):
    @parameterized.product(kind=("max", "avg", "l2"), exclude_padding=(True, False))
    def test_matches_loops(self, kind, exclude_padding):
        for _ in range(15):
            shape, attributes = pool_case(self.rng, 2)
            attributes |= {"kind": kind, "exclude_padding": exclude_padding}
            x = small_integers(self.rng, shape)
            expected = naive_pool(x, **attributes)
            assert_allclose(pooling.pool2d(x, **attributes), expected, rtol=1e-15, strict=True)
            planar = pooling.pool2d(np.moveaxis(x, -1, 1), layout="NCHW", **attributes)
            assert_allclose(np.moveaxis(planar, 1, -1), expected, rtol=1e-15)
            self.assertEqual(pooling.output_shape(shape, **attributes), expected.shape)

    @parameterized.product(layout=("NWC", "NDHWC"), dtype=(np.float32, np.int32))
    def test_building_blocks_take_any_rank_and_keep_the_dtype(self, layout, dtype):
        for _ in range(3):
            shape, geometry = pool_case(self.rng, len(layout) - 2)
            x = self.rng.integers(-9, 3, shape).astype(dtype)
            for kind, block in ("sum", pooling.window_sum), ("max", pooling.window_max):
                expected = naive_pool(x, kind, True, **geometry)
                assert_array_equal(block(x, layout=layout, **geometry), expected, strict=True)
            counts = pooling.divisor(shape, layout=layout, exclude_padding=True, **geometry)
            ones = pooling.window_sum(np.ones(shape), layout=layout, **geometry)
            assert_array_equal(ones / counts, 1)

    def test_ceil_mode_drops_a_window_past_the_input_and_never_counts_overhang(self):
        row = {"kind": "avg", "ceil_mode": True, "exclude_padding": False, "stride": (1, 2)}
        x = np.array([2.0, 4.0, 6.0]).reshape(1, 1, 3, 1)
        assert_array_equal(pooling.pool2d(x, window=(1, 2), **row).ravel(), [3, 6])
        padded = pooling.pool2d(x, window=(1, 2), padding=((0, 0), (1, 1)), **row)
        assert_array_equal(padded.ravel(), [1, 5])

    def test_global(self):
        x = self.rng.normal(size=(2, 5, 7, 3))
        y = pooling.pool2d(x, kind="avg", window=None)
        assert_allclose(y, x.mean((1, 2), keepdims=True), strict=True)

    @parameterized.parameters(("avg", 1), ("avg", -1), ("l2", 1))
    def test_a_tie_that_needs_a_third_is_still_a_tie(self, kind, sign):
        x = signed(np.reshape([sign * 7] + [0] * 8, (1, 3, 3, 1)), 9 if kind == "avg" else 3)
        y = pooling.pool2d(x, kind=kind, window=None, out_qinfo=QuantInfo(14))
        self.assertEqual(y.values.item(), sign)

    @parameterized.product(kind=("max", "avg"), many_sums=(0, 10**6))
    def test_acl_sums_float32_in_row_order(self, kind, many_sums):
        self.enter_context(mock.patch.object(acl, "_MANY_SUMS", many_sums))
        for _ in range(10):
            shape, attributes = pool_case(self.rng, 2)
            attributes |= {"kind": kind, "exclude_padding": False}
            x = signed(self.rng.integers(-128, 128, shape), 0.1, 3)
            expected = acl.quantize(naive_pool(acl.dequantize(x), **attributes), x.qinfo, np.int8)
            actual = pooling.pool2d(x, arithmetic="acl", **attributes)
            assert_array_equal(actual.values, expected.values, strict=True)


class ConvolutionTest(ReferenceTestCase):
    @parameterized.product(spatial=("W", "HW", "DHW"), block_elements=(1, 100, 10**6))
    def test_correlate_matches_loops(self, spatial, block_elements):
        self.enter_context(mock.patch.object(convolution, "_BLOCK_ELEMENTS", block_elements))
        for _ in range(15):
            x_shape, w_shape, geometry = conv_case(self.rng, len(spatial))
            x, w = small_integers(self.rng, x_shape), small_integers(self.rng, w_shape)
            expected = naive_correlate(x, w, **geometry)
            actual = convolution.correlate(x, w, layout=f"N{spatial}C", **geometry)
            assert_array_equal(actual, expected, strict=True)

            x = np.moveaxis(x, -1, 1).astype(np.float32)
            w = np.moveaxis(w, (-1, -2), (0, 1)).astype(np.float32)
            geometry["layout"] = f"NC{spatial}"
            expected = np.moveaxis(expected, -1, 1).astype(np.float32)
            assert_array_equal(convolution.correlate(x, w, **geometry), expected, strict=True)
            self.assertEqual(convolution.output_shape(x.shape, w.shape, **geometry), expected.shape)

    def test_an_infinite_weight_skips_padding_but_not_zeros(self):
        x, w = np.reshape([0.0, 1, 2], (1, 1, 1, 3, 1)), np.reshape([INF, 1], (1, 1, 2, 1, 1))
        y = convolution.conv3d(x, w, padding=((0, 0), (0, 0), (1, 0)))
        assert_array_equal(y.ravel(), [0, NAN, INF])

    @parameterized.product(width=(1, 40), inputs=(1, 40), outputs=(1, 40))
    def test_no_matrix_shape_loses_infinity_times_zero(self, width, inputs, outputs):
        for a, b in (0.0, INF), (INF, 0.0):
            x, w = np.full((1, 1, 1, width, inputs), a), np.full((1, 1, 1, inputs, outputs), b)
            assert_array_equal(convolution.conv3d(x, w), NAN)

    def test_bias_comes_before_the_activation(self):
        x, w = np.ones((1, 1, 1, 1, 1), np.float16), np.ones((3, 1, 1, 1, 1), np.float16)
        bias = np.array([-4, 2, 9], np.float16)
        y = convolution.conv3d(x, w, bias, activation="relu6", layout="NCDHW")
        assert_array_equal(y, np.reshape([0.0, 3, 6], (1, 3, 1, 1, 1)), strict=True)

    def test_quantized_per_channel_matches_fractions(self):
        for _ in range(10):
            x_shape, w_shape, geometry = conv_case(self.rng, 3)
            scales = self.rng.choice([0.05, 0.1, 0.25], w_shape[-1])
            x = signed(self.rng.integers(-128, -120, x_shape), 0.5, -130)
            w = signed(self.rng.integers(-4, 9, w_shape), scales, 2)
            bias = self.rng.integers(-99, 99, w_shape[-1], np.int32)
            y = convolution.conv3d(x, w, bias, out_qinfo=QuantInfo(0.1, 5), **geometry)
            totals = naive_correlate(x.values + 130.0, w.values - 2.0, **geometry) + bias
            for index, total in np.ndenumerate(totals):
                real = Fraction(total) * Fraction(float(w.qinfo.scale[index[-1]])) / 2
                code = nearest(real / Fraction(y.qinfo.scale)) + 5
                self.assertEqual(y.values[index], min(max(code, -128), 127))

    def requantized(self, totals, x_scale, w_scale, **attributes):
        x = signed(np.zeros((1, 1, 1, 1, 1)), x_scale)
        w = signed(np.zeros((1, 1, 1, 1, len(totals))), w_scale)
        bias = np.array(totals, np.int32)
        y = convolution.conv3d(x, w, bias, out_qinfo=QuantInfo(1.0, 10), **attributes)
        return (y.values.ravel().astype(int) - 10).tolist()

    @parameterized.parameters(
        (None, 0.75, [1, 2, 4, -2]),
        ("acl", 0.75, [0, 1, 3, -2]),
        ("acl-opencl", 0.75, [0, 1, 3, -2]),
        ("acl-2023", 0.75, [1, 2, 4, -1]),
        (None, 0.25, [0, 1, 1, -1]),
        ("acl", 0.25, [0, 1, 1, 0]),
        ("acl-2023", 0.25, [1, 1, 2, -1]),
    )
    def test_requantization(self, arithmetic, multiplier, expected):
        actual = self.requantized([1, 2, 5, -2], multiplier, 1.0, arithmetic=arithmetic)
        self.assertEqual(actual, expected)

    @parameterized.product(arithmetic=ARITHMETICS, scale=(1e-30, 1e-20, 1e-6, 1e3, 1e15, 1e30))
    def test_extreme_multipliers(self, arithmetic, scale):
        totals = [-(2**31), -1, 0, 1, 2**31 - 1]
        expected = [0] * 5 if scale < 1 else [-138, -138, 0, 117, 117]
        self.assertEqual(self.requantized(totals, scale, scale, arithmetic=arithmetic), expected)

    @parameterized.parameters((None, [5, 0]), ("acl", [4, 1]))
    def test_only_acl_rounds_before_the_activation(self, arithmetic, expected):
        actual = self.requantized([9, 2], 0.25, 1.0, activation="square", arithmetic=arithmetic)
        self.assertEqual(actual, expected)


class MovementTest(ReferenceTestCase):
    def test_matches_the_index_formula(self):
        x = self.rng.normal(size=(2, 3, 4, 2))
        attributes = {"block": (2, 3), "padding": ((1, 0), (2, 3))}
        padded = np.pad(x, ((0, 0), *attributes["padding"], (0, 0)))
        y = movement.space_to_batch(x, **attributes)
        self.assertEqual(y.shape, (12, 2, 3, 2))
        self.assertEqual(movement.output_shape(x.shape, **attributes), y.shape)
        for i, j, n, h, w in np.ndindex(2, 3, 2, 2, 3):
            assert_array_equal(y[(i * 3 + j) * 2 + n, h, w], padded[n, h * 2 + i, w * 3 + j])
        planar = movement.space_to_batch(np.moveaxis(x, -1, 1), layout="NCHW", **attributes)
        assert_array_equal(np.moveaxis(planar, 1, -1), y)

    @parameterized.parameters((-7, -7), (300, 127), (-300, -128))
    def test_pads_with_the_clamped_zero_point(self, zero_point, code):
        x = signed([[[[5]]]], 0.5, zero_point)
        y = movement.space_to_batch(x, block=(1, 2), padding=((0, 0), (1, 0)))
        assert_array_equal(y.values.ravel(), np.array([code, 5], np.int8), strict=True)
        self.assertEqual(y.qinfo, x.qinfo)


class ReductionTest(ReferenceTestCase):
    @parameterized.product(axes=((0,), (-1, 0), (2, 0, 1)), keepdims=(False, True))
    def test_mean(self, axes, keepdims):
        attributes = {"axes": axes, "keepdims": keepdims}
        codes = self.rng.integers(-128, 128, (2, 3, 4))
        expected = codes.mean(axes, keepdims=keepdims)
        y = reduction.reduce_mean(codes.astype(np.float16), **attributes)
        self.assertIsInstance(y, np.ndarray)
        assert_array_equal(y, expected, strict=True)
        self.assertEqual(reduction.output_shape(codes.shape, **attributes), y.shape)
        for arithmetic in ARITHMETICS:
            y = reduction.reduce_mean(signed(codes, 0.3, 9), arithmetic=arithmetic, **attributes)
            self.assertIsInstance(y.values, np.ndarray)
            self.assertEqual(y.shape, expected.shape)
            assert_allclose(y.values, expected, rtol=0, atol=len(axes) if arithmetic else 0.5)

    @parameterized.parameters((None, -1), ("acl", -2), ("acl-2023", -2), ("acl-opencl", -1))
    def test_acl_rounds_raw_codes(self, arithmetic, code):
        y = reduction.reduce_mean(signed([-1, -2], 0.1, -9), axes=(0,), arithmetic=arithmetic)
        self.assertEqual(y.values, code)

    @parameterized.parameters((None, 0), ("acl", 1))
    def test_acl_rounds_after_each_axis(self, arithmetic, code):
        y = reduction.reduce_mean(signed([[1, 0], [0, 0]]), axes=(0, 1), arithmetic=arithmetic)
        self.assertEqual(y.values, code)


class UnaryTest(ReferenceTestCase):
    @parameterized.parameters(
        ("exp", [0, -INF, INF, 1000], [1, 0, INF, INF]),
        ("log", [1, 0, -1, INF], [0, -INF, NAN, INF]),
        ("rsqrt", [4, 0, -0.0, -1, INF], [0.5, INF, -INF, NAN, 0]),
        ("neg", [0, -0.0, 2], [-0.0, 0, -2]),
        ("abs", [-0.0, -2, NAN], [0, 2, NAN]),
        ("sin", [-0.0, 1, INF], [-0.0, np.sin(1.0), NAN]),
        ("round", [0.5, 1.5, 2.5, -0.5, -INF], [0, 2, 2, -0.0, -INF]),
    )
    def test_floats(self, name, inputs, outputs):
        expected = np.array(outputs, np.float64)
        for dtype in FLOATS:
            y = getattr(unary, name)(np.array(inputs, element_type(dtype).storage))
            assert_array_equal(y, expected, strict=True)
            assert_array_equal(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))
        self.assertIsInstance(getattr(unary, name)(np.array(1, np.float32)), np.ndarray)

    def test_signalling_nans_raise_no_warning(self):
        x = np.array([0x7F800001], np.uint32).view(np.float32)
        assert_array_equal(unary.neg(x), NAN)

    def test_int32_wraps(self):
        x = np.array([-(2**31), 3], np.int32)
        assert_array_equal(unary.neg(x), np.array([-(2**31), -3], np.int32), strict=True)
        assert_array_equal(unary.abs(x), x, strict=True)

    @parameterized.product(arithmetic=ARITHMETICS)
    def test_quantized_infinity_saturates_and_nan_is_zero(self, arithmetic):
        x, attributes = signed([-1, 0, 4]), {"out_qinfo": QuantInfo(0.25, 7)}
        attributes["arithmetic"] = arithmetic
        assert_array_equal(unary.log(x, **attributes).values, [7, -128, 13])
        assert_array_equal(unary.rsqrt(x, **attributes).values, [7, 127, 9])
        self.assertEqual(unary.neg(signed(1), **attributes).values, 3)


class EmptyTensorTest(ReferenceTestCase):
    @parameterized.product(
        [{"batch": 0, "channels": 2}, {"batch": 2, "channels": 0}],
        arithmetic=("float", None, "acl"),
    )
    def test_shapes(self, batch, channels, arithmetic):
        def zeros(*shape):
            return np.zeros(shape, np.float32) if arithmetic == "float" else signed(np.zeros(shape))

        mode = {} if arithmetic == "float" else {"arithmetic": arithmetic}
        x = zeros(batch, 4, 4, channels)
        for kind, window in itertools.product(("max", "avg"), (None, (4, 4))):
            y = pooling.pool2d(x, kind=kind, window=window, **mode)
            self.assertEqual(y.shape, (batch, 1, 1, channels))
        self.assertEqual(reduction.reduce_mean(x, axes=(1, 2), **mode).shape, (batch, channels))
        self.assertEqual(reduction.reduce_mean(x, axes=(0, 3), **mode).shape, (4, 4))
        self.assertEqual(unary.exp(x, **mode).shape, x.shape)
        y = movement.space_to_batch(x, block=(2, 2))
        self.assertEqual(y.shape, (4 * batch, 2, 2, channels))
        for outputs in 0, 3:
            x, w = zeros(batch, 2, 2, 2, channels), zeros(2, 2, 2, channels, outputs)
            self.assertEqual(convolution.conv3d(x, w, **mode).shape, (batch, 1, 1, 1, outputs))


class ActivationTest(ReferenceTestCase):
    POINTS = np.concatenate(
        [np.linspace(-37, 26, 128), np.linspace(-1.1, 1.1, 24), [-700, 800, 1e-300, -1e-9, 1e30]]
    )

    def assert_accurate(self, actual, exact):
        with mpmath.workdps(40):
            expected = [float(exact(mpmath.mpf(x))) for x in self.POINTS]
        assert_allclose(actual, expected, rtol=2e-15, atol=1e-320)

    @parameterized.parameters("erf", "erfc")
    def test_error_function(self, name):
        function = getattr(error_function, name)
        self.assert_accurate(function(self.POINTS), getattr(mpmath, name))
        special = [-INF, 0.0, INF, NAN]
        assert_array_equal(function(np.array(special)), list(map(getattr(math, name), special)))

    @parameterized.named_parameters(
        (name, name, formula)
        for name, formula in {
            "identity": lambda x: x,
            "linear": lambda x: 2 * x - 0.5,
            "relu": lambda x: max(x, 0),
            "relu6": lambda x: min(max(x, 0), 6),
            "bounded_relu": lambda x: min(max(x, 0), 2),
            "lu_bounded_relu": lambda x: min(max(x, -0.5), 2),
            "leaky_relu": lambda x: x if x > 0 else 2 * x,
            "soft_relu": lambda x: mpmath.log1p(mpmath.exp(x)),
            "elu": lambda x: x if x > 0 else 2 * mpmath.expm1(x),
            "logistic": mpmath.sigmoid,
            "tanh": lambda x: 2 * mpmath.tanh(-x / 2),
            "abs": abs,
            "square": lambda x: x * x,
            "sqrt": lambda x: mpmath.sqrt(x) if x >= 0 else NAN,
            "hard_swish": lambda x: x * min(max(x + 3, 0), 6) / 6,
            "swish": lambda x: x * mpmath.sigmoid(2 * x),
            "gelu": lambda x: x * mpmath.ncdf(x),
        }.items()
    )
    def test_matches_mpmath(self, name, formula):
        self.assert_accurate(unary.activate(self.POINTS, (name, 2.0, -0.5)), formula)

    @parameterized.parameters(*DEFAULT_PARAMETERS)
    def test_only_nan_and_minus_infinity_give_nan(self, name):
        y = unary.activate(np.array([NAN, INF, -INF]), name)
        undefined = name in ("sqrt", "hard_swish", "swish", "gelu", "gelu_tanh")
        assert_array_equal(np.isnan(y), [True, False, undefined])


class QuantizationTest(ReferenceTestCase):
    def test_to_codes(self):
        real = np.array([0.5, -0.5, 2.5, -2.5, np.nextafter(0.5, 0), 1e300, -INF, INF, NAN])
        codes = quantization.to_codes(real, QuantInfo(1.0, 10), np.uint8)
        expected = np.array([11, 9, 13, 7, 10, 255, 0, 255, 10], np.uint8)
        assert_array_equal(codes, expected, strict=True)

    def test_zero_point_outside_the_codes(self):
        codes = quantization.to_codes(np.array([NAN, -200]), QuantInfo(1.0, 300), np.uint8)
        assert_array_equal(codes, [255, 100])
        assert_array_equal(quantization.centered(signed([-128], 1.0, 300)), [-428])

    def test_per_channel_scales_follow_the_axis(self):
        x = signed([[2, 3], [4, 5]], [0.5, 2.0], 1)
        assert_array_equal(quantization.real_values(x), [[0.5, 4], [1.5, 8]])
        assert_array_equal(quantization.real_values(x, axis=0), [[0.5, 1], [6, 8]])


if __name__ == "__main__":
    absltest.main()

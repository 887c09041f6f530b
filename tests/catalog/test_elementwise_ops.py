"""The elementwise operators: right kernels pass, and realistic faulty ones are caught."""

import math

import numpy as np
from absl.testing import absltest, parameterized

import jaxval
from jaxval import QArray, QuantInfo
from jaxval.core.dtypes import element_type
from jaxval.runner.run import LocalRun
from jaxval.runner.settings import Settings

F32, F16, BF16, I32 = "float32", "float16", "bfloat16", "int32"
U8, S8 = "qasymm8", "qasymm8_signed"
f32 = np.float32
erf = np.vectorize(math.erf, otypes=[np.float64])


def widened(function):
    return lambda x: function(x.astype(f32)).astype(x.dtype)


def steps(x):
    return x.values.astype(np.int64) - x.qinfo.zero_point


def real(x):
    return steps(x).astype(f32) * f32(x.qinfo.scale)


def codes(whole, qinfo, dtype):
    info = np.iinfo(dtype)
    return np.clip(np.nan_to_num(whole) + qinfo.zero_point, info.min, info.max).astype(dtype)


def through_floats(function, rounding=np.rint):
    def kernel(*inputs, out_qinfo):
        result = function(*(real(x) if isinstance(x, QArray) else x for x in inputs))
        return codes(rounding(result / f32(out_qinfo.scale)), out_qinfo, inputs[-1].values.dtype)

    return kernel


def rescaled(integers, multiplier):
    """gemmlowp's two roundings, on Python's unbounded integers."""
    mantissa, exponent = math.frexp(multiplier)
    product = (integers.astype(object) << max(exponent, 0)) * round(mantissa * 2**31)
    high, shift = (product + 2**30) >> 31, max(-exponent, 0)
    return (np.sign(high) * ((abs(high) + (1 << shift >> 1)) >> shift)).astype(np.float64)


def aligned(combine, bits, degree=1):
    """TFLite's way: both inputs go to one scale, with so many fractional bits."""

    def kernel(x, y, *, out_qinfo):
        common = 2 * max(x.qinfo.scale, y.qinfo.scale)
        a, b = (rescaled(steps(q) << bits, q.qinfo.scale / common) for q in (x, y))
        multiplier = (common / 2**bits) ** degree / out_qinfo.scale
        whole = rescaled(combine(a, b).astype(np.int64), multiplier)
        return codes(whole, out_qinfo, x.values.dtype)

    return kernel


def short_multipliers(bits):
    """XNNPACK's add, which has 20 bits."""

    def kernel(x, y, *, out_qinfo):
        ratios = [q.qinfo.scale / out_qinfo.scale for q in (x, y)]
        unit = 2.0 ** (math.floor(math.log2(max(ratios))) - bits)
        total = sum(steps(q) * round(ratio / unit) for q, ratio in zip((x, y), ratios))
        return codes(np.floor(total * unit + 0.5), out_qinfo, x.values.dtype)

    return kernel


def fixed_point_mul(x, y, *, out_qinfo):
    whole = rescaled(steps(x) * steps(y), x.qinfo.scale * y.qinfo.scale / out_qinfo.scale)
    return codes(whole, out_qinfo, x.values.dtype)


def fixed_point_requantize(x, *, out_qinfo, to=None):
    whole = rescaled(steps(x), x.qinfo.scale / out_qinfo.scale)
    return codes(whole, out_qinfo, element_type(to).storage if to else x.values.dtype)


def fixed_point_maximum(x, y, *, out_qinfo):
    return np.maximum(*(fixed_point_requantize(q, out_qinfo=out_qinfo) for q in (x, y)))


def quantizer(rounding):
    return lambda x, *, out_qinfo, to: codes(
        rounding(x.astype(f32) * f32(1 / out_qinfo.scale)), out_qinfo, element_type(to).storage
    )


def add_but(spoil):
    def kernel(x, y):
        total = x + y
        spoil(total)
        return total

    return kernel


def add_by_repeating(x, y):
    shape = np.broadcast_shapes(x.shape, y.shape)
    return np.resize(x, shape) + np.resize(y, shape)


def to_bfloat16(increment):
    def kernel(x):
        bits = ((x.view(np.uint32) + increment) >> 16).astype(np.uint16)
        return np.where(np.isnan(x), x.astype(BF16), bits.view(BF16))

    return kernel


def squared(x, y):
    return (x - y) ** 2


def relu(x):
    return np.fmax(x, 0)


def naive_soft_relu(x):
    return np.log1p(np.exp(x))


def gelu_by_tanh(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


# name: (operator, dtype, kernel), then any pinned attributes.
RIGHT = {
    "add": ("add", BF16, lambda x, y: x + y),
    "add_floats": ("add", U8, through_floats(np.add)),
    "add_tflite": ("add", S8, aligned(np.add, 20)),
    "add_xnnpack": ("add", U8, short_multipliers(20)),
    "sub": ("sub", I32, lambda x, y: x - y),
    "sub_tflite": ("sub", U8, aligned(np.subtract, 20)),
    "mul": ("mul", F16, lambda x, y: x * y),
    "mul_gemmlowp": ("mul", S8, fixed_point_mul),
    "div": ("div", F32, lambda x, y: x / y),
    "div_reciprocal": ("div", F32, lambda x, y: x * (1 / y)),
    "div_int32": ("div", I32, lambda x, y: (x / y).astype(I32)),
    "div_codes": ("div", U8, through_floats(np.divide)),
    "minimum": ("minimum", F32, lambda x, y: np.minimum(x, y)),
    "maximum_gemmlowp": ("maximum", U8, fixed_point_maximum),
    "pow": ("pow", F32, lambda x, y: x**y),
    "pow_int32": ("pow", I32, lambda x, y: x**y),
    "pow_codes": ("pow", S8, through_floats(np.power)),
    "squared": ("squared_difference", F32, squared),
    "squared_half": ("squared_difference", F16, squared, ("mixed_precision", False)),
    "squared_tflite": ("squared_difference", S8, aligned(squared, 7, 2)),
    "prelu": ("prelu", F32, lambda x, a: np.maximum(x, 0) + a * np.minimum(x, 0)),
    "equal": ("equal", U8, lambda x, y: real(x) == real(y)),
    "not_equal": ("not_equal", F16, lambda x, y: x != y),
    "less": ("less", S8, lambda x, y: real(x) < real(y)),
    "less_equal": ("less_equal", I32, lambda x, y: x <= y),
    "greater": ("greater", BF16, lambda x, y: x > y),
    "greater_equal": ("greater_equal", F32, lambda x, y: x >= y),
    "select": ("select", F32, lambda c, x, y: np.where(c, x, y)),
    "select_codes": ("select", U8, through_floats(np.where)),
    "cos": ("cos", F32, lambda x: np.cos(x)),
    "sqrt": ("sqrt", F16, lambda x: np.sqrt(x)),
    "erf": ("erf", F32, lambda x: erf(x).astype(f32)),
    "log1p": ("log1p", U8, through_floats(np.log1p)),
    "expm1": ("expm1", F32, lambda x: np.expm1(x)),
    "reciprocal": ("reciprocal", BF16, lambda x: np.reciprocal(x)),
    "floor": ("floor", S8, through_floats(np.floor)),
    "ceil": ("ceil", F32, lambda x: np.ceil(x)),
    "tanh": ("tanh", F32, lambda x: np.tanh(x)),
    "logistic": ("logistic", F32, lambda x: 1 / (1 + np.exp(-x))),
    "swish": ("activation", F16, widened(lambda x: x / (1 + np.exp(-x))), ("activation", "swish")),
    "identity": ("activation", U8, fixed_point_requantize, ("activation", "identity")),
    "quantize": ("quantize", F32, quantizer(np.rint)),
    "dequantize": ("dequantize", U8, lambda x, *, to: real(x).astype(to)),
    "requantize": ("requantize", S8, fixed_point_requantize),
    "cast": ("cast", F32, lambda x, *, to: x.astype(to)),
    "cast_int32": ("cast", I32, lambda x, *, to: x.astype(to)),
}

FAULTY = {
    "add_repeats": ("add", F32, add_by_repeating),
    "add_drops_tail": ("add", F32, add_but(lambda z: z[..., 256:][..., -1:].fill(0))),
    "add_16_bit_index": ("add", F16, add_but(lambda z: z.reshape(-1)[65536:].fill(0))),
    "add_as_floats": ("add", I32, lambda x, y: (x.astype(f32) + y.astype(f32)).astype(I32)),
    "add_truncates": ("add", U8, through_floats(np.add, np.floor)),
    "add_11_bit_multipliers": ("add", S8, short_multipliers(11)),
    "add_aligns_coarsely": ("add", U8, aligned(np.add, 4)),
    "sub_swaps_broadcast": ("sub", F32, lambda x, y: x - y if x.size >= y.size else y - x),
    "mul_skips_zero": ("mul", F32, lambda x, y: np.where(y == 0, f32(0), x * y)),
    "mul_truncates": ("mul", S8, through_floats(np.multiply, np.trunc)),
    "div_half_reciprocal": ("div", BF16, lambda x, y: x * np.reciprocal(y)),
    "div_epsilon": ("div", F32, lambda x, y: x / (y + f32(1e-30))),
    "div_floors": ("div", I32, lambda x, y: x // y),
    "minimum_drops_nan": ("minimum", F32, lambda x, y: np.fmin(x, y)),
    "maximum_drops_one_nan": ("maximum", F16, lambda x, y: np.where(x > y, x, y)),
    "maximum_of_codes": ("maximum", U8, lambda x, y: np.maximum(x.values, y.values)),
    "pow_by_log": ("pow", F32, lambda x, y: np.where(x > 0, np.exp(y * np.log(x)), x**y)),
    "pow_drops_sign": ("pow", F16, lambda x, y: np.abs(x**y)),
    "pow_as_floats": ("pow", I32, lambda x, y: (x.astype(f32) ** y.astype(f32)).astype(I32)),
    "squared_expanded": ("squared_difference", F32, lambda x, y: x * x - 2 * x * y + y * y),
    "squared_rounds_twice": ("squared_difference", F16, squared),
    "prelu_as_maximum": ("prelu", F32, lambda x, a: np.maximum(x, a * x)),
    "equal_bits": ("equal", F32, lambda x, y: x.view(I32) == y.view(I32)),
    "equal_codes": ("equal", U8, lambda x, y: x.values == y.values),
    "not_equal_ordered": ("not_equal", F32, lambda x, y: (x < y) | (x > y)),
    "less_by_difference": ("less", I32, lambda x, y: x - y < 0),
    "less_equal_negated": ("less_equal", F16, lambda x, y: ~(x > y)),
    "greater_as_floats": ("greater", I32, lambda x, y: x.astype(f32) > y.astype(f32)),
    "greater_equal_strict": ("greater_equal", S8, lambda x, y: real(x) > real(y)),
    "select_blends": ("select", F32, lambda c, x, y: c * x + ~c * y),
    "select_codes": ("select", U8, lambda c, x, y: np.where(c, x.values, y.values)),
    "cos_shifted_sine": ("cos", F32, lambda x: np.sin(x + f32(np.pi / 2))),
    "sqrt_by_rsqrt": ("sqrt", F32, lambda x: x * (1 / np.sqrt(x))),
    "erf_absolute_error": ("erf", F32, lambda x: 1 - (1 - erf(x)).astype(f32)),
    "log1p_naive": ("log1p", F32, lambda x: np.log(1 + x)),
    "expm1_naive": ("expm1", BF16, widened(lambda x: np.exp(x) - 1)),
    "reciprocal_by_root": ("reciprocal", F32, lambda x: np.sign(x) / np.sqrt(x * x)),
    "floor_by_int32": ("floor", F32, lambda x: np.floor(x).astype(I32).astype(f32)),
    "ceil_loses_zero_sign": ("ceil", F16, lambda x: np.ceil(x) + np.float16(0)),
    "tanh_cancels": ("tanh", F32, lambda x: 1 - 2 / (np.exp(2 * x) + 1)),
    "logistic_overflows": ("logistic", F32, lambda x: np.exp(x) / (1 + np.exp(x))),
    "gelu_by_tanh": ("activation", F32, gelu_by_tanh, ("activation", "gelu")),
    "soft_relu_naive": ("activation", F32, naive_soft_relu, ("activation", "soft_relu")),
    "relu_drops_nan": ("activation", F32, relu, ("activation", "relu")),
    "relu6_unbounded": ("activation", U8, through_floats(relu), ("activation", "relu6")),
    "quantize_truncates": ("quantize", F32, quantizer(np.trunc)),
    "quantize_in_half": ("quantize", F32, quantizer(lambda x: np.rint(x.astype(F16)))),
    "dequantize_wraps": ("dequantize", U8, lambda x: steps(x).astype(np.int8) * f32(x.qinfo.scale)),
    "requantize_truncates": ("requantize", U8, through_floats(lambda x: x, np.floor)),
    "cast_truncates": ("cast", F32, to_bfloat16(0), ("to", BF16)),
    "cast_ties_away": ("cast", F32, to_bfloat16(0x8000), ("to", BF16)),
    "cast_rounds": ("cast", F16, lambda x: np.rint(x).astype(I32), ("to", I32)),
    "cast_bool_by_int32": ("cast", F32, lambda x: x.astype(I32) != 0, ("to", "bool")),
}


def named(table):
    return parameterized.named_parameters((name, *row) for name, row in table.items())


class KernelsTest(parameterized.TestCase):
    @named(RIGHT)
    def test_right_kernel_passes(self, op, dtype, kernel, *pins):
        jaxval.check(op, kernel, dtypes=[dtype], arrays="numpy", **dict(pins)).assert_ok()

    @named(FAULTY)
    def test_faulty_kernel_is_caught(self, op, dtype, kernel, *pins):
        settings = Settings(
            ops=(op,), kernel=kernel, dtypes=(dtype,), pins=dict(pins), arrays="numpy"
        )
        # Stops at the first failure, since diagnosing them all takes most of a run.
        with LocalRun(settings) as run:
            reasons = (result.reason for result in run.results() if result.failed)
            self.assertEqual(next(reasons, None), "wrong values")


class SemanticsTest(parameterized.TestCase):
    """Corners that the suites do not reach."""

    @parameterized.parameters(jaxval.ops, jaxval.reference)
    def test_quantize_sends_ties_to_even(self, module):
        x = np.array([1, 3, 5, -5, 1000, np.nan], f32)
        result = module.quantize(x, out_qinfo=QuantInfo(2.0, 1), to=S8)
        self.assertEqual(np.asarray(result.values).tolist(), [1, 3, 3, -1, 127, 1])

    @parameterized.parameters(jaxval.ops, jaxval.reference)
    def test_integer_powers_with_large_or_negative_exponents(self, module):
        x, y = np.array([[-1, -1, 0, 1, 3, -1, -2], [65, 64, 64, -7, -1, -3, 31]], I32)
        self.assertEqual(np.asarray(module.pow(x, y)).tolist(), [-1, 1, 0, 1, 0, -1, -(2**31)])

    def test_unspecified_integers_may_be_anything(self):
        x, y, actual = np.array([[7, -7, 7], [0, 2, 2], [123, -3, 3]], I32)
        self.assertEqual(jaxval.compare("div", actual, x, y).status, "pass")
        self.assertEqual(jaxval.compare("div", actual - 1, x, y).mismatch.wrong, 2)

    @parameterized.parameters(("div", np.divide), ("pow", np.power), ("less", np.less))
    def test_narrowed_operands_pass_only_if_declared(self, op, function):
        def kernel(x, y):
            return function(*(each.astype(BF16).astype(f32) for each in (x, y)))

        jaxval.check(op, kernel, dtypes=F32, arrays="numpy", operands=BF16).assert_ok()
        x, y = np.array([[1.001], [1.002]], f32)
        self.assertEqual(jaxval.compare(op, kernel(x, y), x, y).status, "fail")

    def test_logistic_may_overflow_its_exponential(self):
        x, zeros = np.array([-89, -88], f32), np.zeros(2, f32)
        mismatch = jaxval.compare("logistic", zeros, x, subnormals="keep").mismatch
        self.assertEqual((mismatch.wrong, mismatch.index), (1, (1,)))

    def test_select_needs_a_mask(self):
        x = np.ones(3, f32)
        with self.assertRaisesRegex(jaxval.UsageError, "condition must have dtype bool"):
            jaxval.ops.select(x, x, x)


if __name__ == "__main__":
    absltest.main()

"""exp, log, rsqrt, sin, neg, abs and round in NumPy."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from jaxval import QArray

from . import kernel, steps
from .entry import Registrar

exp, log, rsqrt, sin, neg, absolute, rounding = map(
    Registrar, ("exp", "log", "rsqrt", "sin", "neg", "abs", "round")
)
LN2 = math.log(2)


@dataclass
class Unary(kernel.Kernel):
    """Works in float64, so that a faulty step is the only source of error."""

    _: KW_ONLY
    out_qinfo: Any = None

    accumulator = np.float64
    function = None

    def real(self):
        return self.function(self.widen(self.values))

    def output_steps(self):
        return self.quantize(self.function(self.centered() * self.x.qinfo.scale), self.qinfo.scale)

    def quantize(self, real, scale):
        return np.rint(real / scale)

    def to_working_layout(self, x):
        return x.ravel()

    def to_output_layout(self, y):
        return y.reshape(self.x.shape)


def unary(function, *variations, **replacements):
    return type("Unary", (*variations, Unary), {}).using(function=function, **replacements)


def polynomial(x, coefficients):
    """Horner's rule in the type of `x`, lowest power first."""
    y = np.zeros_like(x)
    for coefficient in reversed(coefficients):
        y = y * x + coefficient
    return y


def reciprocal_root(x):
    return 1 / np.sqrt(x)


FUNCTIONS = {
    exp: np.exp,
    log: np.log,
    rsqrt: reciprocal_root,
    sin: np.sin,
    neg: np.negative,
    absolute: np.abs,
    rounding: np.rint,
}


class Exp(Unary):
    """exp(x) = 2^k exp(x - k ln 2)."""

    degree = 9

    def function(self, x):
        x = self.clamp(x)
        k = np.rint(np.nan_to_num(x) / LN2)
        return self.times_power_of_two(self.series(self.reduce(x, k)), k.astype(np.int32))

    def clamp(self, x):
        return np.clip(x, -110, 90)

    def reduce(self, x, k):
        return x - k * LN2

    def series(self, r):
        return polynomial(r, [1 / math.factorial(n) for n in range(self.degree + 1)])

    def times_power_of_two(self, y, k):
        return np.ldexp(y, k)


class Log(Unary):
    """log(m 2^e) = 2 atanh((m - 1) / (m + 1)) + e ln 2, with m near 1."""

    terms = 6
    ln2 = LN2

    def function(self, x):
        m, e = self.split(x)
        return np.where((x > 0) & (x < np.inf), self.series(m) + e * self.ln2, self.special(x))

    def split(self, x):
        m, e = np.frexp(x)
        low = m < math.sqrt(0.5)
        return np.where(low, 2 * m, m), e - low

    def series(self, m):
        s = (m - 1) / (m + 1)
        return s * polynomial(s * s, [2 / (2 * n + 1) for n in range(self.terms)])

    def special(self, x):
        return np.log(x)


class Rsqrt(Unary):
    """An 8-bit estimate, refined by Newton's method."""

    estimate_bits = 8
    iterations = 2

    def function(self, x):
        estimate = y = steps.keep_bits(reciprocal_root(x), self.estimate_bits)
        for _ in range(self.iterations):
            y = y * (1.5 - 0.5 * x * y * y)
        return np.where(self.keeps_estimate(x), estimate, y)

    def keeps_estimate(self, x):
        return (x == 0) | np.isinf(x)


# Right kernels


def one_ulp_off(function, direction):
    """At most 1.5 ULP of error, on normal results that are not powers of two."""

    def nudged(x):
        y = function(x).astype(np.float32)
        moved = np.nextafter(y, direction * y)
        return np.where((np.abs(np.frexp(y)[0]) > 0.5) & (np.abs(y) > 2.0**-126), moved, y)

    return unary(lambda x: np.where(np.abs(function(x)) < 2.0**127, nudged(x), function(x)))


class LookingUp(Unary):
    def compute(self):
        every_code = np.arange(256, dtype=np.uint8).view(self.stored.dtype)
        table = Unary.compute(type(self)(QArray(every_code, self.x.qinfo), out_qinfo=self.qinfo))
        return table[self.index(self.values)]

    def index(self, codes):
        return codes.view(np.uint8)


class Rescaling(Unary):
    """For neg and abs, which commute with the scale."""

    def output_steps(self):
        return self.rescale(self.function(self.centered()), self.multiplier())


for op, function in FUNCTIONS.items():
    op.add_right("float32", "float64_inside", unary(function))
    op.add_right("float16", "float32_inside", unary(function, accumulator=np.float32))
    op.add_right("bfloat16", "flushes_subnormals", unary(function, kernel.FlushingSubnormals))
    op.add_right("qasymm8", "dequantizes_first", unary(function, kernel.ViaFloat32))
    op.add_right("qasymm8_signed", "table", unary(function, LookingUp, kernel.ReturningRawCodes))

exp.add_right("float32", "series", Exp)
log.add_right("float32", "series", Log)
rsqrt.add_right("float32", "newton", Rsqrt)
exp.add_right("float32", "one_ulp_high", one_ulp_off(np.exp, 2))
log.add_right("float32", "one_ulp_low", one_ulp_off(np.log, 0))
sin.add_right("float32", "one_ulp_low", one_ulp_off(np.sin, 0))
exp.add_right("float32", "flushes_subnormals", unary(np.exp, kernel.FlushingSubnormals))
rsqrt.add_right("float32", "root_then_divide", unary(reciprocal_root, accumulator=np.float32))
sin.add_right("float32", "float32_inside", unary(np.sin, accumulator=np.float32))
neg.add_right("int32", "complement_plus_one", lambda x: np.asarray(~x + 1))
absolute.add_right("int32", "sign_mask", lambda x: np.asarray((x ^ (x >> 31)) - (x >> 31)))
neg.add_right("qasymm8", "fixed", unary(np.negative, Rescaling, rescale=steps.single_rounding))
absolute.add_right("qasymm8", "fixed", unary(np.abs, Rescaling, rescale=steps.double_rounding))
neg.add_right("qasymm8_signed", "as_acl", unary(np.negative, kernel.ViaFloat32), arithmetic="acl")
rsqrt.add_right(
    "qasymm8_signed",
    "reciprocal_scale",
    unary(reciprocal_root, kernel.ViaFloat32, quantize=lambda y, scale: np.rint(y * (1 / scale))),
)


def add_and_subtract_2_to_23(x):
    return np.copysign((np.abs(np.float32(x)) + 2**23) - 2**23, x)


@rounding.right("float32")
def guarded_magic_number(x):
    return np.where(np.abs(x) < 2**23, add_and_subtract_2_to_23(x), x)


# Tails and tiles


def with_tail(tile, function, in_tail):
    def split(x):
        y, leftover = function(x), steps.tail(len(x), tile)
        y[leftover] = in_tail(x[leftover])
        return y

    return unary(split)


def with_row_tail(tile, function, in_tail):
    class RowWise(Unary):
        def function(self, x):
            rows = x.reshape(-1, *self.x.shape[-1:] or [1])
            y, leftover = function(rows), steps.tail(rows.shape[1], tile)
            y[:, leftover] = in_tail(rows[:, leftover])
            return y

    return RowWise


class IndexingWith16Bits(Unary):
    def to_working_layout(self, x):
        return x.ravel()[np.arange(x.size) % 2**16]


class LoopingOverFourAxes(Unary):
    def to_working_layout(self, x):
        return np.resize(x.ravel()[: math.prod(x.shape[-4:])], x.size)


def coarse_exp(x):
    return steps.keep_bits(np.exp(x), 18)


for op, dtype, name, faulty in [
    (exp, "float32", "tail_of_16_has_18_bits", with_tail(16, np.exp, coarse_exp)),
    (log, "bfloat16", "tail_of_256_is_unwritten", with_tail(256, np.log, np.zeros_like)),
    (log, "float32", "tail_of_8_ignores_sign", with_tail(8, np.log, lambda x: np.log(np.abs(x)))),
    (rsqrt, "float16", "row_tail_of_128_is_sqrt", with_row_tail(128, reciprocal_root, np.sqrt)),
    (sin, "float16", "index_is_16_bits", unary(np.sin, IndexingWith16Bits)),
    (neg, "int32", "row_tail_of_4_is_copied", with_row_tail(4, np.negative, np.positive)),
    (neg, "qasymm8", "index_is_16_bits", unary(np.negative, IndexingWith16Bits)),
    (absolute, "float16", "only_four_axes", unary(np.abs, LoopingOverFourAxes)),
    (absolute, "qasymm8_signed", "tail_of_32_is_copied", with_tail(32, np.abs, np.positive)),
    (rounding, "float32", "tail_of_4_ties_away", with_tail(4, np.rint, steps.round_half_away)),
]:
    op.add_faulty("tiles", dtype, name, faulty)


# exp

exp.add_faulty("precision", "bfloat16", "truncated", unary(np.exp, kernel.TruncatingToBfloat16))
exp.add_faulty("range", "float32", "never_overflows", Exp.using(clamp=lambda x: x.clip(-110, 88.7)))
exp.add_faulty("special", "float16", "flushes_subnormals", unary(np.exp, kernel.FlushingFloat16))


@exp.faulty("precision", "float32")
class ShortPolynomial(Exp):
    degree = 5


@exp.faulty("precision", "float32")
class ReducesInOneFloat32Step(Exp):
    def reduce(self, x, k):
        return x - np.float32(k) * np.float32(LN2)


@exp.faulty("precision", "float16")
class ScalesByLog2eInFloat16(Unary):
    def function(self, x):
        return np.exp2(np.float64(np.float16(x / LN2)))


@exp.faulty("precision", "float32")
class OneTableEntryOf64IsMistyped(Exp):
    def series(self, r):
        return super().series(r) * np.where(np.rint(r * 64 / LN2) == 19, 1 + 4e-6, 1)


@exp.faulty("range", "float32")
class PowerOfTwoOverflowsFirst(Exp):
    """Wrong between 88.38 and 88.72."""

    def times_power_of_two(self, y, k):
        return y * np.ldexp(np.float32(1), k)


@exp.faulty("range", "float32")
class UnderflowsBelowMinus87(Exp):
    """Results are normal down to -87.34."""

    def function(self, x):
        return np.where(x < -87, 0, super().function(x))


@exp.faulty("special", "bfloat16")
class ClampDropsNan(Exp):
    def clamp(self, x):
        return np.fmin(np.fmax(x, -110), 90)


# log

log.add_faulty("range", "float32", "adds_epsilon", unary(lambda x: np.log(x + 1e-30)))
log.add_faulty("special", "float16", "ignores_sign", unary(lambda x: np.log(np.abs(x))))


@log.faulty("precision", "float32")
class ShortSeries(Log):
    terms = 3


@log.faulty("precision", "float32")
class Ln2HasFiveDigits(Log):
    ln2 = 0.69315


@log.faulty("precision", "float32")
class CancelsJustAboveOne(Unary):
    def function(self, x):
        m, e = np.frexp(x)
        return np.float32(np.log(m)) + e * LN2


@log.faulty("precision", "bfloat16")
class Log2RoundedBeforeScaling(Unary):
    def function(self, x):
        return steps.keep_bits(np.log2(x), 8) * LN2


@log.faulty("special", "float32")
class SubnormalsGetTheHiddenBit(Log):
    def split(self, x):
        return super().split(np.where(x < 2.0**-126, (x + 2.0**-126) / 2, x))


@log.faulty("special", "float32")
class InfinityGivesFiniteResult(Log):
    def special(self, x):
        return np.log(np.minimum(x, 2.0**128))


@log.faulty("special", "bfloat16")
class NegativeZeroGivesNan(Log):
    def special(self, x):
        return np.where(np.signbit(x), np.nan, np.log(x))


# rsqrt

for kind, dtype, name, function in [
    ("precision", "float16", "root_rounded_first", lambda x: 1 / steps.keep_bits(np.sqrt(x), 11)),
    ("range", "float32", "adds_epsilon", lambda x: reciprocal_root(x + 1e-12)),
    ("range", "bfloat16", "through_float16", lambda x: reciprocal_root(np.float64(np.float16(x)))),
    ("special", "float32", "negative_zero_gives_plus_infinity", lambda x: reciprocal_root(x + 0)),
    ("special", "float16", "flushes_inputs", lambda x: reciprocal_root(steps.flush(x, 2.0**-14))),
]:
    rsqrt.add_faulty(kind, dtype, name, unary(function))


@rsqrt.faulty("precision", "float32")
class OneNewtonStep(Rsqrt):
    estimate_bits = 10
    iterations = 1


@rsqrt.faulty("special", "float32")
class NewtonTurnsInfinityIntoNan(Rsqrt):
    def keeps_estimate(self, x):
        return x == 0


# sin


def sin_reduced_by(two_pi):
    return lambda x: np.sin(np.fmod(x, two_pi))


def sin_to_degree_nine(x):
    r = np.arcsin(np.sin(x))
    return r * polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])


for kind, dtype, name, function in [
    ("precision", "float32", "reduces_by_float32_pi", sin_reduced_by(np.float32(2 * np.pi))),
    ("precision", "float32", "reduces_by_float64_pi", sin_reduced_by(2 * np.pi)),
    ("precision", "float16", "reduces_by_float32_pi", sin_reduced_by(np.float32(2 * np.pi))),
    ("precision", "float32", "short_polynomial", sin_to_degree_nine),
    ("precision", "float32", "only_absolute_accuracy", lambda x: np.float32(np.sin(x) + 2) - 2),
    ("precision", "float32", "wide_shortcut", lambda x: np.where(np.abs(x) < 2**-8, x, np.sin(x))),
    ("range", "bfloat16", "huge_inputs_give_zero", lambda x: np.sin(x) * (np.abs(x) < 2**31)),
    ("special", "float32", "infinity_gives_zero", lambda x: np.where(np.isinf(x), 0, np.sin(x))),
]:
    sin.add_faulty(kind, dtype, name, unary(function))


# neg, abs and round


def round_through(integer_type):
    limit = np.iinfo(integer_type).max
    return lambda x: np.where(np.isfinite(x), np.rint(np.clip(x, -limit - 1, limit)), x)


def add_half_then_fix_ties(x):
    """Wrong for the float32 just below a half, where the addition rounds up."""
    magnitude = np.abs(np.float32(x))
    y = np.floor(magnitude + 0.5)
    y -= (magnitude - np.floor(magnitude) == 0.5) & (y % 2 == 1)
    return np.copysign(np.where(magnitude < 2**23, y, magnitude), x)


for op, kind, dtype, name, function in [
    (neg, "special", "float32", "subtracts_from_zero", lambda x: 0 - x),
    (neg, "special", "float16", "flushes_subnormals", lambda x: -steps.flush(x, 2.0**-14)),
    (neg, "range", "bfloat16", "through_float16", lambda x: -np.float64(np.float16(x))),
    (neg, "range", "int32", "saturates", lambda x: np.minimum(-x, 2**31 - 1)),
    (neg, "range", "int32", "through_float32", lambda x: -np.float32(x)),
    (absolute, "special", "float32", "keeps_negative_zero", lambda x: np.where(x < 0, -x, x)),
    (absolute, "special", "bfloat16", "drops_nan", lambda x: np.fmax(np.abs(x), 0)),
    (absolute, "range", "float32", "root_of_square", lambda x: np.sqrt(np.float32(x) ** 2)),
    (absolute, "range", "int32", "saturates", lambda x: np.minimum(np.abs(x), 2**31 - 1)),
    (rounding, "special", "float16", "ties_away", steps.round_half_away),
    (rounding, "special", "bfloat16", "ties_up", lambda x: np.copysign(np.floor(x + 0.5), x)),
    (rounding, "special", "float32", "loses_negative_zero", lambda x: np.rint(x) + 0),
    (rounding, "special", "float32", "add_half_then_fix_ties", add_half_then_fix_ties),
    (rounding, "range", "float32", "through_int32", round_through(np.int32)),
    (rounding, "range", "float16", "through_int16", round_through(np.int16)),
    (rounding, "range", "float32", "unguarded_magic_number", add_and_subtract_2_to_23),
]:
    op.add_faulty(kind, dtype, name, unary(function))


# Quantized


class IndexingFromLowestCode(LookingUp):
    """The table is in the order of the bit patterns."""

    def index(self, codes):
        return codes.astype(int) + 128


class LackingLastTableEntry(LookingUp):
    def index(self, codes):
        return np.minimum(codes, 254)


class ZeroingInfinities(Unary):
    def encode(self, output_steps):
        return super().encode(np.where(np.isinf(output_steps), 0, output_steps))


class OverflowingInt32(Unary):
    """x86 converts whatever is out of range to the lowest int32."""

    def encode(self, output_steps):
        return super().encode(np.where(output_steps < 2**31, output_steps, -(2**31)))


class KeepingInputScale(Unary):
    def quantize(self, real, scale):
        return super().quantize(real, self.x.qinfo.scale)


class CenteringInInt8(Unary):
    def centered(self):
        return super().centered().astype(np.int8).astype(int)


def dividing_in_float16(real, scale):
    return np.rint(steps.keep_bits(real / scale, 11))


for op, kind, dtype, name, variation in [
    (exp, "range", "qasymm8", "overflows_int32", OverflowingInt32),
    (exp, "requantization", "qasymm8_signed", "wraps", kernel.Wrapping),
    (exp, "tiles", "qasymm8", "table_lacks_last_entry", LackingLastTableEntry),
    (log, "special", "qasymm8", "log_of_zero_is_zero", ZeroingInfinities),
    (log, "requantization", "qasymm8_signed", "keeps_zero_point", kernel.KeepingInputZeroPoint),
    (rsqrt, "special", "qasymm8_signed", "rsqrt_of_zero_is_zero", ZeroingInfinities),
    (rsqrt, "requantization", "qasymm8", "ignores_output_scale", KeepingInputScale),
    (sin, "attributes", "qasymm8_signed", "table_offset_by_128", IndexingFromLowestCode),
    (neg, "range", "qasymm8_signed", "centers_in_int8", CenteringInInt8),
    (neg, "requantization", "qasymm8_signed", "wraps", kernel.Wrapping),
    (absolute, "requantization", "qasymm8", "ignores_zero_point", kernel.IgnoringInputZeroPoint),
    (rounding, "requantization", "qasymm8", "packs_through_int16", kernel.PackingThroughInt16),
]:
    op.add_faulty(kind, dtype, name, unary(FUNCTIONS[op], variation))

for op, dtype, name, quantize in [
    (sin, "qasymm8", "truncates", lambda real, scale: np.trunc(real / scale)),
    (log, "qasymm8", "divides_in_float16", dividing_in_float16),
    (
        sin,
        "qasymm8_signed",
        "adds_half_and_casts",
        lambda real, scale: np.trunc(real / scale + 0.5),
    ),
]:
    op.add_faulty("requantization", dtype, name, unary(FUNCTIONS[op], quantize=quantize))

rounding.add_faulty("special", "qasymm8_signed", "ties_away", unary(steps.round_half_away))
absolute.add_faulty(
    "requantization",
    "qasymm8_signed",
    "no_left_shift",
    unary(np.abs, Rescaling, rescale=steps.without_left_shift),
)
neg.add_faulty(
    "special",
    "qasymm8",
    "acl_with_ties_to_even",
    unary(np.negative, kernel.ViaFloat32, quantize=lambda real, scale: np.rint(real / scale)),
    arithmetic="acl",
)

"""The arithmetic of LiteRT's reference kernels on quantized tensors, bit for bit.

Results are whole steps from the output's zero point, not yet clamped.
"""

from collections.abc import Callable

import numpy as np

from jaxval.core.activations import Activation, clamp_limits
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo, type_of
from jaxval.reference.arrays import in_int32, round_half_away
from jaxval.reference.quantization import centered

ARITHMETICS = ("litert", "single-rounding")
Rescale = Callable[[np.ndarray, np.ndarray | float], np.ndarray]

# The bits of fraction that an addition keeps, by those of its codes.
_FRACTION_BITS = {8: 20, 16: 15}


def rescale(integers: np.ndarray, multiplier: np.ndarray | float) -> np.ndarray:
    """A 31-bit fixed-point multiplication, rounded before the right shift and again after it."""
    return _multiplied(integers, *fixed_point(multiplier))


def rescale_single(integers: np.ndarray, multiplier: np.ndarray | float) -> np.ndarray:
    """The same in a build with TFLITE_SINGLE_ROUNDING, and in TOSA: rounded once, half up."""
    mantissa, exponent = fixed_point(multiplier)
    product = np.clip(integers, *element_type("int32").extremes).astype(np.int64) * mantissa
    return _half_up(product, 31 - exponent).astype(np.float64)


def rescale_of_products(arithmetic: str, is_wide: bool, is_fully_connected: bool) -> Rescale:
    if arithmetic == "litert" and is_fully_connected:
        return rescale_once
    return rescale_wide if is_wide else rescale if arithmetic == "litert" else rescale_single


def rescale_wide(integers: np.ndarray, multiplier: np.ndarray | float) -> np.ndarray:
    """For sums of up to 48 bits, the mantissa is rounded to 15. The product is rounded half up."""
    mantissa, exponent = fixed_point(multiplier)
    short = np.where(exponent < -31, 0, np.minimum((mantissa + 2**15) // 2**16, 2**15 - 1))
    product = np.clip(integers, -(2.0**47), 2.0**47).astype(np.int64) * short
    steps = _half_up(product, 15 - exponent)
    # LiteRT cuts the result to an int32, and does not define a shift below 1.
    return np.where(exponent < 15, steps.astype(np.int32), steps).astype(np.float64)


def _half_up(integers: np.ndarray, shift: np.ndarray | int) -> np.ndarray:
    """integers / 2^shift. A shift below 1 saturates every code, as one of 1 does."""
    halves = integers // 2 ** (np.clip(shift, 1, 63).astype(np.int64) - 1)
    return np.asarray((halves + 1) // 2)


def rescale_once(integers: np.ndarray, multiplier: np.ndarray | float) -> np.ndarray:
    """The fully connected kernels multiply in float64."""
    return round_half_away(integers * multiplier)


def activate(steps: np.ndarray, activation: Activation, out_scale: float) -> np.ndarray:
    limits = np.array(clamp_limits(activation), np.float32) / np.float32(out_scale)
    return np.clip(steps, *round_half_away(limits))


def add(x: QArray, y: QArray, out: QuantInfo, rescale: Rescale = rescale) -> np.ndarray:
    bits, of_operands, of_sum = addition_multipliers(x, y, out)
    a, b = (rescale(centered(each) * 2**bits, m) for each, m in zip((x, y), of_operands))
    return rescale(a + b, of_sum)


def addition_multipliers(x: QArray, y: QArray, out: QuantInfo) -> tuple[int, list[float], float]:
    """The operands' left shift, their multipliers to a common scale, and that of their sum."""
    common = 2 * max(x.qinfo.scale, y.qinfo.scale)
    of_operands = [each.qinfo.scale / common for each in (x, y)]
    bits = _FRACTION_BITS[type_of(x).bits]
    return bits, of_operands, common / (2**bits * out.scale)


def mul(x: QArray, y: QArray, out: QuantInfo, rescale: Rescale = rescale) -> np.ndarray:
    return rescale(centered(x) * centered(y), x.qinfo.scale * y.qinfo.scale / out.scale)


def mean(total: np.ndarray, count: int, scale: float, out_scale: float) -> np.ndarray:
    return _multiplied(in_int32(total), *mean_multiplier(count, scale, out_scale))


def mean_multiplier(count: int, scale: float, out_scale: float) -> tuple[int, int]:
    """The division is folded into the fixed-point multiplier, which it truncates."""
    mantissa, exponent = map(int, fixed_point(scale / out_scale))
    shift = max(min(count.bit_length() - 1, 31 + exponent), 0)
    return mantissa * 2**shift // count, exponent - shift


def average(total: np.ndarray, count: np.ndarray, zero_point: int) -> np.ndarray:
    """Pooling divides the raw codes, so its ties go away from code 0."""
    return round_half_away(in_int32(total + count * zero_point) / count) - zero_point


def fixed_point(multiplier: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """(mantissa, exponent), with multiplier = mantissa * 2^(exponent - 31) to the nearest."""
    fraction, exponent = np.frexp(multiplier)
    fraction, carry = np.frexp(round_half_away(fraction * 2**31) / 2**31)
    return (fraction * 2**31).astype(np.int64), exponent + carry


def _multiplied(
    integers: np.ndarray, mantissa: np.ndarray | int, exponent: np.ndarray | int
) -> np.ndarray:
    shifted = np.clip(integers * 2.0 ** np.maximum(exponent, 0), *element_type("int32").extremes)
    high = (shifted.astype(np.int64) * mantissa + 2**30) // 2**31
    return round_half_away(high * 2.0 ** np.minimum(exponent, 0))

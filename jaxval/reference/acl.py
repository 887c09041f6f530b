"""The arithmetic of the Arm Compute Library's reference on quantized tensors, bit for bit."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.arrays import quietly, round_half_away
from jaxval.reference.quantization import offset_codes, real_values

ARITHMETICS = ("acl", "acl-2023", "acl-opencl")

# Any larger multiplier saturates every accumulator but zero, as this one does.
_LARGEST_MULTIPLIER = 2.0**30
# Any longer right shift leaves nothing, as this one does.
_LONGEST_SHIFT = 33
# Above this many sums side by side, a Python loop over the terms is faster than np.cumsum.
_MANY_SUMS = 128


@quietly
def dequantize(x: QArray) -> np.ndarray:
    return real_values(x).astype(np.float32)


@quietly
def quantize(value: np.ndarray, qinfo: QuantInfo, storage: DTypeLike) -> QArray:
    """Rounds `value` to float32, divides in float32, and rounds with ties away from zero."""
    steps = round_half_away(np.asarray(value, np.float32) / np.float32(qinfo.scale))
    return QArray(offset_codes(steps, qinfo, storage), qinfo)


def elementwise(
    function: Callable[[np.ndarray], np.ndarray], x: QArray, out_qinfo: QuantInfo
) -> QArray:
    """Applies a float64 function as a correctly rounded float32 one."""
    return quantize(function(dequantize(x).astype(np.float64)), out_qinfo, x.values.dtype)


def ordered_sum(terms: np.ndarray, leading_axes: int = 1) -> np.ndarray:
    """The float32 sum over the leading axes, one term at a time in row-major order."""
    total = np.zeros(terms.shape[leading_axes:], np.float32)
    for row in np.ndindex(terms.shape[: leading_axes - 1]):
        if total.size > _MANY_SUMS:
            for term in terms[row]:
                total += term
        else:
            total = np.cumsum(np.concatenate([total[None], terms[row]]), axis=0)[-1]
    return total


def multiplier(scale: float, weight_scale: np.ndarray, out_scale: float) -> np.ndarray:
    """Each step is rounded to float32."""
    single = np.float32(scale) * np.float32(weight_scale) / np.float32(out_scale)
    return np.minimum(single, _LARGEST_MULTIPLIER, dtype=np.float64)


def rescale(
    accumulator: np.ndarray,
    scale: float,
    weight_scale: np.ndarray,
    out_scale: float,
    arithmetic: str,
) -> np.ndarray:
    """Integer accumulators in steps of the output scale, by ACL's fixed-point multiplication."""
    mantissa, exponent = np.frexp(multiplier(scale, weight_scale, out_scale))
    left = np.maximum(exponent, 0)
    right = np.clip(-exponent, 0, _LONGEST_SHIFT).astype(np.int64)
    half = (1 << right) >> 1
    shifted = np.clip(accumulator * 2.0**left, *element_type("int32").extremes).astype(np.int64)
    product = shifted * (mantissa * 2**31).astype(np.int64)
    if arithmetic == "acl-2023":
        high = (product + 2**30) >> 31
        return np.sign(high) * ((np.abs(high) + half) >> right)
    return ((product >> 31) + half) >> right

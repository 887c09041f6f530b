"""Between 8-bit codes and real numbers.

To keep a tie exact, callers multiply by the input scales first and divide last: the real value at
a tie, (k + 1/2) * scale, is a float64, and so is its quotient.
"""

from typing import Any

import numpy as np

from jaxval.core.dtypes import code_range
from jaxval.core.quantized import Affine, QArray, QuantInfo
from jaxval.reference.arrays import Tensor, quietly, widened


def centered(qarray: QArray) -> np.ndarray:
    """The codes minus the zero point, as float64."""
    return np.asarray(np.subtract(qarray.values, qarray.qinfo.zero_point, dtype=np.float64))


def real_values(qarray: QArray, axis: int = -1) -> np.ndarray:
    """The exact values, as float64. Per-channel scales run along `axis`."""
    scale, zero_point = qarray.qinfo.along(axis, qarray.ndim)
    return np.asarray(np.subtract(qarray.values, zero_point, dtype=np.float64) * scale)


def real(tensor: Tensor) -> np.ndarray:
    """What any tensor stands for: float64, or integers as they are."""
    return real_values(tensor) if isinstance(tensor, QArray) else widened(tensor)


def stored_like(x: Tensor, result: Any, out_qinfo: QuantInfo | None) -> Tensor:
    """A real `result`, as the nearest codes if `x` is quantized."""
    if isinstance(x, QArray):
        return quantize(result, out_qinfo or x.qinfo, x.values.dtype)
    return np.asarray(result)


@quietly
def round_half_away(x: np.ndarray) -> np.ndarray:
    # Adding 1/2 and truncating would round the float just below 1/2 up.
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def offset_codes(steps: Any, qinfo: QuantInfo | Affine, storage_dtype: Any) -> np.ndarray:
    """The codes a whole number of `steps` from the zero point, clamped. NaN is no steps."""
    lowest, highest = code_range(storage_dtype)
    codes = np.where(np.isnan(steps), 0.0, steps) + qinfo.zero_point
    return np.asarray(np.minimum(np.maximum(codes, lowest), highest), storage_dtype)


def from_steps(steps: Any, qinfo: QuantInfo, storage_dtype: Any) -> QArray:
    return QArray(offset_codes(steps, qinfo, storage_dtype), qinfo)


@quietly
def to_codes(real: np.ndarray, qinfo: QuantInfo, storage_dtype: Any) -> np.ndarray:
    """The nearest codes, with ties away from zero. Infinity saturates; NaN counts as zero."""
    steps = round_half_away(np.divide(real, qinfo.scale, dtype=np.float64))
    return offset_codes(steps, qinfo, storage_dtype)


def quantize(real: np.ndarray, qinfo: QuantInfo, storage_dtype: Any) -> QArray:
    return QArray(to_codes(real, qinfo, storage_dtype), qinfo)

"""Rounding to a float of at most 8 bits, by looking among all the values that it has."""

import functools

import numpy as np

from jaxval.core.dtypes import float_format, numpy_dtype
from jaxval.reference.arrays import quietly


@functools.cache
@quietly
def magnitudes(dtype: str) -> np.ndarray:
    """Each finite one in the order of its bits, and then the one that would come next."""
    format = float_format(dtype)
    bits = np.arange(2 ** (format.bits - format.is_signed), dtype=np.uint8)
    values = bits.view(numpy_dtype(dtype)).astype(np.float64)
    half_step = format.finite_range[1] - format.max
    return np.append(values[np.isfinite(values)], format.max + 2 * half_step)


@quietly
def nearest(real: np.ndarray, dtype: str, saturate: bool = True) -> np.ndarray:
    """Ties go to even. A type without NaN always saturates, and has zero in place of NaN."""
    format, sizes = float_format(dtype), magnitudes(dtype)
    halfway = (sizes[:-1] + sizes[1:]) / 2
    down, up = (np.searchsorted(halfway, np.abs(real), side) for side in ("left", "right"))
    size = sizes[np.where(down % 2, up, down)]
    overflow = format.max if saturate or not format.has_nan else np.inf
    signed = np.copysign(np.where(size > format.max, overflow, size), real)
    return np.where(np.isnan(real), np.nan if format.has_nan else 0, signed).astype(dtype)

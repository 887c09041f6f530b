"""Where a rounding to a narrow format leaves its range, and what then becomes of the value."""

import functools

import ml_dtypes  # noqa: F401  (gives NumPy the names of the narrow types)
import numpy as np

from jaxval.bounds.grid import Array, ulp
from jaxval.core.dtypes import FloatFormat


@functools.cache
def overflow_of(format: FloatFormat) -> float:
    """What too large a value is cast to: infinity, NaN, or the largest value."""
    if format.name not in np.sctypeDict:
        return np.inf
    with np.errstate(all="ignore"):
        return float(np.array(np.inf).astype(format.name))


def has_infinity(format: FloatFormat) -> bool:
    return overflow_of(format) == np.inf


@functools.cache
def finite_range(format: FloatFormat) -> tuple[float, float]:
    """The values strictly between these two round to a finite one."""
    highest = format.max + float(ulp(format.max, format)) / 2
    return 0.0 if is_unsigned(format) else -highest, highest


def is_unsigned(format: FloatFormat) -> bool:
    return format.name.endswith("fnu")


def saturated(x: Array, format: FloatFormat) -> Array:
    """`x`, but the nearest finite value where it is out of range."""
    lowest, highest = finite_range(format)
    least = format.tiny if is_unsigned(format) else -format.max
    return np.where(x >= highest, format.max, np.where(x <= lowest, least, x))

"""The values that a dtype can hold, and rounding onto them with either tie rule."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxval.core.dtypes import FloatFormat, element_type

Array = Any
"""An array of NumPy or of a library that overrides its functions, or a scalar that broadcasts.

NumPy's annotations cannot say that. Values and radii are float64.
"""

_EXPONENT_BITS = np.int64(0x7FF << 52)
_HIGHEST_BINADE = 2.0**1000  # keeps the spacing at infinity finite


def is_on_host(x: Array) -> bool:
    """The bounds only call NumPy's functions, so any array that overrides those can hold values."""
    return isinstance(x, np.ndarray) or not hasattr(x, "__array_function__")


def as_array(x: Array, dtype: DTypeLike | None = None) -> Array:
    """As `np.asarray`, but an array of another library stays where it is."""
    if is_on_host(x):
        return np.asarray(x, dtype)
    return x if dtype is None else x.astype(dtype)


def writable_copy(x: Array, source: Array) -> Array:
    """A copy of `x` that can take elements of `source`, wherever either lies."""
    return np.array(x, like=as_array(source if is_on_host(x) else x))


def is_finite_everywhere(sizes: Array) -> bool:
    """For values that are not negative. It takes one pass, and no array of flags."""
    return bool(np.max(sizes, initial=0) < np.inf)


def binade(x: Array) -> Array:
    """The largest power of two that is at most |x|."""
    return (as_array(x, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)


def ulp(x: Array, format: FloatFormat) -> Array:
    return np.minimum(np.maximum(binade(x), format.tiny), _HIGHEST_BINADE) * (2 * format.unit)


@dataclass(frozen=True)
class FloatGrid:
    format: FloatFormat

    def spacing(self, x: Array) -> Array:
        return ulp(x, self.format)

    def limit(self, x: Array) -> Array:
        """What becomes of a value past the ends of the range."""
        beyond = np.abs(x) > self.format.max
        return np.where(beyond, x * np.inf, x) if beyond.any() else x


@dataclass(frozen=True)
class IntegerGrid:
    lowest: int
    highest: int

    def spacing(self, x: Array) -> Array:
        return 1.0

    def limit(self, x: Array) -> Array:
        return np.minimum(np.maximum(x, self.lowest), self.highest)


Grid = FloatGrid | IntegerGrid


@functools.cache
def grid_of(dtype: np.dtype) -> Grid:
    element = element_type(dtype)
    if element.format:
        return FloatGrid(element.format)
    return IntegerGrid(int(element.lowest), int(element.highest))


def is_power_of_two(x: Array) -> Array:
    return np.frexp(x)[0] == 0.5


def nearest_below(x: Array, grid: Grid) -> Array:
    """Rounds to nearest, ties downward."""
    spacing = grid.spacing(x)
    return grid.limit(np.ceil(x / spacing - 0.5) * spacing)


def nearest_above(x: Array, grid: Grid) -> Array:
    """Rounds to nearest, ties upward."""
    spacing = grid.spacing(x)
    return grid.limit(np.floor(x / spacing + 0.5) * spacing)

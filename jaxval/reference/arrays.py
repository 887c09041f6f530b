"""Conventions for arrays that every operator family shares."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, values_of

quietly = np.errstate(all="ignore")
"""Decorates a function for which NaN, infinity and overflow are results, not accidents."""


@quietly
def widened(x: np.ndarray) -> np.ndarray:
    """Floats as float64. NumPy's integers and truth values stay as they are: integers wrap."""
    array = np.asarray(x)
    return array if array.dtype.kind in "iub" else array.astype(np.float64, copy=False)


@quietly
def round_half_away(x: np.ndarray) -> np.ndarray:
    # Adding 1/2 and truncating would round the float just below 1/2 up.
    whole = np.trunc(x)
    return whole + np.copysign(np.abs(x - whole) >= 0.5, x)


def truncated(x: np.ndarray, integers: np.dtype) -> np.ndarray:
    """Real values cut toward zero. Those out of range are clamped, and NaN becomes 0."""
    return np.asarray(np.clip(np.nan_to_num(x), *element_type(integers).extremes)).astype(integers)


def in_int32(total: np.ndarray) -> np.ndarray:
    """What an int32 accumulator holds of an exact sum, in whatever order it is added up."""
    return (total + 2.0**31) % 2.0**32 - 2.0**31


def along(axis: int, vector: ArrayLike, ndim: int) -> np.ndarray:
    """A vector or a scalar, shaped to broadcast along one of `ndim` axes."""
    return np.reshape(vector, [-1 if index == axis % ndim else 1 for index in range(ndim)])


def picked(x: HostTensor, index: Iterable[np.ndarray | slice]) -> HostTensor:
    """The elements of `x` at an `index` for each axis: codes as they are, floats widened."""
    values = np.asarray(values_of(x)[tuple(index)])
    return QArray(values, x.qinfo) if isinstance(x, QArray) else widened(values)


def rows(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """`x` as a matrix with `axes` along each row."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    outer = x.ndim - len(axes)
    return moved.reshape(math.prod(moved.shape[:outer]), math.prod(moved.shape[outer:]))


def padded(x: np.ndarray, widths: dict[int, tuple[int, int]], fill: float = 0) -> np.ndarray:
    """A copy of `x` with (before, after) cells added on some axes. Far cheaper than np.pad."""
    shape, inside = list(x.shape), [slice(None)] * x.ndim
    for axis, (before, after) in widths.items():
        inside[axis] = slice(before, before + shape[axis])
        shape[axis] += before + after
    result = np.full(shape, fill, x.dtype)
    result[tuple(inside)] = x
    return result

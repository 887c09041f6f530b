"""Conventions for arrays that every operator family shares."""

from typing import Any

import numpy as np

Tensor = Any
"""An ndarray or a QArray."""

quietly = np.errstate(all="ignore")
"""Decorates a function for which NaN, infinity and overflow are results, not accidents."""


@quietly
def widened(x: np.ndarray) -> np.ndarray:
    """Floats as float64. Integers stay as they are, so that they wrap."""
    array = np.asarray(x)
    return array if array.dtype.kind in "iu" else array.astype(np.float64, copy=False)


def along(axis: int, vector: Any, ndim: int) -> np.ndarray:
    """A vector or a scalar, shaped to broadcast along one of `ndim` axes."""
    return np.reshape(vector, [-1 if index == axis % ndim else 1 for index in range(ndim)])


def padded(x: np.ndarray, widths: dict[int, tuple[int, int]], fill: int = 0) -> np.ndarray:
    """A copy of `x` with (before, after) cells added on some axes. Far cheaper than np.pad."""
    shape, inside = list(x.shape), [slice(None)] * x.ndim
    for axis, (before, after) in widths.items():
        inside[axis] = slice(before, before + shape[axis])
        shape[axis] += before + after
    result = np.full(shape, fill, x.dtype)
    result[tuple(inside)] = x
    return result

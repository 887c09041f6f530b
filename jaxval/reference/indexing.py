"""Operators that read or write where a tensor of indices says."""

from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.errors import require
from jaxval.core.quantized import QuantInfo
from jaxval.reference.arrays import Tensor, picked, quietly
from jaxval.reference.quantization import real, stored_like

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def require_in_range(indices: np.ndarray, size: int) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        require(-size <= index < size, f"indices has {index}, out of range for an axis of {size}")


def gather_shape(x_shape: Sizes, indices_shape: Sizes, *, axis: int) -> Sizes:
    axis %= len(x_shape)
    return (*x_shape[:axis], *indices_shape, *x_shape[axis + 1 :])


def gather(x: Tensor, indices: np.ndarray, *, axis: int = 0) -> Tensor:
    """The slices of `x` at `indices` along `axis`. A negative index counts from the end."""
    require_in_range(indices, x.shape[axis])
    return picked(x, [*[slice(None)] * (axis % x.ndim), indices])


def destinations(x_shape: Sizes, indices: np.ndarray, axis: int) -> np.ndarray:
    """The flat position in `x` at which each update lands."""
    require_in_range(indices, x_shape[axis])
    if not indices.size:
        return np.zeros(0, np.intp)
    at: list[Any] = list(np.indices(indices.shape, sparse=True))
    at[axis] = indices % x_shape[axis]
    return np.ravel_multi_index(at, x_shape).ravel()


@quietly
def scatter(
    x: Tensor,
    indices: np.ndarray,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """Writes each update to its own place in `x`, but along `axis` to its index.

    `reduction` combines it with what is there. Without one, the last of several updates stays
    here, and any of them may in a kernel.
    """
    at = destinations(x.shape, indices, axis)
    result: Any = real(x).flatten()
    if reduction == "none":
        result[at] = real(updates).ravel()
    else:
        _REDUCTIONS[reduction].at(result, at, real(updates).ravel())
    return stored_like(x, result.reshape(x.shape), out_qinfo)

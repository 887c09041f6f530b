"""Operators that read or write where a tensor of indices says."""

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor
from jaxval.reference.arrays import picked
from jaxval.reference.quantization import on_real_values

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def require_in_range(indices: np.ndarray, size: int) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        require(-size <= index < size, f"indices has {index}, out of range for an axis of {size}")


def gather_shape(x_shape: Sizes, indices_shape: Sizes, *, axis: int) -> Sizes:
    axis %= len(x_shape)
    return (*x_shape[:axis], *indices_shape, *x_shape[axis + 1 :])


def gather(x: HostTensor, indices: np.ndarray, *, axis: int = 0) -> HostTensor:
    """The slices of `x` at `indices` along `axis`. A negative index counts from the end."""
    require_in_range(indices, x.shape[axis])
    return picked(x, [*[slice(None)] * (axis % x.ndim), indices])


@on_real_values(takes_mixed_precision=True)
def scatter(
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> np.ndarray:
    """Writes each update to `x` at the update's own position, except along `axis`.

    There, its entry of `indices` gives the position. `reduction` combines an update with what is
    there. Without one, the last update to a place stays here, and any may in a kernel.
    """
    require_in_range(indices, x.shape[axis])
    result = x.flatten()
    if indices.size:
        places: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
        places[axis] = indices % x.shape[axis]
        at = np.ravel_multi_index(places, x.shape).ravel()
        if reduction == "none":
            result[at] = updates.ravel()
        else:
            _REDUCTIONS[reduction].at(result, at, updates.ravel())
    return result.reshape(x.shape)

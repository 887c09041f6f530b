"""Operators that walk along one axis."""

from collections.abc import Callable

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import HostTensor
from jaxval.reference import reduction
from jaxval.reference.arrays import along, quietly
from jaxval.reference.quantization import on_real_values, real


def index_shape(x_shape: Sizes, *, axis: int, keepdims: bool = False, **unused: object) -> Sizes:
    return reduction.output_shape(x_shape, axes=(axis,), keepdims=keepdims)


def argmin(
    x: HostTensor, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> np.ndarray:
    """The int32 index of the least element along `axis`, or of a NaN.

    Among equals the first wins, or the last if `select_last_index`.
    """
    return _index_of(np.min, real(x), axis, keepdims, select_last_index)


def argmax(
    x: HostTensor, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> np.ndarray:
    """As `argmin`, for the greatest element."""
    return _index_of(np.max, real(x), axis, keepdims, select_last_index)


@on_real_values(takes_mixed_precision=True)
def cumsum(
    x: np.ndarray, *, axis: int, exclusive: bool = False, reverse: bool = False
) -> np.ndarray:
    """The running sum along `axis`, from its end if `reverse`.

    `exclusive` leaves each element out of its own sum.
    """
    step = -1 if reverse else 1
    terms = np.moveaxis(x, axis, -1)[..., ::step]
    sums = np.zeros((*terms.shape[:-1], terms.shape[-1] + 1), terms.dtype)
    np.cumsum(terms, -1, terms.dtype, out=sums[..., 1:])
    sums = sums[..., :-1] if exclusive else sums[..., 1:]
    return np.moveaxis(sums[..., ::step], -1, axis)


@quietly
def _index_of(
    extreme: Callable[..., np.ndarray], values: np.ndarray, axis: int, keepdims: bool, last: bool
) -> np.ndarray:
    wins = (values == extreme(values, axis, keepdims=True)) | np.isnan(values)
    size = values.shape[axis]
    indices = np.where(wins, along(axis, np.arange(size), values.ndim), -1 if last else size)
    index = indices.max(axis, keepdims=True) if last else indices.min(axis, keepdims=True)
    return np.asarray(index if keepdims else index.squeeze(axis), np.int32)

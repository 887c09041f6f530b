"""Operators that walk along one axis."""

from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QuantInfo
from jaxval.reference import reduction
from jaxval.reference.arrays import Tensor, along, quietly
from jaxval.reference.quantization import real, stored_like


def index_shape(x_shape: Sizes, *, axis: int, keepdims: bool = False, **unused: Any) -> Sizes:
    return reduction.output_shape(x_shape, axes=(axis,), keepdims=keepdims)


def argmin(
    x: Tensor, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> np.ndarray:
    """The int32 index of the least element, or of a NaN. The first of equals wins, or the last."""
    return _index_of(np.min, real(x), axis, keepdims, select_last_index)


def argmax(
    x: Tensor, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> np.ndarray:
    """As `argmin`, for the greatest element."""
    return _index_of(np.max, real(x), axis, keepdims, select_last_index)


@quietly
def cumsum(
    x: Tensor,
    *,
    axis: int,
    exclusive: bool = False,
    reverse: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """Each element plus all before it, or after it if `reverse`. `exclusive` leaves it out."""
    step = -1 if reverse else 1
    terms = np.moveaxis(real(x), axis, -1)[..., ::step]
    sums = np.zeros((*terms.shape[:-1], terms.shape[-1] + 1), terms.dtype)
    np.add.accumulate(terms, -1, terms.dtype, sums[..., 1:])
    sums = sums[..., :-1] if exclusive else sums[..., 1:]
    return stored_like(x, np.moveaxis(sums[..., ::step], -1, axis), out_qinfo)


@quietly
def _index_of(extreme: Any, values: np.ndarray, axis: int, keepdims: bool, last: bool) -> Any:
    wins = (values == extreme(values, axis, keepdims=True)) | np.isnan(values)
    size = values.shape[axis]
    indices = np.where(wins, along(axis, np.arange(size), values.ndim), -1 if last else size)
    return np.asarray((np.max if last else np.min)(indices, axis, keepdims=keepdims), np.int32)

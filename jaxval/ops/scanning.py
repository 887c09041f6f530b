"""Operators that walk along one axis."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.quantized import QuantInfo, values_of
from jaxval.ops.accumulate import stored_like, summed
from jaxval.ops.jitted import jitted

__all__ = ["argmax", "argmin", "cumsum"]


@jitted
def argmin(
    x: Any, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> jax.Array:
    """The int32 index of the least element, or of a NaN. The first of equals wins, or the last."""
    return _index(lax.argmin, values_of(x), axis % x.ndim, keepdims, select_last_index)


@jitted
def argmax(
    x: Any, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> jax.Array:
    """As `argmin`, for the greatest element."""
    return _index(lax.argmax, values_of(x), axis % x.ndim, keepdims, select_last_index)


@jitted
def cumsum(
    x: Any,
    *,
    axis: int,
    exclusive: bool = False,
    reverse: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """Each element plus all before it, or after it if `reverse`. `exclusive` leaves it out."""
    axis %= x.ndim
    size = x.shape[axis]

    def add_up(terms: jax.Array) -> jax.Array:
        if exclusive and size != 0:
            shift = (-1, 1, 0) if reverse else (1, -1, 0)
            shifts = [shift if i == axis else (0, 0, 0) for i in range(x.ndim)]
            terms = lax.pad(terms, np.zeros((), terms.dtype), shifts)
        return lax.cumsum(terms, axis, reverse)

    place = lax.broadcasted_iota(np.int32, x.shape, axis)
    counts = (size - 1 - place if reverse else place) + int(not exclusive)
    return stored_like(x, summed(add_up, x, counts, size, mixed_precision), out_qinfo)


def _index(find: Any, values: jax.Array, axis: int, keepdims: bool, last: bool) -> jax.Array:
    index = find(lax.rev(values, (axis,)) if last else values, axis, np.int32)
    if last:
        index = lax.convert_element_type(values.shape[axis] - 1, np.int32) - index
    return lax.expand_dims(index, (axis,)) if keepdims else index

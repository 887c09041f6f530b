"""Operators that walk along one axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import code_range, is_float
from jaxval.core.quantized import QuantInfo, values_of
from jaxval.ops.accumulate import stored_like, summed
from jaxval.ops.jitted import jitted

__all__ = ["argmax", "argmin", "cumsum"]


@jitted
def argmin(
    x: Any, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> jax.Array:
    """The int32 index of the least element, or of a NaN. The first of equals wins, or the last."""
    return _index(lax.lt, values_of(x), axis % x.ndim, keepdims, select_last_index)


@jitted
def argmax(
    x: Any, *, axis: int, keepdims: bool = False, select_last_index: bool = False
) -> jax.Array:
    """As `argmin`, for the greatest element."""
    return _index(lax.gt, values_of(x), axis % x.ndim, keepdims, select_last_index)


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


def _index(beats: Any, values: jax.Array, axis: int, keepdims: bool, last: bool) -> jax.Array:
    """`lax.argmax` picks any one of several NaNs on the GPU, so this orders them by index."""

    def better(a: Any, b: Any) -> tuple[jax.Array, jax.Array]:
        (x, i), (y, j) = a, b
        is_tie = (x == y) | ((x != x) & (y != y))
        wins = jnp.where(is_tie, i > j if last else i < j, beats(x, y) | (x != x))
        return jnp.where(wins, x, y), jnp.where(wins, i, j)

    low, high = (-np.inf, np.inf) if is_float(values.dtype) else code_range(values.dtype)
    worst = np.array(low if beats is lax.gt else high, values.dtype)
    places = lax.broadcasted_iota(np.int32, values.shape, axis)
    _, index = lax.reduce(
        (values, places), (worst, np.int32(-1 if last else 2**31 - 1)), better, (axis,)
    )
    return lax.expand_dims(index, (axis,)) if keepdims else index

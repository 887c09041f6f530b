"""Operators that walk along one axis."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, values_of
from jaxval.ops.accumulate import summed
from jaxval.ops.jitted import jitted
from jaxval.ops.values import Function, storing
from jaxval.quant.narrow import unpacked


@jitted
def argmin(x: DeviceTensor, *, axis: int, keepdims: bool, select_last_index: bool) -> jax.Array:
    return _index(lax.lt, values_of(x), axis % x.ndim, keepdims, select_last_index)


@jitted
def argmax(x: DeviceTensor, *, axis: int, keepdims: bool, select_last_index: bool) -> jax.Array:
    return _index(lax.gt, values_of(x), axis % x.ndim, keepdims, select_last_index)


@jitted
@storing
def cumsum(
    x: DeviceTensor, *, axis: int, exclusive: bool, reverse: bool, mixed_precision: bool
) -> jax.Array:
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
    return summed(add_up, x, counts, size, mixed_precision)


def _index(beats: Function, values: jax.Array, axis: int, keepdims: bool, last: bool) -> jax.Array:
    """`lax.argmax` picks any one of several NaNs on the GPU, so this orders them by index."""

    def better(a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        (x, i), (y, j) = a, b
        is_tie = (x == y) | ((x != x) & (y != y))
        wins = jnp.where(is_tie, i > j if last else i < j, beats(x, y) | (x != x))
        return jnp.where(wins, x, y), jnp.where(wins, i, j)

    values = unpacked(values)
    low, high = element_type(values.dtype).extremes
    worst = np.array(low if beats is lax.gt else high, values.dtype)
    places = lax.broadcasted_iota(np.int32, values.shape, axis)
    worst_place = np.int32(-1 if last else np.iinfo(np.int32).max)
    _, index = lax.reduce((values, places), (worst, worst_place), better, (axis,))
    return lax.expand_dims(index, (axis,)) if keepdims else index

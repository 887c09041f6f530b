"""Operators whose indices are tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxval.frontends.pytorch.translations.common import Like, Translation, cast, working

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}
"""Where JAX has another name."""


def _key(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _take(like: Like, x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_key(indices)].get(mode="clip")


def _put(like: Like, x: Array, indices: Sequence[Array | None], new: Array, adds: bool) -> Array:
    dtype = working(x.dtype) if adds else x.dtype
    at = x.astype(dtype).at[_key(indices)]
    return (at.add if adds else at.set)(new.astype(dtype))


def _along(index: Array, axis: int) -> tuple[Array, ...]:
    """`index` along `axis`, and each element's own position along the others."""
    grid = jnp.indices(index.shape, sparse=True)
    return tuple(index if i == axis % index.ndim else each for i, each in enumerate(grid))


def _gather(like: Like, x: Array, axis: int, index: Array, *, sparse_grad: bool) -> Array:
    x, index = jnp.atleast_1d(x, index)
    read = (slice(None) if i == axis % x.ndim else slice(n) for i, n in enumerate(index.shape))
    return jnp.take_along_axis(x[*read], index, axis, mode="clip")


def _scatter(
    like: Like,
    x: Array,
    axis: int,
    index: Array,
    source: Any,
    reduce: str = "set",
    include_self: bool = True,
) -> Array:
    how = _REDUCTIONS.get(reduce, reduce)
    dtype = working(x.dtype) if how in ("add", "multiply") else x.dtype
    x, index, new = jnp.atleast_1d(x.astype(dtype), index, cast(source, dtype))
    new = new[tuple(map(slice, index.shape))] if jnp.ndim(source) else new
    axis %= x.ndim
    if how == "set" and index.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        # As the gradient of a maximum does. A doubtful index then opens only its own row.
        return jnp.where(index == lax.broadcasted_iota(index.dtype, x.shape, axis), new, x)
    key = _along(index, axis)
    if not include_self:
        x = x.at[key].set(cast(_neutral(how, dtype), dtype))
    result = getattr(x.at[key], how)(new)
    if reduce != "mean":
        return result
    counts = jnp.maximum(jnp.full(x.shape, int(include_self)).at[key].add(1), 1).astype(dtype)
    return result // counts if dtype.kind in "iu" else result / counts


def _neutral(how: str, dtype: np.dtype) -> float:
    low, high = (
        (-np.inf, np.inf) if dtype.kind not in "iu" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return {"add": 0, "multiply": 1, "max": low, "min": high}[how]


def _bucket(
    like: Like, edges: Array, x: Any, *, out_int32: bool, right: bool, **more: Any
) -> Array:
    """It counts the edges below each value."""
    if more.get("sorter") is not None:
        edges = jnp.take_along_axis(edges, more["sorter"], -1)
    x, edges = jnp.asarray(x)[..., None], edges[..., None, :]
    is_above = edges > x if right or more.get("side") == "right" else edges >= x
    return jnp.sum(~is_above, -1)


TRANSLATIONS: dict[str, Translation] = {
    "_unsafe_index": _take,
    "_unsafe_index_put": _put,
    "gather": _gather,
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "scatter_add": functools.partial(_scatter, reduce="add"),
    "searchsorted": _bucket,
    "bucketize": lambda like, x, edges, **options: _bucket(like, edges, x, **options),
}

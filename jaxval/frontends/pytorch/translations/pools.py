"""Pools. Each function here is told how many axes it pools along: those are the last."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxval.frontends.pytorch.translations.common import Like, Translation, per_axis, working

type Sizes = Sequence[int]


class _Cells(NamedTuple):
    """Along one axis, a row for each output and a column for each cell of its window."""

    positions: np.ndarray
    counts: np.ndarray
    """Whether the cell belongs to the window and lies in the input."""


class _Sliding(NamedTuple):
    """A window's way along one axis."""

    length: int
    outputs: int
    size: int
    stride: int
    margin: int
    dilation: int

    @property
    def positions(self) -> np.ndarray:
        starts = np.arange(self.outputs) * self.stride - self.margin
        return starts[:, None] + np.arange(self.size) * self.dilation

    def cells(self, margin: int = 0) -> _Cells:
        at = self.positions
        return _Cells(at, (at >= -margin) & (at < self.length + margin))


def _slidings(
    rank: int, like: Like, x: Array, size: Sizes, stride: Sizes, margin: Sizes, dilation: Sizes
) -> list[_Sliding]:
    """The result's shape already shows what `ceil_mode` does."""
    geometry = (per_axis(each, rank) for each in (size, stride or size, margin, dilation))
    return list(map(_Sliding, x.shape[-rank:], like.shape[-rank:], *geometry))


def _slid(x: Array, neutral: Any, combine: Any, slidings: list[_Sliding]) -> Array:
    still = [_Sliding(n, n, 1, 1, 0, 1) for n in x.shape[: -len(slidings)]]
    *_, sizes, strides, _, dilations = zip(*still, *slidings)
    edges = [
        (s.margin, max(s.positions.max(initial=0) + 1 - s.length, 0)) for s in still + slidings
    ]
    neutral = np.asarray(neutral, x.dtype)
    return lax.reduce_window(x, neutral, combine, sizes, strides, edges, None, dilations)


def _lowest(x: Array) -> float:
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf


def _windows(x: Array, cells: list[_Cells], neutral: float) -> Array:
    """With the cells of each output's window along a new last axis."""
    first = x.ndim - len(cells)
    for i, (positions, counts) in enumerate(cells):
        x = jnp.take(x, positions, first + i, mode="clip")
        x = jnp.moveaxis(x, first + i + 1, -1)
        if not counts.all():
            kept = np.expand_dims(counts, tuple(range(1, len(cells))))
            x = jnp.where(kept, x, np.asarray(neutral, x.dtype))
    return x.reshape(*x.shape[: first + len(cells)], -1)


def _winners(x: Array, cells: list[_Cells]) -> Array:
    """The flat position of the first maximum in each window."""
    sizes = x.shape[-len(cells) :]
    flat = _windows(lax.iota(np.int64, math.prod(sizes)).reshape(sizes), cells, -1)
    chosen = jnp.argmax(_windows(x, cells, _lowest(x)), -1, keepdims=True)
    is_chosen = chosen == jnp.arange(flat.shape[-1])
    # Where all are -inf, a cell of the padding would come first.
    first = jnp.where(flat < 0, math.prod(sizes), flat).min(-1)
    return jnp.maximum(jnp.where(is_chosen, flat, 0).max(-1), first)


def _max_pool(rank: int, like: Like, x: Array, *geometry: Any) -> tuple[Array, Array]:
    slidings = _slidings(rank, like, x, *geometry[:4])
    cells = [each.cells() for each in slidings]
    if any(each.dilation > 1 for each in slidings):  # JAX has no gradient for such a window
        return _windows(x, cells, _lowest(x)).max(-1), _winners(x, cells)
    return _slid(x, _lowest(x), lax.max, slidings), _winners(x, cells)


def _divided(totals: Array, cells: list[_Cells]) -> Array:
    counts = functools.reduce(np.multiply.outer, (each.counts.sum(1) for each in cells))
    return totals / (counts.max() if counts.min() == counts.max() else counts).astype(totals.dtype)


def _average_pool(
    rank: int,
    like: Like,
    x: Array,
    size: Sizes,
    stride: Sizes,
    margin: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Array:
    slidings = _slidings(rank, like, x, size, stride, margin, [1])
    totals = _slid(x.astype(working(x.dtype)), 0, lax.add, slidings)
    if divisor:
        return totals / divisor
    return _divided(totals, [each.cells(each.margin * counts_padding) for each in slidings])


def _adaptive_cells(rank: int, like: Like, x: Array) -> list[_Cells]:
    cells = []
    for length, outputs in zip(x.shape[-rank:], like.shape[-rank:]):
        edges = np.arange(outputs + 1)[:, None] * length
        starts, stops = edges[:-1] // outputs, -(-edges[1:] // outputs)
        positions = starts + np.arange((stops - starts).max())
        cells.append(_Cells(positions, positions < stops))
    return cells


def _adaptive_average_pool(rank: int, like: Like, x: Array, size: object = None) -> Array:
    cells = _adaptive_cells(rank, like, x)
    return _divided(_windows(x.astype(working(x.dtype)), cells, 0).sum(-1), cells)


def _adaptive_max_pool(rank: int, like: Like, x: Array, size: object) -> tuple[Array, Array]:
    cells = _adaptive_cells(rank, like, x)
    return _windows(x, cells, _lowest(x)).max(-1), _winners(x, cells)


def _backward(forward: Translation, like: Like, gradient: Array, x: Array, *rest: Any) -> Array:
    """Any indices come last in `rest`, where `forward` ignores them."""
    gradient, x = (each.astype(working(like.dtype)) for each in (gradient, x))
    pooled = jax.ShapeDtypeStruct(gradient.shape, gradient.dtype)
    return jax.vjp(lambda x: jax.tree.leaves(forward(pooled, x, *rest))[0], x)[1](gradient)[0]


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _average_pool,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "adaptive_max_pool{}d": _adaptive_max_pool,
}
_FORWARD = {
    name.format(rank): functools.partial(pool, rank)
    for name, pool in _POOLS.items()
    for rank in (2, 3)
}
TRANSLATIONS: dict[str, Translation] = {
    **_FORWARD,
    **{f"{name}_backward": functools.partial(_backward, pool) for name, pool in _FORWARD.items()},
}

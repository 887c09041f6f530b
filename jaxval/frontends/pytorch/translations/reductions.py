"""Reductions, running ones, and sorting."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxval.frontends.pytorch.translations.common import Like, Translation, cast, working

type Axes = Sequence[int] | int | None


def _axes(x: Array, axes: Axes) -> tuple[int, ...]:
    """An empty list stands for all of them."""
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(axis % x.ndim for axis in listed or range(x.ndim)) if x.ndim else ()


def _widened(like: Like, x: Array) -> Array:
    """`dtype=` converts the input first."""
    return x.astype(like.dtype).astype(working(like.dtype))


def _reducing(reduce: Callable[[Array, tuple[int, ...]], Array], rounds: bool) -> Translation:
    def translation(like: Like, x: Array, axes: Axes = None, keepdim: bool = False) -> Array:
        return reduce(_widened(like, x) if rounds else x, _axes(x, axes))

    return translation


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return lax.reduce_or(x, axes) if x.dtype == bool else lax.reduce_sum(x, axes)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(x, axes) / cast(math.prod(x.shape[axis] for axis in axes), x.dtype)


def _truth(reduce: Callable[..., Array]) -> Translation:
    """Here an empty list stands for no axis."""
    return lambda like, x, axes=None, keepdim=False: reduce(
        x.astype(bool), () if axes == [] else _axes(x, axes)
    )


def _position(find: Callable[..., Array]) -> Translation:
    return lambda like, x, axis, keepdim: find(x, axis if x.ndim else None)


def _with_position(reduce: Callable[..., Array], find: Callable[..., Array]) -> Translation:
    return lambda like, x, *where: (reduce(x, _axes(x, where[0])), _position(find)(like, x, *where))


def _running(accumulate: Callable[[Array, int], Array]) -> Translation:
    return lambda like, x, axis: accumulate(_widened(like, x), axis % x.ndim) if x.ndim else x


def _running_extreme(accumulate: Callable[[Array, int], Array]) -> Translation:
    def translation(like: Like, x: Array, axis: int) -> tuple[Array, Array]:
        """Of equal elements, it names the last."""
        x, axis = jnp.atleast_1d(x), axis % max(x.ndim, 1)
        extremes, positions = accumulate(x, axis), lax.broadcasted_iota(np.int64, x.shape, axis)
        return extremes, lax.cummax(jnp.where((x == extremes) | jnp.isnan(x), positions, 0), axis)

    return translation


def _sort(
    like: Like, x: Array, dim: int, descending: bool, stable: bool | None = False
) -> tuple[Array, ...]:
    x, axis = jnp.atleast_1d(x), dim % max(x.ndim, 1)

    def turned(arrays: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(lax.rev(each, [axis]) if descending else each for each in arrays)

    operands = turned([x, lax.broadcasted_iota(np.int64, x.shape, axis)])
    return turned(lax.sort(operands, axis, is_stable=bool(stable)))


TRANSLATIONS: dict[str, Translation] = {
    "sum": _reducing(_sum, rounds=True),
    "mean": _reducing(_mean, rounds=True),
    "prod": _reducing(lax.reduce_prod, rounds=True),
    **dict.fromkeys(("amax", "max.default"), _reducing(jnp.max, rounds=False)),
    **dict.fromkeys(("amin", "min.default"), _reducing(jnp.min, rounds=False)),
    "any": _truth(jnp.any),
    "all": _truth(jnp.all),
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "max.dim": _with_position(jnp.max, jnp.argmax),
    "min.dim": _with_position(jnp.min, jnp.argmin),
    "cumsum": _running(lax.cumsum),
    "cumprod": _running(lax.cumprod),
    "logcumsumexp": _running(lax.cumlogsumexp),
    "cummax": _running_extreme(lax.cummax),
    "cummin": _running_extreme(lax.cummin),
    "sort": _sort,
}

"""Operators that make tensors, or copy their elements to places that are known beforehand."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxval.frontends.pytorch.translations.common import Like, Translation, cast, each, working


def _filled(like: Like, *arguments: Any) -> Array:
    """The value is the last argument. A float that a short integer cannot hold wraps around."""
    is_short = like.dtype.kind in "iu" and like.dtype.itemsize < 4
    return cast(cast(arguments[-1], np.dtype(np.int32)) if is_short else arguments[-1], like.dtype)


def _range(like: Like, *ends: float) -> Array:
    start, _, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    dtype = working(like.dtype)
    counted = lax.iota(dtype, like.shape[0])
    counted = counted if step == 1 else counted * cast(step, dtype)
    return counted + cast(start, dtype) if start else counted


def _concatenated(like: Like, parts: Sequence[Array], axis: int) -> Array:
    """A part of shape (0,) goes with parts of any rank."""
    kept = [part.astype(like.dtype) for part in parts if part.ndim == len(like.shape)]
    return jnp.concatenate(kept, axis)


def _padded(like: Like, x: Array, margins: Sequence[int], value: float) -> Array:
    """The margins of the last axis come first."""
    edges = [(before, after, 0) for before, after in zip(margins[::2], margins[1::2])]
    edges += [(0, 0, 0)] * (x.ndim - len(edges))
    return lax.pad(x, cast(value, x.dtype), edges[::-1])


TRANSLATIONS: dict[str, Translation] = {
    **each("clone lift_fresh_copy", lambda like, x: x),
    **each("_to_copy copy fill full full_like new_full scalar_tensor", _filled),
    **each("zero zeros zeros_like new_zeros", lambda like, *_: cast(0, like.dtype)),
    **each("ones ones_like new_ones", lambda like, *_: cast(1, like.dtype)),
    **each(
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        lambda like, *_: lax.empty(like.shape, like.dtype),
    ),
    "arange": _range,
    "cat": _concatenated,
    "flip": lambda like, x, axes: jnp.flip(x, axes) if x.ndim else x,
    "repeat": lambda like, x, repeats: jnp.tile(x, repeats),
    "constant_pad_nd": _padded,
}

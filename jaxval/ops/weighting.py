"""Softmax, and attention, which weights values by it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.ops.jitted import jitted
from jaxval.ops.values import float_accumulator, on_working_values


@jitted
@on_working_values
def softmax(x: jax.Array, *, axis: int, scale: float) -> jax.Array:
    weights = lax.exp(_below_peak(x, axis, scale))
    return weights / jnp.sum(weights, axis, keepdims=True)


@jitted
@on_working_values
def log_softmax(x: jax.Array, *, axis: int, scale: float) -> jax.Array:
    below = _below_peak(x, axis, scale)
    # The peak's own 1 is kept out of the sum, where it would swamp terms that are all tiny.
    peaks = (below == 0).astype(below.dtype)
    others, tied = (jnp.sum(y, axis, keepdims=True) for y in (lax.exp(below) - peaks, peaks))
    return below - lax.log1p(others + (tied - 1))


@jitted
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None = None,
    *,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    mixed_precision: bool,
    layout: str,
) -> jax.Array:
    dot = functools.partial(
        jnp.einsum,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=float_accumulator(q.dtype, mixed_precision),
    )
    q, k, v = (jnp.moveaxis(x, layout.index("H"), 1) for x in (q, k, v))
    (batch, heads, queries, depth), (_, shared, keys, _) = q.shape, k.shape
    # The heads that share keys are one longer run of queries.
    stacked = (batch, shared, heads // shared * queries)
    scores = dot("bhqd,bhkd->bhqk", q.reshape(*stacked, depth), k)
    scores = scores.reshape(batch, heads, queries, keys) * (depth**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * lax.tanh(scores / softcap)
    scores = _masked(scores, mask, causal)
    peak = jnp.max(scores, -1, keepdims=True, initial=-np.inf)
    is_blind = peak == -np.inf
    weights = lax.exp(scores - jnp.where(is_blind, 0, peak))
    mixed = dot("bhqk,bhkd->bhqd", weights.reshape(*stacked, keys), v)
    total = jnp.where(is_blind, 1, jnp.sum(weights, -1, keepdims=True))
    output = mixed.reshape(batch, heads, queries, v.shape[3]) / total
    return jnp.moveaxis(output.astype(v.dtype), 1, layout.index("H"))


def _below_peak(x: jax.Array, axis: int, scale: float) -> jax.Array:
    below = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=-np.inf))
    return below if scale == 1 else below * scale


def _masked(scores: jax.Array, mask: jax.Array | None, causal: bool) -> jax.Array:
    if mask is not None:
        mask = jnp.broadcast_to(mask, scores.shape)
        if mask.dtype == np.bool_:
            scores = jnp.where(mask, scores, -np.inf)
        else:
            scores = scores + mask.astype(scores.dtype)
    if not causal:
        return scores
    query, key = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (2, 3))
    return jnp.where(key <= query, scores, -np.inf)

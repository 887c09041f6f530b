"""Softmax, and attention, which weights values by it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.quantized import DeviceTensor, QArray, type_of
from jaxval.ops.jitted import jitted
from jaxval.ops.values import float_accumulator, looked_up, storing, working_values
from jaxval.quant.narrow import unpacked
from jaxval.quant.wide import widen


@jitted
@storing
def softmax(x: DeviceTensor, *, axis: int, scale: float, mixed_precision: bool) -> jax.Array:
    if isinstance(x, QArray):
        _, weights, total = _weighted_codes(x, axis, scale)
        return weights * (1 / total)
    weights = lax.exp(_below_peak(working_values(x, mixed_precision), axis, scale))
    return weights / jnp.sum(weights, axis, keepdims=True)


@jitted
@storing
def log_softmax(x: DeviceTensor, *, axis: int, scale: float, mixed_precision: bool) -> jax.Array:
    if isinstance(x, QArray):
        below, _, total = _weighted_codes(x, axis, scale)
        return below - lax.log(total)
    below = _below_peak(working_values(x, mixed_precision), axis, scale)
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


def _weighted_codes(x: QArray, axis: int, scale: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`_below_peak`, its exponential, and the sum of that.

    A code lies a whole number of steps below the peak, so a table holds every exponential.
    """
    codes, step = unpacked(x.values), -scale * widen(x.qinfo.scale)
    table = lax.exp(step * lax.iota(np.float64, 2 ** type_of(x).bits))

    def gaps_to(peak: jax.Array) -> jax.Array:
        """A difference of signed codes may wrap, but it is right when read as unsigned."""
        return (peak - codes).view(f"uint{8 * codes.dtype.itemsize}")

    peak = jnp.max(codes, axis, keepdims=True, initial=type_of(x).integer_range[0])
    total = jnp.sum(looked_up(table, gaps_to(peak)), axis, keepdims=True)
    # Behind the barrier XLA looks the weights up again, which costs less than storing them.
    peak, total = lax.optimization_barrier((peak, total))
    gaps = gaps_to(peak)
    return step * widen(gaps), looked_up(table, gaps), total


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

"""Softmax, and attention, which weights values by it."""

import math
from collections.abc import Iterator

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.reference.arrays import quietly, widened
from jaxval.reference.quantization import on_real_values

# A block of queries has few enough scores to stay in cache, but enough rows for BLAS to be quick.
_SCORES_AT_ONCE, _FEWEST_QUERIES = 2**17, 16


@on_real_values(takes_mixed_precision=True)
def softmax(x: np.ndarray, *, axis: int = -1, scale: float = 1.0) -> np.ndarray:
    """exp(scale * x), divided by its sum along `axis`.

    A row that holds NaN or +inf, or nothing but -inf, gives NaN.
    """
    return np.exp(_log_shares(x * scale, axis))


@on_real_values(takes_mixed_precision=True)
def log_softmax(x: np.ndarray, *, axis: int = -1, scale: float = 1.0) -> np.ndarray:
    """The logarithm of `softmax`."""
    return _log_shares(x * scale, axis)


def _log_shares(scores: np.ndarray, axis: int) -> np.ndarray:
    below = scores - scores.max(axis, keepdims=True, initial=-np.inf)
    return below - np.log(np.exp(below).sum(axis, keepdims=True))


def attention_shape(q: Sizes, k: Sizes, v: Sizes, *mask: Sizes, **unused: object) -> Sizes:
    return (*q[:3], v[3])


@quietly
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    mixed_precision: bool = True,
    layout: str = "BHSD",
) -> np.ndarray:
    """softmax(scale * q k^T) v. `scale` is 1 / sqrt(D) unless it is given.

    Consecutive heads of `q` share a head of `k` and `v`. `mask` broadcasts to (B, H, queries,
    keys): True where a query sees a key, or a float to add. If `causal`, query i sees no key past
    i. A query that sees nothing gives zero. `softcap` turns a score s into c * tanh(s / c) first.
    """
    q, k, v = by_head((q, k, v), layout)
    parts = []
    for rows, bias in query_blocks(q.shape, k.shape[2], mask, causal):
        scores = q[:, :, rows] @ k.swapaxes(2, 3) * score_scale(scale, q.shape)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores = np.where(bias == -np.inf, bias, scores + bias)
        is_blind = np.broadcast_to(bias == -np.inf, scores.shape).all(-1, keepdims=True)
        parts.append(np.where(is_blind, 0.0, np.exp(_log_shares(scores, -1)) @ v))
    return np.moveaxis(np.concatenate(parts, 2), 1, layout.index("H"))


def score_scale(scale: float | None, q_shape: Sizes) -> float:
    return 1 / math.sqrt(q_shape[3]) if scale is None else scale


def by_head(qkv: tuple[np.ndarray, ...], layout: str) -> tuple[np.ndarray, ...]:
    """In float64 and BHSD, with a head of `k` and of `v` for each head of `q`."""
    q, k, v = (np.moveaxis(widened(x), layout.index("H"), 1) for x in qkv)
    shared = np.arange(q.shape[1]) * k.shape[1] // max(q.shape[1], 1)
    return q, k[:, shared], v[:, shared]


def query_blocks(
    q_shape: Sizes, keys: int, mask: np.ndarray | None, causal: bool
) -> Iterator[tuple[slice, np.ndarray]]:
    """A few queries at a time, with what the masks add to their scores."""
    batch, heads, queries, _ = q_shape
    step = max(_SCORES_AT_ONCE // max(batch * heads * keys, 1), _FEWEST_QUERIES)
    for start in range(0, max(queries, 1), step):
        rows = slice(start, start + step)
        bias = np.zeros(())
        if mask is not None:
            part = np.broadcast_to(mask, (*mask.shape[:-2], queries, keys))[..., rows, :]
            bias = np.where(part, 0.0, -np.inf) if mask.dtype == np.bool_ else widened(part)
        if causal:
            bias = np.where(np.arange(keys) <= np.arange(queries)[rows, None], bias, -np.inf)
        yield rows, bias

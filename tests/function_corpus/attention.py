import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.function_corpus import entry
from tests.function_corpus.entry import BF16, F32, LOG2E, tf32, through, truncating, upcast


def everything(i, j):
    return (i >= 0) & (j >= 0)


def causal(i, j):
    return j <= i


def window(width):
    return lambda i, j: (j <= i) & (j > i - width)


def specs(visible):
    """In float32 throughout, with the weights cast for the second product, and with no casts."""

    def masked(scores, fill):
        mask = visible(jnp.arange(scores.shape[-2])[:, None], jnp.arange(scores.shape[-1]))
        return scores if visible is everything else jnp.where(mask, scores, fill)

    def plain(q, k, v):
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
        return jax.nn.softmax(masked(scores, -jnp.inf)) @ v

    def cast(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=F32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(masked(scores, jnp.finfo(F32).min)).astype(v.dtype)
        return jnp.einsum("hqk,hkd->hqd", weights, v)

    return {"upcast": upcast(plain), "cast": cast, "plain": plain}


def flash(visible=everything, block=64, start=-1e30, scale=None, rescale=True, **narrow):
    """`narrow` rounds or spoils any of q, k, scores, p, v and the accumulator on its way."""

    def via(name, x):
        return narrow[name](x) if name in narrow else x

    @upcast
    def kernel(q, k, v):
        q = via("q", q * F32(LOG2E * (scale or q.shape[-1] ** -0.5)))
        top, total = np.full((*q.shape[:2], 1), start, F32), F32(0)
        out, k, v = np.zeros_like(q), via("k", k), via("v", v)
        for first in range(0, k.shape[1], block):
            keys = np.arange(first, min(first + block, k.shape[1]))
            mask = visible(np.arange(q.shape[1])[:, None], keys)
            scores = np.where(mask, via("scores", q @ k[:, keys].swapaxes(1, 2)), F32(-np.inf))
            new = np.maximum(top, scores.max(-1, keepdims=True))
            p, shrink = np.exp2(scores - new), np.exp2(top - new)
            total = total * shrink + p.sum(-1, keepdims=True)
            out = via("accumulator", (out * shrink if rescale else out) + via("p", p) @ v[:, keys])
            top = new
        return out / total

    return kernel


@upcast
def no_max(q, k, v):
    e = np.exp(q @ k.swapaxes(1, 2) * F32(q.shape[-1] ** -0.5))
    return e / e.sum(-1, keepdims=True) @ v


def by_jax(q, k, v):
    heads_last = (x.swapaxes(0, 1) for x in (q, k, v))
    return jax.nn.dot_product_attention(*heads_last, is_causal=True).swapaxes(0, 1)


def by_torch(q, k, v):
    attend = entry.functional().scaled_dot_product_attention
    return attend(q[None], k[None], v[None], is_causal=True)[0]


def scaled_first(q, k, v):
    return jax.nn.softmax((q * q.shape[-1] ** -0.5) @ k.swapaxes(1, 2)) @ v


def half(x):
    return through(x, BF16)


def tail(x):
    return entry.padded(x, 1, 64)


def only(specs, *names):
    return {name: specs[name] for name in names}


FULL, CAUSAL, WINDOW = specs(everything), specs(causal), specs(window(100))
SQUARE, ODD = ((2, 128, 64),) * 3, ((1, 127, 80),) * 3
LONG = ((1, 16, 64), *((1, 4096, 64),) * 2)
UPCAST, CASTS = only(FULL, "upcast"), only(CAUSAL, "cast", "plain")
right = functools.partial(entry.entries, "attention", True)
faulty = functools.partial(entry.entries, "attention", False)

ENTRIES = [
    *right("flash", flash(), FULL, ODD),
    *right("flash_long", flash(), FULL, LONG),
    *right("flash_tiny", flash(block=1), FULL, ((8, 3, 2),) * 3),
    *right("flash_window", flash(window(100), block=16), WINDOW, SQUARE),
    *right("flash_half_weights", flash(causal, p=half), CASTS, SQUARE, ["bfloat16"]),
    *right("declared_half", flash(p=half, q=half), UPCAST, ODD, ["bfloat16"], operands="bfloat16"),
    *right(
        "declared_tf32",
        flash(q=tf32, k=tf32, p=tf32, v=tf32),
        FULL,
        ODD,
        ["float32"],
        operands="tf32",
    ),
    *right("scaled_first", scaled_first, only(FULL, "plain"), ODD, arrays="jax"),
    *right("jax", by_jax, CASTS, SQUARE, arrays="jax"),
    *right("torch", by_torch, CASTS, SQUARE, arrays="torch"),
    *faulty("no_max", no_max, FULL, SQUARE),
    *faulty("max_from_zero", flash(start=0), FULL, SQUARE),
    *faulty("no_rescale", flash(rescale=False), FULL, SQUARE),
    *faulty("scale_of_padded_head", flash(scale=128**-0.5), FULL, ODD),
    *faulty("unmasked_tail", flash(k=tail, v=tail), FULL, ODD),
    *faulty("sees_one_ahead", flash(lambda i, j: j <= i + 1), CAUSAL, SQUARE),
    *faulty("window_one_wider", flash(window(101)), WINDOW, SQUARE),
    *faulty("dropped_last", flash(lambda i, j: j != 4095), FULL, LONG),
    *faulty("dropped_inner", flash(lambda i, j: j != 1500), FULL, LONG),
    *faulty("tf32_scores", flash(q=tf32, k=tf32), FULL, LONG, ["float32"]),
    *faulty("tf32_values", flash(p=tf32, v=tf32), FULL, LONG, ["float32"]),
    *faulty("half_weights", flash(p=half), UPCAST, LONG),
    *faulty("half_scores", flash(scores=half), only(FULL, "upcast", "cast"), SQUARE),
    *faulty("half_accumulator", flash(accumulator=half), only(FULL, "upcast", "cast"), LONG),
    *faulty("truncating", truncating(flash()), UPCAST, LONG, ["bfloat16"]),
]

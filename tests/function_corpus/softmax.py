import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.function_corpus import entry
from tests.function_corpus.entry import BF16, F32, LOG2E, through, truncating, upcast


def naive(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@upcast
def two_pass(x, top=lambda x: x.max(-1, keepdims=True), exp=np.exp, total=None):
    e = exp(x - top(x))
    return e / (total(e) if total else e.sum(-1, keepdims=True))


@upcast
def online(x, block=64, start=-np.inf, rescale=True, dtype=F32):
    top, total = np.full((len(x), 1), start, F32), np.zeros((len(x), 1), F32)
    for first in range(0, x.shape[1], block):
        part = x[:, first : first + block]
        new = np.maximum(top, part.max(-1, keepdims=True))
        total = total * np.exp(top - new) if rescale else total
        top, total = new, through(total + np.exp(part - new).sum(-1, keepdims=True), dtype)
    return np.exp(x - top) * (1 / total)


@upcast
def base_two(x):
    scaled = x * LOG2E
    e = jnp.exp2(scaled - scaled.max(-1, keepdims=True))
    return e * (1 / e.sum(-1, keepdims=True))


@upcast
def by_logsumexp(x):
    return jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))


def unmasked_tail(x):
    return two_pass(entry.padded(x, 1, 128))[:, : x.shape[1]]


def without(position):
    return lambda e: np.delete(e, position, -1).sum(-1, keepdims=True)


def variant(**options):
    return functools.partial(two_pass, **options)


UPCAST = {"upcast": upcast(jax.nn.softmax)}
SPECS = UPCAST | {"plain": jax.nn.softmax, "naive": naive}
ROWS, LONG = ((8, 1000),), ((8, 4096),)
right = functools.partial(entry.entries, "softmax", True)
faulty = functools.partial(entry.entries, "softmax", False)

ENTRIES = [
    *right("two_pass", two_pass, SPECS, ROWS),
    *right("in_order", variant(total=lambda e: e.cumsum(-1)[:, -1:]), SPECS, LONG),
    *right("online", online, SPECS, ROWS),
    *right("online_by_element", functools.partial(online, block=1), SPECS, ((4, 200),)),
    *right("online_from_finite", functools.partial(online, start=-1e30), UPCAST, ROWS),
    *right("exp2", base_two, SPECS, ((64, 7),), arrays="jax"),
    *right("logsumexp", by_logsumexp, SPECS, ((64, 7),), arrays="jax"),
    *right("jax", jax.nn.softmax, {"plain": jax.nn.softmax}, ROWS, arrays="jax"),
    *right("torch", lambda x: x.softmax(-1), SPECS, ROWS, arrays="torch"),
    *faulty("no_max", variant(top=lambda x: 0), SPECS, ROWS),
    *faulty("global_max", variant(top=np.max), SPECS, ROWS),
    *faulty("max_of_first_block", variant(top=lambda x: x[:, :512].max(-1)[:, None]), SPECS, ROWS),
    *faulty("max_from_zero", functools.partial(online, start=0), SPECS, ROWS),
    *faulty("no_rescale", functools.partial(online, rescale=False), SPECS, ROWS),
    *faulty("unmasked_tail", unmasked_tail, SPECS, ((8, 4095),)),
    *faulty("dropped_last", variant(total=without(-1)), SPECS, LONG),
    *faulty("dropped_inner", variant(total=without(2731)), SPECS, LONG),
    *faulty("half_sum", functools.partial(online, block=8, dtype=BF16), SPECS, LONG),
    *faulty("float16_sum", functools.partial(online, dtype=np.float16), UPCAST, LONG),
    *faulty("half_exp", variant(exp=lambda x: through(np.exp(x), BF16)), UPCAST, ROWS),
    *faulty(
        "short_log2e",
        variant(exp=lambda x: np.exp2(x * F32(1.4427))),
        UPCAST,
        ((64, 7),),
        ["float32"],
    ),
    *faulty(
        "epsilon",
        variant(total=lambda e: e.sum(-1)[:, None] + F32(1e-5)),
        UPCAST,
        ROWS,
        ["float32"],
    ),
    *faulty("truncating", truncating(two_pass), UPCAST, LONG, ["bfloat16"]),
]

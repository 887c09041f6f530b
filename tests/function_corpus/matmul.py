import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.function_corpus import entry
from tests.function_corpus.entry import BF16, F32, tf32, through, truncating, upcast


@upcast
def split_k(a, b, start=0.0, block=512, partial=F32, running=F32):
    total = np.zeros((len(a), b.shape[1]), F32) + start
    for k in range(0, len(b), block):
        total = through(total + through(a[:, k : k + block] @ b[k : k + block], partial), running)
    return total


def variant(**options):
    return functools.partial(split_k, **options)


def narrowing(left, right):
    return upcast(lambda a, b: left(a) @ right(b))


def without(k):
    return upcast(lambda a, b: np.delete(a, k, 1) @ np.delete(b, k, 0))


@upcast
def three_bfloat16_passes(a, b):
    a_high, b_high = through(a, BF16), through(b, BF16)
    return a_high @ b_high + through(a - a_high, BF16) @ b_high + a_high @ through(b - b_high, BF16)


def dense(a, b, bias):
    return (jnp.dot(a, b, preferred_element_type=F32) + bias).astype(a.dtype)


def dense_gelu(a, b, bias):
    return jax.nn.gelu(jnp.dot(a, b, preferred_element_type=F32) + bias).astype(a.dtype)


def with_gelu(product):
    return upcast(lambda a, b, bias: np.asarray(jax.nn.gelu(product(a, b) + bias)))


def half(x):
    return through(x, BF16)


SPECS = {"plain": jnp.dot, "upcast": upcast(jnp.dot)}
DENSE, GELU = {"bias": dense}, {"gelu": dense_gelu}
SCALED = {"scaled": upcast(lambda a, b: 0.3 * (a @ b))}
LONG, RAGGED = ((16, 4096), (4096, 24)), ((33, 100), (100, 17))
BIASED = (*LONG, (24,))
right = functools.partial(entry.entries, "matmul", True)
faulty = functools.partial(entry.entries, "matmul", False)

ENTRIES = [
    *right("jax", jnp.dot, SPECS, LONG, arrays="jax"),
    *right("torch", lambda a, b: a @ b, SPECS, RAGGED, arrays="torch"),
    *right("split_k", split_k, SPECS, LONG),
    *right("in_order", variant(block=1), SPECS, RAGGED),
    *right("bias_first", variant(block=1), DENSE, (*RAGGED, (17,))),
    *right("scaled_first", upcast(lambda a, b: (F32(0.3) * a) @ b), SCALED, RAGGED),
    *right("gelu", with_gelu(split_k), GELU, BIASED),
    *right("declared_tf32", narrowing(tf32, tf32), SPECS, LONG, ["float32"], operands="tf32"),
    *faulty("tf32", narrowing(tf32, tf32), SPECS, LONG, ["float32"]),
    *faulty("tf32_weights", narrowing(np.asarray, tf32), SPECS, LONG, ["float32"]),
    *faulty("tf32_with_bias", lambda a, b, c: tf32(a) @ tf32(b) + c, DENSE, BIASED, ["float32"]),
    *faulty("tf32_with_gelu", with_gelu(narrowing(tf32, tf32)), GELU, BIASED, ["float32"]),
    *faulty("bfloat16_as_tf32", narrowing(half, half), SPECS, LONG, ["float32"], operands="tf32"),
    *faulty("three_passes", three_bfloat16_passes, SPECS, LONG, ["float32"]),
    *faulty("half_partials", variant(block=2048, partial=BF16), SPECS, LONG),
    *faulty("float16_partials", variant(partial=np.float16), SPECS, LONG),
    *faulty("half_accumulator", variant(running=BF16), SPECS, LONG),
    *faulty("half_partials_with_gelu", with_gelu(variant(partial=BF16)), GELU, BIASED),
    *faulty("dropped_last", without(-1), SPECS, LONG),
    *faulty("dropped_inner", without(1777), SPECS, LONG),
    *faulty("dropped_with_gelu", with_gelu(without(1777)), GELU, BIASED),
    *faulty("dropped_tail", without(slice(96, None)), SPECS, RAGGED),
    *faulty("rounded_before_bias", lambda a, b, c: split_k(a, b) + c, DENSE, BIASED, ["bfloat16"]),
    *faulty("truncating", truncating(split_k), SPECS, LONG, ["bfloat16"]),
]

"""Causal flash attention in Pallas, checked against five lines of plain JAX.

On a GPU it compiles through Triton, which Pallas has up to JAX 0.11. Otherwise it is interpreted.
"""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

import jaxval

BLOCK = 64


def spec(q, k, v):
    """The cast says that the weights may be rounded to the dtype of `v`."""
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores / math.sqrt(q.shape[2]), -jnp.inf)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v)


def _attend_block(q_ref, k_ref, v_ref, out_ref, *, precision):
    dot = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)
    q, block = q_ref[...], pl.program_id(1)
    scale = math.log2(math.e) / math.sqrt(q.shape[1])
    rows = block * BLOCK + lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0)
    columns = lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1)

    def add_keys(i, state):
        top, total, out = state
        k, v = k_ref[pl.ds(i * BLOCK, BLOCK), :], v_ref[pl.ds(i * BLOCK, BLOCK), :]
        scores = jnp.where(i * BLOCK + columns <= rows, dot(q, k.T) * scale, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, shrink = jnp.exp2(scores - new_top[:, None]), jnp.exp2(top - new_top)
        out = out * shrink[:, None] + dot(weights.astype(v.dtype), v)
        return new_top, total * shrink + weights.sum(axis=1), out

    zeros = jnp.zeros(BLOCK, jnp.float32)
    start = zeros - jnp.inf, zeros, jnp.zeros(q.shape, jnp.float32)
    _, total, out = lax.fori_loop(0, block + 1, add_keys, start)
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)


def _backend_options():
    triton = "jax.experimental.pallas.triton"
    if jax.default_backend() != "gpu" or not importlib.util.find_spec(triton):
        return {"interpret": True}
    params = importlib.import_module(triton).CompilerParams(num_warps=4, num_stages=1)
    return {"compiler_params": params}


@functools.partial(jax.jit, static_argnames="tf32")
def flash_attention(q, k, v, tf32=False):
    """The inputs are (heads, length, depth), and depth is a power of two from 16 up."""
    heads, length, depth = q.shape
    # The causal mask hides the padded keys from every real query.
    q, k, v = (jnp.pad(x, ((0, 0), (0, -length % BLOCK), (0, 0))) for x in (q, k, v))
    rows = pl.BlockSpec((None, BLOCK, depth), lambda head, block: (head, block, 0))
    whole = pl.BlockSpec((None, q.shape[1], depth), lambda head, block: (head, 0, 0))
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 and not tf32 else None
    return pl.pallas_call(
        functools.partial(_attend_block, precision=precision),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(heads, q.shape[1] // BLOCK),
        in_specs=[rows, whole, whole],
        out_specs=rows,
        **_backend_options(),
    )(q, k, v)[:, :length]


def main():
    for dtype in (jnp.float32, jnp.bfloat16):
        x = jax.ShapeDtypeStruct((2, 200, 64), dtype)
        report = jaxval.check_function(flash_attention, spec, x, x, x)
        print(report)
        report.assert_ok()


if __name__ == "__main__":
    main()

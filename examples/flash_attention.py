"""Causal flash attention in Pallas, checked against five lines of plain JAX.

It is written for Mosaic GPU, which compiles it on a Hopper GPU from JAX 0.11.2 on. JAX 0.12
interprets it on any other device.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxval

BLOCK = 64


def spec(q, k, v):
    """The cast says that the weights may be rounded to the dtype of `v`."""
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores / math.sqrt(q.shape[2]), -jnp.inf)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v)


def _product(a, b):
    def multiply(accumulator):
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _by_row(vector, like):
    return lax.broadcast_in_dim(vector, like.shape, (0,))


def _attend_block(q_ref, k_ref, v_ref, out_ref, q, k, v, arrived):
    """`q`, `k` and `v` are blocks in shared memory."""
    head, block = lax.axis_index("head"), lax.axis_index("block")
    scale = math.log2(math.e) / math.sqrt(q.shape[1])

    def fetch(source, index, target):
        plgpu.copy_gmem_to_smem(source.at[head, pl.ds(index * BLOCK, BLOCK)], target, arrived)
        plgpu.barrier_wait(arrived)

    def add_keys(i, state):
        top, total, out = state
        fetch(k_ref, i, k)
        fetch(v_ref, i, v)
        scores = _product(q, k.transpose((1, 0))) * scale
        rows, columns = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
        scores = jnp.where(i * BLOCK + columns <= block * BLOCK + rows, scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, shrink = jnp.exp2(scores - _by_row(new_top, scores)), jnp.exp2(top - new_top)
        out = out * _by_row(shrink, out) + _product(weights.astype(v.dtype), v)
        return new_top, total * shrink + weights.sum(axis=1), out

    fetch(q_ref, block, q)
    zeros = jnp.zeros(BLOCK, jnp.float32)
    start = zeros - jnp.inf, zeros, jnp.zeros(q.shape, jnp.float32)
    _, total, out = lax.fori_loop(0, block + 1, add_keys, start)
    q[...] = (out / _by_row(total, out)).astype(q.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(q, out_ref.at[head, pl.ds(block * BLOCK, BLOCK)])
    plgpu.wait_smem_to_gmem(0)


def _is_hopper():
    device = jax.devices()[0]
    return device.platform == "gpu" and device.compute_capability == "9.0"


@jax.jit
def flash_attention(q, k, v):
    """The inputs are (heads, length, depth) in a half type. Depth is a power of two from 16 up."""
    heads, length, depth = q.shape
    # The causal mask hides the padded keys from every real query.
    q, k, v = (jnp.pad(x, ((0, 0), (0, -length % BLOCK), (0, 0))) for x in (q, k, v))
    return plgpu.kernel(
        _attend_block,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=[*[plgpu.SMEM((BLOCK, depth), q.dtype)] * 3, plgpu.Barrier()],
        grid=(heads, q.shape[1] // BLOCK),
        grid_names=("head", "block"),
        interpret=None if _is_hopper() else plgpu.InterpretGPUParams(),
    )(q, k, v)[:, :length]


def main():
    for dtype in (jnp.bfloat16, jnp.float16):
        x = jax.ShapeDtypeStruct((2, 200, 64), dtype)
        report = jaxval.check_function(flash_attention, spec, x, x, x)
        print(report)
        report.assert_ok()


if __name__ == "__main__":
    main()

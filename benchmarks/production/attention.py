"""PyTorch's softmax attention, and FLA's gated linear attention."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import jaxval
from benchmarks.production.entry import SLIGHTLY_MORE, Entry, as_spec, in_float32, inputs_of

# Two tiles of 64 and part of a third.
HEADS, LENGTH, DEPTH = 2, 150, 64
SCALE = DEPTH**-0.5
LOG_DECAY_OF_HEADS = np.float32([-1 / 32, -1 / 4])


def softmax_attention(dtype, causal):
    @in_float32
    def spec(q, k, v):
        scores = q @ k.mT * SCALE
        if causal:
            scores = jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    def kernel(q, k, v, scale=SCALE):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    def sees_next_key(q, k, v):
        # Each query moves one row down, so that the kernel's own mask shows it one key more.
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        return kernel(F.pad(q, (0, 0, 1, 0)), k, v)[:, :, 1:]

    def misses_last_key(q, k, v):
        return kernel(q, k[:, :, :-1].contiguous(), v[:, :, :-1].contiguous())

    return Entry(
        f"scaled_dot_product_attention {dtype}" + (", causal" if causal else ""),
        as_spec(spec, *inputs_of(dtype, *[(1, HEADS, LENGTH, DEPTH)] * 3), gradients=True),
        kernel,
        {
            "mask off by one": sees_next_key if causal else misses_last_key,
            "scale 3% off": partial(kernel, scale=SCALE * SLIGHTLY_MORE),
        },
    )


@in_float32
def recurrence(q, k, v, log_decay):
    def step(state, token):
        q, k, v, log_decay = token
        state = state * jnp.exp(log_decay)[..., None, None] + k[..., None] * v[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q * SCALE, state)

    tokens = [x.swapaxes(0, 1) for x in (q, k, v, log_decay)]
    _, outputs = jax.lax.scan(step, jnp.zeros((len(q), HEADS, DEPTH, DEPTH)), tokens)
    return outputs.swapaxes(0, 1)


def recurrence_with_fixed_decay(q, k, v):
    return recurrence(q, k, v, jnp.broadcast_to(LOG_DECAY_OF_HEADS, q.shape[:3]))


@cache
def load_chunk_simple_gla():
    """Leaves each autotuner one of FLA's own settings. Trying all takes some 200 compiles."""
    from fla.ops.common import chunk_h, chunk_o
    from fla.ops.simple_gla import chunk_simple_gla

    for kernel in (
        chunk_h.chunk_fwd_kernel_h,
        chunk_h.chunk_bwd_kernel_dh,
        chunk_o.chunk_fwd_kernel_o,
        chunk_o.chunk_bwd_kernel_dqkwg,
        chunk_o.chunk_bwd_kernel_dv,
    ):
        tuner = kernel.fn
        usual = [each for each in tuner.configs if (each.num_warps, each.num_stages) == (4, 3)]
        tuner.configs = usual[-1:]  # the largest tiles
    return chunk_simple_gla


def gla(q, k, v, log_decay):
    return load_chunk_simple_gla()(q, k, v, g=log_decay)[0]


def gla_with_fixed_decay(q, k, v, rate=1.0):
    log_decay = torch.tensor(LOG_DECAY_OF_HEADS, device=q.device) * rate
    return load_chunk_simple_gla()(q, k, v, g_gamma=log_decay)[0]


def forgetful(kernel):
    """Runs the first chunk and the rest apart, so that no state passes between them."""

    def faulty(*inputs):
        parts = slice(64), slice(64, None)
        return torch.cat([kernel(*(x[:, part].clone() for x in inputs)) for part in parts], dim=1)

    return faulty


QKV = inputs_of("bfloat16", *[(1, LENGTH, HEADS, DEPTH)] * 3)
KERNELS = [
    *(
        softmax_attention(dtype, causal)
        for dtype in ("bfloat16", "float16")
        for causal in (False, True)
    ),
    Entry(
        "FLA chunk_simple_gla bfloat16",
        as_spec(recurrence, *QKV, jaxval.Input((1, LENGTH, HEADS), within=(-0.5, 0))),
        gla,
        {
            "state lost after a chunk": forgetful(gla),
            "decay 10% off": lambda q, k, v, log_decay: gla(q, k, v, log_decay * 1.1),
        },
    ),
    # On an H100 with Triton 3.4 to 3.7.0, FLA refuses the backward pass of a decay for each
    # token, which those versions miscompile. It does take a decay for each head.
    Entry(
        "FLA chunk_simple_gla bfloat16, gradients",
        as_spec(recurrence_with_fixed_decay, *QKV, gradients=True),
        gla_with_fixed_decay,
        {
            "state lost after a chunk": forgetful(gla_with_fixed_decay),
            "decay 10% off": partial(gla_with_fixed_decay, rate=1.1),
        },
    ),
]

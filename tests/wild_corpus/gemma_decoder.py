"""A Gemma-style language model, from token ids to soft-capped logits.

It has (1 + w) RMSNorm on both sides of each branch, rotary grouped-query attention in a sliding
window, and GeGLU. Every input is concrete. Norms, rotations and softmax are in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .protocol import Built, drop_channels, usual_right_kernels, widen

VOCABULARY, TOKENS, WIDTH, HIDDEN = 80, 32, 64, 96
KV_HEADS, QUERIES_PER_KV, HEAD_DIM = 2, 2, 16
ATTENTION_CAP, LOGIT_CAP = 50.0, 30.0

einsum = partial(jnp.einsum, precision="highest")


def soft_cap(x, cap):
    return cap * jnp.tanh(x / cap)


def rms_norm(x, offset):
    wide = x.astype(jnp.float32)
    wide = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (wide * (1 + offset.astype(jnp.float32))).astype(x.dtype)


def rms_norm_by_division(x, offset):
    wide = widen(x)
    normed = wide / jnp.sqrt(einsum("...d,...d->...", wide, wide)[..., None] / WIDTH + 1e-6)
    return (normed + normed * offset).astype(x.dtype)


def rotate(x):
    frequencies = 10_000.0 ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = jnp.arange(TOKENS)[:, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    low, high = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def softmax_then_mix(scores, values):
    return einsum("bngts,bnsh->bngth", jax.nn.softmax(scores).astype(values.dtype), values)


def mix_then_normalise(scores, values):
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = einsum("bngts,bnsh->bngth", weights, widen(values))
    return (mixed / weights.sum(-1, keepdims=True)).astype(values.dtype)


def contract(hidden, weight):
    return einsum("btf,fd->btd", hidden, weight)


def contract_in_three_parts(hidden, weight):
    parts = zip(jnp.split(widen(hidden), 3, axis=-1), jnp.split(widen(weight), 3))
    return sum(contract(*part) for part in parts).astype(hidden.dtype)


def unchanged(x):
    return x


@dataclass(frozen=True)
class Block:
    window: int = 12
    norm: Callable = rms_norm
    mix: Callable = softmax_then_mix
    gate: Callable = jax.nn.gelu
    down: Callable = contract
    after_attention: Callable = unchanged

    def attention(self, weights, x):
        queries = rotate(einsum("btd,ngdh->bngth", x, weights["q"])) * HEAD_DIM**-0.5
        keys, values = einsum("bsd,cndh->cbnsh", x, weights["kv"])
        scores = einsum("bngth,bnsh->bngts", queries, rotate(keys)).astype(jnp.float32)
        age = jnp.arange(TOKENS)[:, None] - jnp.arange(TOKENS)
        visible = (age >= 0) & (age < self.window)
        scores = jnp.where(visible, soft_cap(scores, ATTENTION_CAP), -1e30)
        return einsum("bngth,nghd->btd", self.mix(scores, values), weights["out"])

    def __call__(self, weights, x):
        attended = self.attention(weights, self.norm(x, weights["pre_attention"]))
        x = x + self.after_attention(self.norm(attended, weights["post_attention"]))
        gate, up = einsum("btd,cdf->cbtf", self.norm(x, weights["pre_mlp"]), weights["gate_up"])
        return x + self.norm(self.down(self.gate(gate) * up, weights["down"]), weights["post_mlp"])


FAULTS = {
    "attention branch dropped": {"after_attention": jnp.zeros_like},
    "window one token too long": {"window": Block.window + 1},
    "silu for gelu": {"gate": jax.nn.silu},
    "2% of the attention output channels dropped": {"after_attention": drop_channels},
    "backward: no gradient through the gate": {
        "gate": lambda x: jax.lax.stop_gradient(jax.nn.gelu(x))
    },
}


def language_model(stack):
    def logits(params, token_ids):
        x = params["embedding"][token_ids] * WIDTH**0.5
        for block, weights in zip(stack, params["layers"]):
            x = block(weights, x)
        x = rms_norm(x, params["final_norm"])
        return soft_cap(einsum("btd,vd->btv", x, params["embedding"]), LOGIT_CAP)

    return logits


def build(blocks, dtype):
    rng = np.random.default_rng(2)

    def normal(deviation, *shape):
        return jnp.asarray(rng.normal(0, deviation, shape), dtype)

    def layer():
        norms = ("pre_attention", "post_attention", "pre_mlp", "post_mlp")
        return {
            "q": normal(WIDTH**-0.5, KV_HEADS, QUERIES_PER_KV, WIDTH, HEAD_DIM),
            "kv": normal(WIDTH**-0.5, 2, KV_HEADS, WIDTH, HEAD_DIM),
            "out": normal(WIDTH**-0.5, KV_HEADS, QUERIES_PER_KV, HEAD_DIM, WIDTH),
            "gate_up": normal(WIDTH**-0.5, 2, WIDTH, HIDDEN),
            "down": normal(HIDDEN**-0.5, HIDDEN, WIDTH),
            **{norm: normal(0.1, WIDTH) for norm in norms},
        }

    params = {
        "embedding": normal(WIDTH**-0.5, VOCABULARY, WIDTH),
        "layers": [layer() for _ in range(blocks)],
        "final_norm": jnp.zeros(WIDTH, dtype),
    }
    token_ids = jnp.asarray(rng.integers(VOCABULARY, size=(1, TOKENS)), jnp.int32)
    spec = language_model([Block()] * blocks)
    reordered = Block(
        norm=rms_norm_by_division, mix=mix_then_normalise, down=contract_in_three_parts
    )
    right = {**usual_right_kernels(spec, dtype), "reordered": language_model([reordered] * blocks)}

    def with_fault(block_index, changes):
        stack = [Block()] * blocks
        stack[block_index] = replace(stack[block_index], **changes)
        return language_model(stack)

    def faulty(block_index):
        return {name: with_fault(block_index, changes) for name, changes in FAULTS.items()}

    return Built(spec, (params, token_ids), right, faulty)

"""Four transformers. Queries, keys and values are laid out as (batch, head, token, channel)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from . import torch_ports
from .entry import F32, Model, Weight, gain, matrix
from .layers import (
    DROPPED_CHANNELS,
    activate,
    dense,
    layer_norm,
    lose_channels,
    rope_tables,
    with_gradient_of,
)

LOWEST = float(np.finfo(np.float32).min)
einsum = functools.partial(jnp.einsum, precision="highest")


def split_heads(x, size):
    return x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)


def merge_heads(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def project_qkv(x, w, variant):
    matrices = [w[name] for name in "qkv"]
    if not variant.reordered:
        return [dense(x, m, variant) for m in matrices]
    ends = np.cumsum([m.shape[1] for m in matrices])
    return jnp.split(dense(x, jnp.concatenate(matrices, 1), variant), ends[:-1], -1)


def causal(tokens, variant):
    return np.tri(tokens, k=int(variant.fault == "mask shows the next token"), dtype=bool)


def online_attention(q, k, v, keep, tile=16):
    """Flash style: q scaled first, exp2, a running maximum, and normalized last."""
    dtype = q.dtype
    q, k, v = (t.astype(F32) for t in (q, k, v))
    q = q * float(np.log2(np.e) / np.sqrt(q.shape[-1]))
    peak, total, out = LOWEST, 0.0, 0.0
    for start in range(0, k.shape[2], tile):
        keys = slice(start, start + tile)
        scores = jnp.where(keep[..., keys], einsum("bhqd,bhkd->bhqk", q, k[:, :, keys]), LOWEST)
        new_peak = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        decay, shares = jnp.exp2(peak - new_peak), jnp.exp2(scores - new_peak)
        total = total * decay + shares.sum(-1, keepdims=True)
        out = out * decay + einsum("bhqk,bhkd->bhqd", shares, v[:, :, keys])
        peak = new_peak
    return (out / total).astype(dtype)


def attention_by_head(q, k, v, keep):
    """Heads in a loop. Shared keys and values are indexed, not repeated."""
    group, dtype, heads = q.shape[1] // k.shape[1], q.dtype, []
    q, k, v = (t.astype(F32) for t in (q, k, v))
    for head in range(q.shape[1]):
        scores = einsum("bqd,bkd->bqk", q[:, head] * q.shape[-1] ** -0.5, k[:, head // group])
        shares = jax.nn.softmax(jnp.where(keep, scores, -jnp.inf))
        heads.append(einsum("bqk,bkd->bqd", shares, v[:, head // group]))
    return jnp.stack(heads, 1).astype(dtype)


def gpt2_block(x, w, variant):
    """Pre-norm, and wholly in the type of x."""
    h = layer_norm(x, w["scale1"], w["shift1"], variant, inside=x.dtype)
    qkv = dense(h, w["qkv"], variant) + w["qkv_bias"]
    q, k, v = (split_heads(t, 16) for t in jnp.split(qkv, 3, -1))
    keep = causal(x.shape[1], variant)
    if variant.reordered:
        mixed = online_attention(q, k, v, keep)
    else:
        scores = einsum("bhqd,bhkd->bhqk", q, k) / (1 if variant.fault == "scores unscaled" else 4)
        mixed = einsum("bhqk,bhkd->bhqd", jax.nn.softmax(jnp.where(keep, scores, -1e10)), v)
    if variant.fault != "attention branch dropped":
        x = x + (dense(merge_heads(mixed), w["out"], variant) + w["out_bias"])
    h = layer_norm(x, w["scale2"], w["shift2"], variant, inside=x.dtype)
    h = activate(jax.nn.gelu, dense(h, w["up"], variant) + w["up_bias"], variant)
    return x + (dense(lose_channels(h, variant), w["down"], variant) + w["down_bias"])


def bert_block(x, w, variant, is_token):
    """Post-norm, with float32 inside the norms and the softmax."""
    projected = zip("qkv", project_qkv(x, w, variant))
    q, k, v = (split_heads(t + w[f"{name}_bias"], 12) for name, t in projected)
    if variant.fault == "mask shows one padded key":
        is_token = jnp.arange(x.shape[1]) <= is_token.sum(-1, keepdims=True)
    if variant.fault == "backward: no gradient for the keys":
        k = jax.lax.stop_gradient(k)
    keep = is_token[:, None, None, :]
    if variant.reordered:
        mixed = online_attention(q, k, v, keep)
    else:
        scores = einsum("bhqd,bhkd->bhqk", q, k).astype(F32) / 12**0.5
        shares = jax.nn.softmax(scores + (1 - keep.astype(F32)) * LOWEST).astype(x.dtype)
        mixed = einsum("bhqk,bhkd->bhqd", shares, v)
    h = lose_channels(dense(merge_heads(mixed), w["out"], variant) + w["out_bias"], variant)
    x = layer_norm(x + h, w["scale1"], w["shift1"], variant, 1e-12)
    h = dense(x, w["up"], variant) + w["up_bias"]
    h = activate(functools.partial(jax.nn.gelu, approximate=False), h, variant)
    if variant.fault != "feed-forward branch dropped":
        x = x + (dense(h, w["down"], variant) + w["down_bias"])
    return layer_norm(x, w["scale2"], w["shift2"], variant, 1e-12)


def rms_norm(x, scale):
    wide = x.astype(F32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return normed.astype(x.dtype) * scale


def rope(x, variant):
    def rotated(sin):
        low, high = jnp.split(x.astype(F32), 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)

    cos, sin = rope_tables(*x.shape[-2:])
    if variant.fault == "backward: rotation not inverted":
        return with_gradient_of(rotated(sin), rotated(-sin))
    return rotated(sin)


def llama_block(x, w, variant):
    """RMSNorm, RoPE and the softmax in float32. Six query heads share two key heads."""
    q, k, v = (split_heads(t, 16) for t in project_qkv(rms_norm(x, w["scale1"]), w, variant))
    q, k, keep = rope(q, variant), rope(k, variant), causal(x.shape[1], variant)
    if variant.reordered:
        mixed = attention_by_head(q, k, v, keep)
    else:
        if variant.fault == "key heads tiled, not repeated":
            k, v = (jnp.tile(t, (1, 3, 1, 1)) for t in (k, v))
        else:
            k, v = (jnp.repeat(t, 3, 1) for t in (k, v))
        scores = einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=F32) * 0.25
        shares = jax.nn.softmax(jnp.where(keep, scores, -jnp.inf)).astype(x.dtype)
        mixed = einsum("bhqk,bhkd->bhqd", shares, v)
    if variant.fault != "attention branch dropped":
        x = x + dense(merge_heads(mixed), w["out"], variant)
    h = rms_norm(x, w["scale2"])
    h = activate(jax.nn.silu, dense(h, w["gate"], variant), variant) * dense(h, w["up"], variant)
    return x + dense(lose_channels(h, variant), w["down"], variant)


def windowed_block(x, w, variant):
    """Attention and MLP side by side, as in GPT-J. The spec scales each product by its fan in."""

    def linear(h, name):
        return dense(h, w[name], variant) * h.shape[-1] ** -0.5

    h = layer_norm(x, w["scale"], w["shift"], variant)
    q, k, v = (split_heads(linear(h, name), 16) for name in "qkv")
    age = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
    keep = (age >= 0) & (age < 12 + (variant.fault == "window one too long"))
    if variant.reordered:
        mixed = online_attention(q, k, v, keep)
    else:
        scores = einsum("bhqd,bhkd->bhqk", q.astype(F32), k.astype(F32)) / 4
        shares = jax.nn.softmax(jnp.where(keep, scores, -1e30))
        mixed = einsum("bhqk,bhkd->bhqd", shares, v.astype(F32)).astype(x.dtype)
    if variant.fault == "last head repeats the first":
        mixed = mixed.at[:, -1].set(mixed[:, 0])
    x = x + linear(lose_channels(merge_heads(mixed), variant), "out")
    if variant.fault == "feed-forward branch dropped":
        return x
    return x + linear(activate(jax.nn.gelu, linear(h, "up"), variant), "down")


def two_norms(width):
    shifts = dict.fromkeys(["shift1", "shift2"], Weight((width,)))
    return {"scale1": gain(width), "scale2": gain(width), **shifts}


def with_biases(**matrices):
    return matrices | {f"{name}_bias": Weight(m.shape[-1:], 0.02) for name, m in matrices.items()}


GPT2 = Model(
    "gpt2",
    shape=(1, 32, 64),
    weights=two_norms(64)
    | with_biases(
        qkv=matrix(64, 192),
        # GPT-2 starts its residual projections small.
        out=Weight((64, 64), 0.02),
        up=matrix(64, 256),
        down=Weight((256, 64), 0.02),
    ),
    weights_arrive="as arrays",
    block=gpt2_block,
    torch_block=torch_ports.gpt2_block,
    faults=(
        "attention branch dropped",
        "mask shows the next token",
        "relu as the activation",
        DROPPED_CHANNELS,
        "scores unscaled",
        "backward: variance held constant",
    ),
)

BERT = Model(
    "bert",
    shape=(2, 24, 48),
    extras=(np.arange(24) < np.array([[21], [13]]),),
    weights=two_norms(48)
    | with_biases(**dict.fromkeys(["q", "k", "v", "out"], matrix(48, 48)))
    | with_biases(up=matrix(48, 128), down=matrix(128, 48)),
    weights_arrive="as shapes",
    block=bert_block,
    torch_block=torch_ports.bert_block,
    faults=(
        "feed-forward branch dropped",
        "mask shows one padded key",
        "silu as the activation",
        DROPPED_CHANNELS,
        "unbiased variance",
        "backward: no gradient for the keys",
    ),
)

LLAMA = Model(
    "llama",
    shape=(1, 32, 96),
    weights=dict.fromkeys(["scale1", "scale2"], gain(96))
    | dict.fromkeys(["q", "out"], matrix(96, 96))
    | dict.fromkeys(["k", "v"], matrix(96, 32))
    | {"gate": matrix(96, 256), "up": matrix(96, 256), "down": matrix(256, 96)},
    weights_arrive="closed over",
    block=llama_block,
    torch_block=torch_ports.llama_block,
    faults=(
        "attention branch dropped",
        "mask shows the next token",
        "relu as the activation",
        DROPPED_CHANNELS,
        "key heads tiled, not repeated",
        "backward: rotation not inverted",
    ),
)

WINDOWED = Model(
    "windowed_scan",
    shape=(1, 48, 64),
    weights={"scale": gain(64), "shift": Weight((64,))}
    | dict.fromkeys(["q", "k", "v", "out"], Weight((64, 64), 1))
    | {"up": Weight((64, 128), 1), "down": Weight((128, 64), 1)},
    weights_arrive="as shapes",
    block=windowed_block,
    scanned=True,
    faults=(
        "feed-forward branch dropped",
        "window one too long",
        "silu as the activation",
        DROPPED_CHANNELS,
        "last head repeats the first",
        "backward: slope of relu",
    ),
)

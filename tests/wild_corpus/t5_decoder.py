"""A T5-style decoder: relative position bias, cross attention and float additive masks.

The weights are shapes, and the spec scales each product by 1/sqrt(fan-in). Norms and softmax are
in float32.
"""

import jax
import jax.numpy as jnp
import numpy as np

from .protocol import Built, drop_channels, usual_right_kernels, widen

BATCH, TARGET_LENGTH, SOURCE_LENGTH = 2, 16, 24
D_MODEL, D_FF, HEADS, D_HEAD = 64, 96, 4, 16
BUCKETS, MAX_DISTANCE = 8, 20
MASKED = -1e9
FAULTS = (
    "cross attention dropped",
    "causal mask sees one token ahead",
    "source mask lets one padding token in",
    "gelu for relu",
    "2% of the feed-forward output channels dropped",
)


def position_buckets():
    """Near distances get a bucket each; far ones share logarithmically wider buckets."""
    positions = np.arange(TARGET_LENGTH)
    distance = np.maximum(positions[:, None] - positions, 0)
    exact = BUCKETS // 2
    fraction = np.log(np.maximum(distance, exact) / exact) / np.log(MAX_DISTANCE / exact)
    far = np.minimum(exact + (fraction * exact).astype(int), BUCKETS - 1)
    return np.where(distance < exact, distance, far)


def causal_mask(lookahead=0):
    return np.triu(np.full((TARGET_LENGTH, TARGET_LENGTH), MASKED, np.float32), 1 + lookahead)


def project(x, weight):
    return jnp.matmul(x, weight, precision="highest") * weight.shape[0] ** -0.5


def rms_norm(x, gain):
    variance = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return gain * (x * jax.lax.rsqrt(variance + 1e-6)).astype(x.dtype)


def softmax_attention(q, k, v, bias):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest").astype(jnp.float32)
    probabilities = jax.nn.softmax(scores / D_HEAD**0.5 + bias).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", probabilities, v, precision="highest")


def online_attention(q, k, v, bias, tile=8):
    dtype = q.dtype
    q, k, v = (widen(operand).swapaxes(1, 2) for operand in (q, k, v))
    q = q / D_HEAD**0.5
    peak, total, weighted = jnp.full((*q.shape[:-1], 1), -jnp.inf), 0.0, 0.0
    for start in range(0, k.shape[2], tile):
        keys = slice(start, start + tile)
        scores = jnp.matmul(q, k[:, :, keys].mT, precision="highest") + bias[..., keys]
        new_peak = jax.lax.stop_gradient(jnp.maximum(peak, scores.max(-1, keepdims=True)))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        total = total * decay + weights.sum(-1, keepdims=True)
        weighted = weighted * decay + jnp.matmul(weights, v[:, :, keys], precision="highest")
        peak = new_peak
    return (weighted / total).swapaxes(1, 2).astype(dtype)


def attention_layer(weights, x, context, bias, attend):
    q, k, v = (
        project(source, weights[role]).reshape(BATCH, -1, HEADS, D_HEAD)
        for role, source in (("q", x), ("k", context), ("v", context))
    )
    return project(attend(q, k, v, bias).reshape(x.shape), weights["o"])


def decoder_layer(layer, x, encoded, position_bias, source_mask, attend, fault):
    self_bias = position_bias + causal_mask(int(fault == "causal mask sees one token ahead"))
    normed = rms_norm(x, layer["self_norm"])
    x = x + attention_layer(layer["self"], normed, normed, self_bias, attend)

    if fault == "source mask lets one padding token in":
        source_mask = jnp.pad(source_mask[:, :-1], ((0, 0), (1, 0)))
    if fault != "cross attention dropped":
        normed = rms_norm(x, layer["cross_norm"])
        x = x + attention_layer(layer["cross"], normed, encoded, source_mask[:, None, None], attend)

    activation = jax.nn.gelu if fault == "gelu for relu" else jax.nn.relu
    update = project(activation(project(rms_norm(x, layer["ff_norm"]), layer["wi"])), layer["wo"])
    if fault == "2% of the feed-forward output channels dropped":
        update = drop_channels(update)
    return x + update


def make_decoder(attend=softmax_attention, fault=None, faulty_block=None):
    def decoder(params, x, encoded, source_mask):
        position_bias = widen(params["relative_bias"])[position_buckets()].transpose(2, 0, 1)
        source_mask = source_mask.astype(jnp.float32)
        for index, layer in enumerate(params["layers"]):
            fault_here = fault if index == faulty_block else None
            x = decoder_layer(layer, x, encoded, position_bias, source_mask, attend, fault_here)
        return rms_norm(x, params["final_norm"])

    return decoder


def torch_decoder(params, x, encoded, source_mask):
    import torch

    def linear(x, weight):
        return (x @ weight) * weight.shape[0] ** -0.5

    def norm(x, gain):
        return gain * torch.nn.functional.rms_norm(x.float(), (D_MODEL,), eps=1e-6).to(x.dtype)

    def attention(weights, x, context, bias):
        q, k, v = (
            linear(source, weights[role]).unflatten(-1, (HEADS, D_HEAD)).transpose(1, 2)
            for role, source in (("q", x), ("k", context), ("v", context))
        )
        probabilities = torch.softmax((q @ k.mT).float() / D_HEAD**0.5 + bias, dim=-1)
        return linear((probabilities.to(v.dtype) @ v).transpose(1, 2).flatten(2), weights["o"])

    position_bias = params["relative_bias"].float()[torch.from_numpy(position_buckets())]
    self_bias = position_bias.permute(2, 0, 1) + torch.from_numpy(causal_mask())
    cross_bias = source_mask.float()[:, None, None]
    for layer in params["layers"]:
        normed = norm(x, layer["self_norm"])
        x = x + attention(layer["self"], normed, normed, self_bias)
        x = x + attention(layer["cross"], norm(x, layer["cross_norm"]), encoded, cross_bias)
        x = x + linear(linear(norm(x, layer["ff_norm"]), layer["wi"]).relu(), layer["wo"])
    return norm(x, params["final_norm"])


torch_decoder.arrays = "torch"


def build(blocks, dtype):
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    def layer():
        return {
            "self": {role: shaped(D_MODEL, D_MODEL) for role in "qkvo"},
            "cross": {role: shaped(D_MODEL, D_MODEL) for role in "qkvo"},
            "wi": shaped(D_MODEL, D_FF),
            "wo": shaped(D_FF, D_MODEL),
            **{norm: shaped(D_MODEL) for norm in ("self_norm", "cross_norm", "ff_norm")},
        }

    params = {
        "relative_bias": shaped(BUCKETS, HEADS),
        "layers": [layer() for _ in range(blocks)],
        "final_norm": shaped(D_MODEL),
    }
    is_token = np.arange(SOURCE_LENGTH) < np.array([[21], [13]])
    inputs = (
        params,
        shaped(BATCH, TARGET_LENGTH, D_MODEL),
        shaped(BATCH, SOURCE_LENGTH, D_MODEL),
        jnp.asarray(np.where(is_token, 0.0, MASKED), dtype),
    )
    spec = make_decoder()
    right = usual_right_kernels(spec, dtype)
    right |= {"reordered": make_decoder(online_attention), "torch": torch_decoder}

    def faulty(block_index):
        return {fault: make_decoder(fault=fault, faulty_block=block_index) for fault in FAULTS}

    return Built(spec, inputs, right, faulty)

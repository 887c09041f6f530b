"""Attention and MLP side by side off one norm, scanned over stacked layers.

The weights are bare shapes and nothing in the spec scales them. The norm stays in the input dtype;
attention is `jax.nn.dot_product_attention`. Products run at the default precision.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .protocol import Built, drop_channels, usual_right_kernels, widen

TOKENS, WIDTH, HIDDEN, HEADS = 24, 32, 96, 2
FAULTS = (
    "MLP branch dropped",
    "causal mask sees one token ahead",
    "silu for gelu",
    "2% of the update channels dropped",
    "backward: no gradient through the values",
)


class Layer(NamedTuple):
    gain: jax.Array
    shift: jax.Array
    wq: jax.Array
    wk: jax.Array
    wv: jax.Array
    wo: jax.Array
    w_in: jax.Array
    b_in: jax.Array
    w_out: jax.Array


def layer_norm(x, layer):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer.gain + layer.shift


def split_heads(x):
    return x.reshape(*x.shape[:2], HEADS, -1)


def block(x, layer, fault=None):
    h = layer_norm(x, layer)
    q, k, v = (split_heads(h @ weight) for weight in (layer.wq, layer.wk, layer.wv))
    if fault == "backward: no gradient through the values":
        v = jax.lax.stop_gradient(v)
    if fault == "causal mask sees one token ahead":
        attended = jax.nn.dot_product_attention(q, k, v, mask=jnp.tri(TOKENS, k=1, dtype=bool))
    else:
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    update = attended.reshape(x.shape) @ layer.wo
    if fault != "MLP branch dropped":
        activation = jax.nn.silu if fault == "silu for gelu" else jax.nn.gelu
        update += activation(h @ layer.w_in + layer.b_in) @ layer.w_out
    if fault == "2% of the update channels dropped":
        update = drop_channels(update)
    return x + update


def spec(x, layers):
    return jax.lax.scan(lambda x, layer: (block(x, layer), None), x, layers)[0]


def unstack(layers):
    return [Layer(*weights) for weights in zip(*layers)]


def fused(x, layers):
    """One product into both branches and one out of them, with the attention written out."""
    for layer in unstack(layers):
        projected = layer_norm(x, layer) @ jnp.hstack([layer.wq, layer.wk, layer.wv, layer.w_in])
        *qkv, hidden = jnp.split(projected, [WIDTH, 2 * WIDTH, 3 * WIDTH], axis=-1)
        q, k, v = map(split_heads, widen(qkv))
        scores = jnp.einsum("bthd,bshd->bhts", q * q.shape[-1] ** -0.5, k)
        probabilities = jax.nn.softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -jnp.inf))
        attended = jnp.einsum("bhts,bshd->bthd", probabilities, v).astype(x.dtype)
        branches = [attended.reshape(x.shape), jax.nn.gelu(hidden + layer.b_in)]
        x = x + jnp.concatenate(branches, axis=-1) @ jnp.vstack([layer.wo, layer.w_out])
    return x


def with_fault(fault, block_index):
    def kernel(x, layers):
        for index, layer in enumerate(unstack(layers)):
            x = block(x, layer, fault if index == block_index else None)
        return x

    return kernel


def build(blocks, dtype):
    def stacked(*shape):
        return jax.ShapeDtypeStruct((blocks, *shape), dtype)

    layers = Layer(
        gain=stacked(WIDTH),
        shift=stacked(WIDTH),
        **{name: stacked(WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")},
        w_in=stacked(WIDTH, HIDDEN),
        b_in=stacked(HIDDEN),
        w_out=stacked(HIDDEN, WIDTH),
    )
    return Built(
        spec,
        (jax.ShapeDtypeStruct((2, TOKENS, WIDTH), dtype), layers),
        {**usual_right_kernels(spec, dtype), "reordered": fused},
        lambda block_index: {fault: with_fault(fault, block_index) for fault in FAULTS},
    )

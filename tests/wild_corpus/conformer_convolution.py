"""Causal conformer convolution modules, each with a squeeze-excite gate on its output.

The weights are bare shapes. Everything, the norms included, stays in the input dtype.
"""

from functools import partial

import jax
import jax.numpy as jnp

from .protocol import Built, drop_channels, usual_right_kernels, widen

FRAMES, CHANNELS, SQUEEZED, TAPS = 40, 48, 12, 7

dot = partial(jnp.dot, precision=jax.lax.Precision.HIGHEST)


def layer_norm(x, gain, bias):
    x = x - jnp.mean(x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-5) * gain + bias


def layer_norm_by_division(x, gain, bias):
    x = x - jnp.mean(x, axis=-1, keepdims=True)
    return bias + gain * x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)


def depthwise_conv(x, taps, lookahead=0):
    return jax.lax.conv_general_dilated(
        x,
        taps[:, None, :],
        window_strides=(1,),
        padding=[(TAPS - 1 - lookahead, lookahead)],
        dimension_numbers=("NWC", "WIO", "NWC"),
        feature_group_count=CHANNELS,
        precision=jax.lax.Precision.HIGHEST,
    )


def depthwise_conv_by_shifts(x, taps):
    history, taps = jnp.pad(widen(x), ((0, 0), (TAPS - 1, 0), (0, 0))), widen(taps)
    total = sum(history[:, tap : tap + FRAMES] * taps[tap] for tap in reversed(range(TAPS)))
    return total.astype(x.dtype)


def squeeze_excite(x, weights):
    summary = jax.nn.relu(dot(x.mean(axis=1, keepdims=True), weights["squeeze"]))
    return x * jax.nn.sigmoid(dot(summary, weights["excite"]))


def conv_module(
    x, weights, norm=layer_norm, conv=depthwise_conv, activation=jax.nn.swish, gate=squeeze_excite
):
    y = norm(x, weights["input_gain"], weights["input_bias"])
    y = jax.nn.glu(dot(y, weights["pointwise_in"]))
    y = conv(y, weights["taps"])
    y = activation(norm(y, weights["conv_gain"], weights["conv_bias"]))
    return x + gate(dot(y, weights["pointwise_out"]), weights)


FAULTY_MODULES = {
    "squeeze-excite gate dropped": partial(conv_module, gate=lambda x, weights: x),
    "causal padding off by one": partial(conv_module, conv=partial(depthwise_conv, lookahead=1)),
    "relu for swish": partial(conv_module, activation=jax.nn.relu),
    "2% of the depthwise channels dropped": partial(
        conv_module, conv=lambda x, taps: drop_channels(depthwise_conv(x, taps))
    ),
    "backward: no gradient for the taps": partial(
        conv_module, conv=lambda x, taps: depthwise_conv(x, jax.lax.stop_gradient(taps))
    ),
}


def sequential(modules):
    def encoder(frames, all_weights):
        for module, weights in zip(modules, all_weights):
            frames = module(frames, weights)
        return frames

    return encoder


def build(blocks, dtype):
    shapes = {
        "input_gain": (CHANNELS,),
        "input_bias": (CHANNELS,),
        "pointwise_in": (CHANNELS, 2 * CHANNELS),
        "taps": (TAPS, CHANNELS),
        "conv_gain": (CHANNELS,),
        "conv_bias": (CHANNELS,),
        "pointwise_out": (CHANNELS, CHANNELS),
        "squeeze": (CHANNELS, SQUEEZED),
        "excite": (SQUEEZED, CHANNELS),
    }
    all_weights = [
        {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
        for _ in range(blocks)
    ]
    spec = sequential([conv_module] * blocks)
    reordered = partial(conv_module, norm=layer_norm_by_division, conv=depthwise_conv_by_shifts)
    right = {**usual_right_kernels(spec, dtype), "reordered": sequential([reordered] * blocks)}

    def faulty(block_index):
        before, after = [conv_module] * block_index, [conv_module] * (blocks - block_index - 1)
        return {
            name: sequential([*before, module, *after]) for name, module in FAULTY_MODULES.items()
        }

    frames = jax.ShapeDtypeStruct((2, FRAMES, CHANNELS), dtype)
    return Built(spec, (frames, all_weights), right, faulty)

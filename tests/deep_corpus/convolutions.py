"""Four convolutional networks. Images are NHWC and filters HWIO."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxval

from . import torch_ports
from .entry import F32, Model, Variant, Weight, gain, matrix
from .layers import DROPPED_CHANNELS, activate, dense, layer_norm, lose_channels, with_gradient_of

CLASSIFIER = np.random.default_rng(0).normal(0, 48**-0.5, (48, 10)).astype(np.float32)


def conv(x, w, variant, padding=None):
    """Keeps the size. A filter with one input channel is depthwise."""
    rows, columns = padding or [(size // 2, size // 2) for size in w.shape[:2]]
    if variant.fault == "padding off by one":
        columns = (columns[0] - 1, columns[1] + 1)
    if variant.fault == "last column read as padding":
        x = x.at[:, :, -1].set(0)
    if variant.reordered:
        return conv_by_taps(x, w, (rows, columns))
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding=(rows, columns),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // w.shape[2],
        precision="highest",
    )
    if variant.fault == "backward: filter not flipped":
        # Only the gradient of x is wrong, so the filter keeps its own.
        held = jax.lax.stop_gradient
        return with_gradient_of(
            convolve(x, w), convolve(x, held(w)[::-1, ::-1]) + convolve(held(x), w)
        )
    return convolve(x, w)


def conv_by_taps(x, w, padding):
    """Tap by tap if depthwise, and otherwise by im2col. Sums are float32."""
    height, width = x.shape[1:3]
    padded, w = jnp.pad(x.astype(F32), ((0, 0), *padding, (0, 0))), w.astype(F32)
    taps = [padded[:, i : i + height, j : j + width] for i, j in np.ndindex(w.shape[:2])]
    rows = w.reshape(-1, w.shape[-1])
    if w.shape[2] == 1:
        return sum(tap * row for tap, row in zip(taps, rows)).astype(x.dtype)
    return jnp.matmul(jnp.concatenate(taps, -1), rows, precision="highest").astype(x.dtype)


def resnet_block(x, w, variant):
    """A basic block with batch norm folded into its filters, wholly in the type of x."""
    h = activate(jax.nn.relu, conv(x, w["filter1"], variant) + w["bias1"], variant)
    h = conv(lose_channels(h, variant), w["filter2"], variant._replace(fault="")) + w["bias2"]
    if variant.fault == "relu before the sum":
        return x + jax.nn.relu(h)
    return jax.nn.relu(x if variant.fault == "residual branch dropped" else x + h)


def wavenet_block(x, w, variant):
    """A gated causal convolution with no norm. The spec scales each product by its fan in."""
    h = conv(x[:, None], w["filter"][None], variant, ((0, 0), (2, 0)))[:, 0]
    signal, gate = jnp.split(h * (3 * x.shape[-1]) ** -0.5 + w["bias"], 2, -1)
    if variant.fault == "halves of the gate swapped":
        signal, gate = gate, signal
    if variant.fault == "backward: gate held constant":
        gate = jax.lax.stop_gradient(gate)
    h = activate(jnp.tanh, signal, variant) * jax.nn.sigmoid(gate)
    h = dense(lose_channels(h, variant), w["out"], variant) * h.shape[-1] ** -0.5
    return h if variant.fault == "skip connection dropped" else x + h


def convnext_block(x, w, variant):
    """A 7x7 depthwise filter, a float32 norm, an MLP and a layer scale."""
    h = conv(x, w["filter"], variant) + w["filter_bias"]
    h = layer_norm(h, w["scale"], w["shift"], variant, 1e-6)
    h = dense(h, w["up"], variant) + w["up_bias"]
    h = activate(functools.partial(jax.nn.gelu, approximate=False), h, variant)
    h = dense(h, w["down"], variant)
    if variant.fault != "last bias left out":
        h = h + w["down_bias"]
    if variant.fault == "residual branch dropped":
        return x
    return x + w["layer_scale"] * lose_channels(h, variant)


def mobilenet_block(x, w, variant, _labels):
    """An inverted residual, with batch norm as a float32 scale and shift."""

    def batch_norm(h, number):
        return (h.astype(F32) * w[f"scale{number}"] + w[f"shift{number}"]).astype(x.dtype)

    h = jax.nn.relu6(batch_norm(dense(x, w["expand"], variant), 1))
    h = activate(jax.nn.relu6, batch_norm(conv(h, w["filter"], variant), 2), variant)
    h = batch_norm(dense(lose_channels(h, variant), w["project"], variant), 3)
    if variant.fault == "bottleneck not linear":
        h = jax.nn.relu6(h)
    return x if variant.fault == "residual branch dropped" else x + h


def pooled_loss(x, labels):
    """Global average pooling, a frozen classifier and the mean cross entropy, in float32."""
    logits = dense(x.astype(F32).mean((1, 2)), CLASSIFIER, Variant())
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


RESNET = Model(
    "resnet",
    shape=(1, 8, 8, 64),
    weights=dict.fromkeys(["filter1", "filter2"], matrix(3, 3, 64, 64))
    | dict.fromkeys(["bias1", "bias2"], Weight((64,))),
    weights_arrive="closed over",
    block=resnet_block,
    torch_block=torch_ports.resnet_block,
    faults=(
        "residual branch dropped",
        "padding off by one",
        "silu as the activation",
        DROPPED_CHANNELS,
        "relu before the sum",
        "backward: filter not flipped",
    ),
)

WAVENET = Model(
    "wavenet_no_norm",
    shape=(2, 40, 56),
    weights={"filter": Weight((3, 56, 112), 1), "bias": Weight((112,)), "out": Weight((56, 56), 1)},
    weights_arrive="as shapes",
    block=wavenet_block,
    faults=(
        "skip connection dropped",
        "padding off by one",
        "relu as the activation",
        DROPPED_CHANNELS,
        "halves of the gate swapped",
        "backward: gate held constant",
    ),
)

CONVNEXT = Model(
    "convnext",
    shape=(1, 12, 12, 48),
    weights={"filter": matrix(7, 7, 1, 48), "up": matrix(48, 192), "down": matrix(192, 48)}
    | dict.fromkeys(["filter_bias", "shift", "down_bias"], Weight((48,)))
    | {"up_bias": Weight((192,)), "scale": gain(48), "layer_scale": Weight((48,), mean=0.3)},
    weights_arrive="as shapes",
    block=convnext_block,
    faults=(
        "residual branch dropped",
        "last column read as padding",
        "relu as the activation",
        DROPPED_CHANNELS,
        "last bias left out",
        "backward: variance held constant",
    ),
)

MOBILENET = Model(
    "mobilenet_loss",
    shape=(2, 8, 8, 48),
    extras=(jaxval.Input((2,), jnp.int32, below=10),),
    weights={"expand": matrix(48, 128), "filter": matrix(3, 3, 1, 128), "project": matrix(128, 48)}
    | {"scale1": gain(128), "scale2": gain(128), "scale3": gain(48)}
    | {"shift1": Weight((128,)), "shift2": Weight((128,)), "shift3": Weight((48,))},
    weights_arrive="as arrays",
    block=mobilenet_block,
    head=pooled_loss,
    faults=(
        "residual branch dropped",
        "padding off by one",
        "silu as the activation",
        DROPPED_CHANNELS,
        "bottleneck not linear",
        "backward: filter not flipped",
    ),
)

"""A super-resolution style trunk: residual pairs of 3x3 convolutions, with no norm anywhere.

The weights are shapes, scaled by 1/sqrt(fan-in) before use. Everything stays in the input dtype.
"""

import math

import jax
import jax.numpy as jnp

from .protocol import Built, drop_channels, usual_right_kernels, widen

SIDE, FEATURES, LEAK, RESIDUAL_SCALE, BIAS_SCALE = 10, 40, 0.2, 0.5, 0.1
WEIGHT_SCALE = 1 / math.sqrt(3 * 3 * FEATURES)
FAULTS = (
    "residual branch dropped",
    "padding off by one",
    "relu for leaky relu",
    "2% of the hidden channels dropped",
)


def convolve(x, kernel, padding="SAME"):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), padding, dimension_numbers=layout, precision="highest"
    )


def convolve_in_channel_halves(x, kernel):
    halves = zip(jnp.split(widen(x), 2, axis=3), jnp.split(widen(kernel), 2, axis=2))
    return sum(convolve(*half) for half in halves).astype(x.dtype)


def make_trunk(conv=convolve, fault=None, faulty_block=None):
    def trunk(x, *layers):
        for index, (w1, b1, w2, b2) in enumerate(layers):
            fault_here = fault if index == faulty_block else None
            if fault_here == "residual branch dropped":
                continue
            if fault_here == "padding off by one":
                h = convolve(x, w1 * WEIGHT_SCALE, padding=((0, 2), (1, 1)))
            else:
                h = conv(x, w1 * WEIGHT_SCALE)
            leak = 0.0 if fault_here == "relu for leaky relu" else LEAK
            h = jax.nn.leaky_relu(h + BIAS_SCALE * b1, leak)
            if fault_here == "2% of the hidden channels dropped":
                h = drop_channels(h)
            x = x + RESIDUAL_SCALE * (conv(h, w2 * WEIGHT_SCALE) + BIAS_SCALE * b2)
        return x

    return trunk


def torch_trunk(x, *layers):
    import torch

    def conv(x, weight, bias):
        weight = weight.permute(3, 2, 0, 1).contiguous() * WEIGHT_SCALE
        return torch.nn.functional.conv2d(x, weight, BIAS_SCALE * bias, padding=1)

    x = x.permute(0, 3, 1, 2)
    for w1, b1, w2, b2 in layers:
        h = conv(x, w1, b1)
        # torch's own leaky_relu takes the other slope at exactly zero.
        h = torch.where(h >= 0, h, LEAK * h)
        x = x + RESIDUAL_SCALE * conv(h, w2, b2)
    return x.permute(0, 2, 3, 1).contiguous()


torch_trunk.arrays = "torch"


def build(blocks, dtype):
    x = jax.ShapeDtypeStruct((1, SIDE, SIDE, FEATURES), dtype)
    kernel = jax.ShapeDtypeStruct((3, 3, FEATURES, FEATURES), dtype)
    bias = jax.ShapeDtypeStruct((FEATURES,), dtype)
    spec = make_trunk()
    right = usual_right_kernels(spec, dtype)
    right |= {"reordered": make_trunk(convolve_in_channel_halves), "torch": torch_trunk}

    def faulty(block_index):
        return {fault: make_trunk(fault=fault, faulty_block=block_index) for fault in FAULTS}

    return Built(spec, (x, *[(kernel, bias, kernel, bias)] * blocks), right, faulty)

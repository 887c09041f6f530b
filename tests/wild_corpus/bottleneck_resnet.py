"""A bottleneck ResNet in NCHW, as if ported from a checkpoint, that ends in class probabilities.

The weights and the running statistics of its inference batch norms are concrete. Only the final
softmax is lifted to float32.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .protocol import Built, drop_channels, usual_right_kernels, widen

WIDTH, BOTTLENECK, CLASSES, EPSILON = 64, 32, 12, 1e-5
FAULTS = (
    "shortcut dropped",
    "3x3 padding off by one",
    "silu for relu",
    "2% of the branch channels dropped",
    "backward: relu passes every gradient",
)


def conv_bn(x, unit, shift=0):
    pad = unit["weight"].shape[-1] // 2
    padding = [(pad, pad), (pad + shift, pad - shift)]
    x = lax.conv_general_dilated(x, unit["weight"], (1, 1), padding, precision="highest")
    mean, var, gamma, beta = (
        unit[name][:, None, None] for name in ("running_mean", "running_var", "gamma", "beta")
    )
    return (x - mean) / jnp.sqrt(var + EPSILON) * gamma + beta


def im2col_with_folded_bn(x, unit):
    unit = widen(unit)
    side, (height, width) = unit["weight"].shape[-1], x.shape[2:]
    padded = jnp.pad(widen(x), [(0, 0), (0, 0), (side // 2,) * 2, (side // 2,) * 2])
    windows = [padded[:, :, i : i + height, j : j + width] for i, j in np.ndindex(side, side)]
    columns = jnp.stack(windows, axis=2).reshape(len(x), -1, height * width)
    scale = unit["gamma"] * lax.rsqrt(unit["running_var"] + EPSILON)
    weight = unit["weight"].reshape(len(scale), -1) * scale[:, None]
    bias = unit["beta"] - unit["running_mean"] * scale
    y = jnp.matmul(weight, columns, precision="highest") + bias[:, None]
    return y.reshape(len(x), -1, height, width).astype(x.dtype)


@jax.custom_jvp
def straight_through_relu(x):
    return jax.nn.relu(x)


straight_through_relu.defjvps(lambda tangent, output, x: tangent)


def bottleneck(x, block, apply_unit, fault):
    activation = {
        "silu for relu": jax.nn.silu,
        "backward: relu passes every gradient": straight_through_relu,
    }.get(fault, jax.nn.relu)
    spatial_unit = partial(conv_bn, shift=1) if fault == "3x3 padding off by one" else apply_unit
    out = activation(apply_unit(x, block["reduce"]))
    out = activation(spatial_unit(out, block["spatial"]))
    out = apply_unit(out, block["expand"])
    if fault == "2% of the branch channels dropped":
        out = drop_channels(out, axis=1)
    return jax.nn.relu(out if fault == "shortcut dropped" else out + x)


def make_resnet(apply_unit=conv_bn, faults_by_block=None):
    def resnet(images, state):
        x = jax.nn.relu(apply_unit(images, state["stem"]))
        padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
        for index, block in enumerate(state["blocks"]):
            x = bottleneck(x, block, apply_unit, (faults_by_block or {}).get(index))
        logits = jnp.dot(x.mean((2, 3)), state["fc_weight"].T, precision="highest")
        return jax.nn.softmax((logits + state["fc_bias"]).astype(jnp.float32)).astype(x.dtype)

    return resnet


def torch_resnet(images, state):
    from torch.nn import functional

    def apply_unit(x, unit):
        x = functional.conv2d(x, unit["weight"], padding="same")
        # Written out because torch's batch_norm has no gradient for the running statistics.
        mean, var, gamma, beta = (
            unit[name].float().view(-1, 1, 1)
            for name in ("running_mean", "running_var", "gamma", "beta")
        )
        return ((x.float() - mean) * (var + EPSILON).rsqrt() * gamma + beta).to(x.dtype)

    x = functional.max_pool2d(apply_unit(images, state["stem"]).relu(), 3, stride=2, padding=1)
    for block in state["blocks"]:
        out = apply_unit(x, block["reduce"]).relu()
        out = apply_unit(out, block["spatial"]).relu()
        x = (apply_unit(out, block["expand"]) + x).relu()
    logits = functional.linear(x.mean((2, 3)), state["fc_weight"], state["fc_bias"])
    return logits.float().softmax(-1).to(x.dtype)


torch_resnet.arrays = "torch"


def build(blocks, dtype):
    rng = np.random.default_rng(5)

    def unit(inputs, outputs, side, gain=1.0):
        deviation = np.sqrt(2 / (inputs * side * side))
        return {
            "weight": rng.normal(0, deviation, (outputs, inputs, side, side)),
            "running_mean": rng.normal(0, 0.2, outputs),
            "running_var": rng.uniform(0.7, 1.6, outputs),
            "gamma": gain * rng.uniform(0.8, 1.2, outputs),
            "beta": rng.normal(0, 0.1, outputs),
        }

    state = {
        "stem": unit(3, WIDTH, 3),
        "fc_weight": rng.normal(0, 0.5 * WIDTH**-0.5, (CLASSES, WIDTH)),
        "fc_bias": np.zeros(CLASSES),
        "blocks": [
            {
                "reduce": unit(WIDTH, BOTTLENECK, 1),
                "spatial": unit(BOTTLENECK, BOTTLENECK, 3),
                # A small last gain keeps the softmax from saturating as blocks are added.
                "expand": unit(BOTTLENECK, WIDTH, 1, gain=0.3),
            }
            for _ in range(blocks)
        ],
    }
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), state)
    spec = make_resnet()
    right = usual_right_kernels(spec, dtype)
    right |= {"reordered": make_resnet(im2col_with_folded_bn), "torch": torch_resnet}

    def faulty(block_index):
        return {fault: make_resnet(faults_by_block={block_index: fault}) for fault in FAULTS}

    return Built(spec, (jax.ShapeDtypeStruct((2, 3, 12, 12), dtype), state), right, faulty)

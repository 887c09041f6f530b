"""A chain of small flax.nnx U-Nets: group norm, pooling, upsampling and a concatenated skip.

The spec closes over freshly initialised modules, so the feature map is its only argument. Flax
keeps the statistics of its norms in float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .protocol import Built, drop_channels, usual_right_kernels, widen

SIDE, CHANNELS, GROUPS = 8, 32, 4
FAULTS = (
    "coarse branch dropped",
    "pooling window off by one",
    "relu for silu",
    "2% of the skip channels dropped",
    "backward: no gradient through the concatenated skip",
)


class NormActConv(nnx.Module):
    def __init__(self, features, rngs):
        self.norm = nnx.GroupNorm(features, num_groups=GROUPS, epsilon=1e-5, rngs=rngs)
        self.conv = nnx.Conv(features, CHANNELS, (3, 3), precision="highest", rngs=rngs)

    def __call__(self, x, activation):
        return self.conv(activation(self.norm(x)))


class UBlock(nnx.Module):
    def __init__(self, rngs):
        self.encode = NormActConv(CHANNELS, rngs)
        self.middle = NormActConv(CHANNELS, rngs)
        self.decode = NormActConv(2 * CHANNELS, rngs)

    def __call__(self, x, fault=None):
        activation = nnx.relu if fault == "relu for silu" else nnx.silu
        skip = self.encode(x, activation)
        fine = skip
        if fault == "pooling window off by one":
            fine = jnp.pad(skip, ((0, 0), (0, 0), (1, 0), (0, 0)))[:, :, :-1]
        coarse = self.middle(nnx.avg_pool(fine, (2, 2), strides=(2, 2)), activation)
        upsampled = coarse.repeat(2, axis=1).repeat(2, axis=2)
        if fault == "coarse branch dropped":
            upsampled = jnp.zeros_like(upsampled)
        elif fault == "2% of the skip channels dropped":
            skip = drop_channels(skip)
        elif fault == "backward: no gradient through the concatenated skip":
            skip = jax.lax.stop_gradient(skip)
        return x + self.decode(jnp.concatenate([upsampled, skip], axis=-1), activation)


def cast_module(module, dtype):
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map(lambda leaf: leaf.astype(dtype), state))


def chain(modules, fault=None, faulty_block=None):
    def forward(x):
        for index, module in enumerate(modules):
            x = module(x, fault if index == faulty_block else None)
        return x

    return forward


def stage_as_shifted_matmuls(stage, x):
    batch, height, width, _ = x.shape
    grouped = widen(x).reshape(batch, height * width, GROUPS, -1)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    normed = centred / jnp.sqrt(jnp.square(centred).mean((1, 3), keepdims=True) + 1e-5)
    normed = normed.reshape(x.shape) * stage.norm.scale[...] + stage.norm.bias[...]
    activated = jax.nn.silu(normed.astype(x.dtype))
    padded = jnp.pad(widen(activated), ((0, 0), (1, 1), (1, 1), (0, 0)))
    kernel, total = widen(stage.conv.kernel[...]), widen(stage.conv.bias[...])
    for i, j in np.ndindex(3, 3):
        window = padded[:, i : i + height, j : j + width]
        total = total + jnp.matmul(window, kernel[i, j], precision="highest")
    return total.astype(x.dtype)


def reordered_chain(modules):
    def forward(x):
        for module in modules:
            skip = stage_as_shifted_matmuls(module.encode, x)
            pooled = skip.reshape(-1, SIDE // 2, 2, SIDE // 2, 2, CHANNELS).mean((2, 4))
            coarse = stage_as_shifted_matmuls(module.middle, pooled)
            upsampled = jnp.tile(coarse[:, :, None, :, None], (1, 1, 2, 1, 2, 1)).reshape(x.shape)
            x = x + stage_as_shifted_matmuls(module.decode, jnp.concatenate([upsampled, skip], -1))
        return x

    return forward


def build(blocks, dtype):
    rngs = nnx.Rngs(6)
    modules = [cast_module(UBlock(rngs), dtype) for _ in range(blocks)]
    spec = chain(modules)
    float32_spec = chain([cast_module(module, jnp.float32) for module in modules])
    return Built(
        spec,
        (jax.ShapeDtypeStruct((1, SIDE, SIDE, CHANNELS), dtype),),
        {**usual_right_kernels(spec, dtype, float32_spec), "reordered": reordered_chain(modules)},
        lambda block_index: {fault: chain(modules, fault, block_index) for fault in FAULTS},
    )

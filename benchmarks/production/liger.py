"""Liger's training kernels at their default options, all with gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.production.entry import (
    Entry,
    as_spec,
    in_float32,
    inputs_of,
    with_larger_gradient,
    with_larger_input,
)

EPSILON = 1e-6
IGNORE_INDEX = -100
# More rows than an H100 has multiprocessors, so that a norm's backward program takes several.
ROWS, WIDTH = 150, 600
CHANNELS, GROUPS = 32, 8
POSITIONS, HEAD_WIDTH = 100, 64


def liger(name, *arguments):
    """Calls a kernel on copies: some write into their inputs, some into the incoming gradient."""
    from liger_kernel.transformers import functional

    copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    result = getattr(functional, f"liger_{name}")(*copies)
    # The backward pass of a product hands on a new tensor, and that of `clone` does not.
    return tuple(y * 1 for y in result) if isinstance(result, tuple) else result * 1


def entry(name, dtype, spec, shapes, kernel, faults, given=()):
    check = as_spec(spec, *inputs_of(dtype, *shapes), *given, gradients=True)
    return Entry(f"Liger {name} {dtype}", check, kernel, faults)


def softmax(dtype):
    kernel = partial(liger, "softmax")
    faults = {
        "padding not masked": lambda x: kernel(F.pad(x, (0, 24)))[:, :-24],
        "input 3% off": with_larger_input(kernel),
    }
    return entry("softmax", dtype, in_float32(jax.nn.softmax), [(64, 1000)], kernel, faults)


def targets_for(tokens, classes):
    targets = np.random.default_rng(0).integers(classes, size=tokens)
    targets[:2] = 0, classes - 1
    targets[3::4] = IGNORE_INDEX
    return targets


def mean_loss(logits, targets):
    counted = targets != IGNORE_INDEX
    indices = jnp.where(counted, targets, 0)[:, None]
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), indices, axis=-1)[:, 0]
    return jnp.where(counted, losses, 0).sum() / counted.sum()


def cross_entropy(dtype):
    def spec(logits, targets):
        return mean_loss(logits.astype(jnp.float32), targets).astype(dtype)

    kernel = partial(liger, "cross_entropy")
    faults = {
        "ignore_index not honoured": lambda logits, targets: kernel(logits, targets.clamp(min=0)),
        "gradient 3% too large": with_larger_gradient(kernel),
    }
    given = [targets_for(24, 4099)]
    return entry("cross-entropy", dtype, spec, [(24, 4099)], kernel, faults, given)


def fused_linear_cross_entropy(dtype):
    def spec(x, w, targets):  # Liger returns this loss in float32
        return mean_loss(x.astype(jnp.float32) @ w.astype(jnp.float32).T, targets)

    kernel = partial(liger, "fused_linear_cross_entropy")
    faults = {
        "ignore_index not honoured": lambda x, w, targets: kernel(x, w, targets.clamp(min=0)),
        "gradient of w 3% too large": with_larger_gradient(kernel, 1),
    }
    shapes, given = [(50, 64), (1000, 64)], [targets_for(50, 1000)]  # 13 chunks of tokens
    return entry("fused linear cross-entropy", dtype, spec, shapes, kernel, faults, given)


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + EPSILON)


def rms_norm(dtype):
    @in_float32
    def spec(x, w):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + EPSILON) * w

    def kernel(x, w, epsilon=EPSILON):
        return liger("rms_norm", x, w, epsilon)

    faults = {
        "wrong epsilon": partial(kernel, epsilon=1e-4),
        "gradient of x 3% too large": with_larger_gradient(kernel),
    }
    return entry("RMSNorm", dtype, spec, [(ROWS, WIDTH), (WIDTH,)], kernel, faults)


def layer_norm(dtype):
    def kernel(x, w, bias, epsilon=EPSILON):
        return liger("layer_norm", x, w, bias, epsilon)

    faults = {
        "wrong epsilon": partial(kernel, epsilon=1e-4),
        "gradient of w 3% too large": with_larger_gradient(kernel, 1),
    }
    spec = in_float32(lambda x, w, bias: standardized(x) * w + bias)
    return entry("LayerNorm", dtype, spec, [(ROWS, WIDTH), (WIDTH,), (WIDTH,)], kernel, faults)


def group_norm(dtype):
    @in_float32
    def spec(x, w, bias):
        normal = standardized(x.reshape(len(x), GROUPS, -1)).reshape(x.shape)
        return normal * w[:, None] + bias[:, None]

    def kernel(x, w, bias, groups=GROUPS):
        return liger("group_norm", x, w, bias, CHANNELS, groups, EPSILON)

    faults = {
        "groups merged in pairs": partial(kernel, groups=GROUPS // 2),
        "gradient of x 3% too large": with_larger_gradient(kernel),
    }
    shapes = [(4, CHANNELS, 200), (CHANNELS,), (CHANNELS,)]
    return entry("GroupNorm", dtype, spec, shapes, kernel, faults)


def gated_unit(name, activation, dtype):
    kernel = partial(liger, name.lower())
    faults = {
        "gate and value swapped": lambda gate, value: kernel(value, gate),
        "gradient of the gate 3% too large": with_larger_gradient(kernel),
    }
    spec = in_float32(lambda gate, value: activation(gate) * value)
    return entry(name, dtype, spec, [(32, 1000)] * 2, kernel, faults)


def rope(dtype):
    # Liger gives the tables no gradient, so they are constants. Models keep them in `dtype`.
    angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, HEAD_WIDTH // 2, False))
    cos, sin = (
        np.tile(wave(angles), 2).astype(jnp.dtype(dtype)).astype(np.float32)
        for wave in (np.cos, np.sin)
    )

    @in_float32
    def rotated(x):
        first, second = jnp.split(x, 2, axis=-1)
        return x * cos + jnp.concatenate([-second, first], axis=-1) * sin

    def kernel(q, k, direction=1):
        return liger("rope", q, k, q.new_tensor(cos[None]), q.new_tensor(direction * sin[None]))

    faults = {
        "rotated the wrong way": partial(kernel, direction=-1),
        "gradient of k 3% too large": with_larger_gradient(kernel, 1),
    }
    shapes = [(2, heads, POSITIONS, HEAD_WIDTH) for heads in (4, 2)]
    return entry("RoPE", dtype, lambda q, k: (rotated(q), rotated(k)), shapes, kernel, faults)


swiglu = partial(gated_unit, "SwiGLU", jax.nn.silu)
geglu = partial(gated_unit, "GeGLU", partial(jax.nn.gelu, approximate=True))

IN_BOTH_DTYPES = [softmax, cross_entropy, rms_norm, layer_norm, group_norm, swiglu]
KERNELS = [
    *(make("bfloat16") for make in [*IN_BOTH_DTYPES, geglu, rope, fused_linear_cross_entropy]),
    *(make("float32") for make in IN_BOTH_DTYPES),
]

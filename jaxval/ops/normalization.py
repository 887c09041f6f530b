"""Operators that divide a tensor by its spread. Those of codes take float32 parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.attributes import Sizes
from jaxval.ops.jitted import jitted
from jaxval.ops.values import on_working_values

__all__ = ["batch_norm", "group_norm", "instance_norm", "l2_normalize", "layer_norm", "rms_norm"]


@jitted
@on_working_values
def layer_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_standardized(x, axes, epsilon), scale, bias)


@jitted
@on_working_values
def rms_norm(
    x: jax.Array, scale: jax.Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> jax.Array:
    """x / sqrt(mean(x^2) + epsilon) * scale, over the axes from `axis` on."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_over_root_mean_square(x, axes, epsilon), scale, None)


@jitted
@on_working_values
def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, with one of each for each channel.

    `x` may have any rank: `layout` only says whether its channels come second or last.
    """
    mean, variance, scale, bias = _per_channel(x, layout, mean, variance, scale, bias)
    return _affine((x - mean) * lax.rsqrt(variance + epsilon), scale, bias)


@jitted
@on_working_values
def instance_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> jax.Array:
    """`group_norm` with a group for each channel."""
    axes = range(1, x.ndim - 1) if layout == "NHWC" else range(2, x.ndim)
    y = _standardized(x, tuple(axes), epsilon)
    return _affine(y, *_per_channel(y, layout, scale, bias))


@jitted
@on_working_values
def group_norm(
    x: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, by groups of channels.

    The statistics are over each of `groups` runs of consecutive channels, in each image. `scale`
    and `bias` have an entry for each channel.
    """
    if layout == "NHWC":
        shape = (*x.shape[:-1], groups, x.shape[-1] // groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
    else:
        shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
        axes = tuple(range(2, x.ndim + 1))
    y = _standardized(x.reshape(shape), axes, epsilon).reshape(x.shape)
    return _affine(y, *_per_channel(y, layout, scale, bias))


@jitted
@on_working_values
def l2_normalize(x: jax.Array, *, axis: int = -1, epsilon: float = 1e-12) -> jax.Array:
    """x / max(its Euclidean norm along `axis`, epsilon)."""
    norm = lax.sqrt(jnp.sum(x * x, axis, keepdims=True))
    return x / jnp.maximum(norm, epsilon)


def _over_root_mean_square(x: jax.Array, axes: Sizes, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)


def _standardized(x: jax.Array, axes: Sizes, epsilon: float) -> jax.Array:
    return _over_root_mean_square(x - jnp.mean(x, axes, keepdims=True), axes, epsilon)


def _per_channel(x: jax.Array, layout: str, *vectors: jax.Array | None) -> list[Any]:
    """Each of `vectors`, shaped to broadcast along the channels of `x`. None stays None."""
    channels = x.ndim - 1 if layout == "NHWC" else 1
    others = [axis for axis in range(x.ndim) if axis != channels]
    return [None if v is None else lax.expand_dims(v.astype(x.dtype), others) for v in vectors]


def _affine(y: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    y = y if scale is None else y * jnp.broadcast_to(scale.astype(y.dtype), y.shape)
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)

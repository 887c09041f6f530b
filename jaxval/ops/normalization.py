"""Operators that divide a tensor by its spread. Those of codes take float32 parameters.

`affine` is the scale and the bias, as far as they are given.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.attributes import Sizes
from jaxval.ops.jitted import jitted
from jaxval.ops.values import on_working_values


@jitted
@on_working_values
def layer_norm(x: jax.Array, *affine: jax.Array | None, axis: int, epsilon: float) -> jax.Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_standardized(x, axes, epsilon), *affine)


@jitted
@on_working_values
def rms_norm(x: jax.Array, *affine: jax.Array | None, axis: int, epsilon: float) -> jax.Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_over_root_mean_square(x, axes, epsilon), *affine)


@jitted
@on_working_values
def batch_norm(x: jax.Array, *vectors: jax.Array | None, epsilon: float, layout: str) -> jax.Array:
    mean, variance, *affine = _per_channel(x, layout, *vectors)
    return _affine((x - mean) * lax.rsqrt(variance + epsilon), *affine)


@jitted
@on_working_values
def instance_norm(
    x: jax.Array, *affine: jax.Array | None, epsilon: float, layout: str
) -> jax.Array:
    axes = range(1, x.ndim - 1) if layout == "NHWC" else range(2, x.ndim)
    y = _standardized(x, tuple(axes), epsilon)
    return _affine(y, *_per_channel(y, layout, *affine))


@jitted
@on_working_values
def group_norm(
    x: jax.Array, *affine: jax.Array | None, groups: int, epsilon: float, layout: str
) -> jax.Array:
    if layout == "NHWC":
        shape = (*x.shape[:-1], groups, x.shape[-1] // groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
    else:
        shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
        axes = tuple(range(2, x.ndim + 1))
    y = _standardized(x.reshape(shape), axes, epsilon).reshape(x.shape)
    return _affine(y, *_per_channel(y, layout, *affine))


@jitted
@on_working_values
def l2_normalize(x: jax.Array, *, axis: int, epsilon: float) -> jax.Array:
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


def _affine(
    y: jax.Array, scale: jax.Array | None = None, bias: jax.Array | None = None
) -> jax.Array:
    y = y if scale is None else y * jnp.broadcast_to(scale.astype(y.dtype), y.shape)
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)

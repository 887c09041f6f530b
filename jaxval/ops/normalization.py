"""Operators that divide a tensor by its spread. Those of codes take float32 parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QuantInfo
from jaxval.ops.accumulate import stored_like, working_values
from jaxval.ops.jitted import jitted

__all__ = ["batch_norm", "group_norm", "instance_norm", "l2_normalize", "layer_norm", "rms_norm"]


@jitted
def layer_norm(
    x: Any,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    y = _standardized(working_values(x, mixed_precision), axes, epsilon)
    return stored_like(x, _affine(y, scale, bias), out_qinfo)


@jitted
def rms_norm(
    x: Any,
    scale: jax.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """x / sqrt(mean(x^2) + epsilon) * scale, over the axes from `axis` on."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    y = _unit_power(working_values(x, mixed_precision), axes, epsilon)
    return stored_like(x, _affine(y, scale, None), out_qinfo)


@jitted
def batch_norm(
    x: Any,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """Normalizes each channel by the given statistics. `layout` places the channels in any rank."""
    values = working_values(x, mixed_precision)
    center, spread, *affine = _per_channel(values, layout, mean, variance, scale, bias)
    y = (values - center) * lax.rsqrt(spread + epsilon)
    return stored_like(x, _affine(y, *affine), out_qinfo)


@jitted
def instance_norm(
    x: Any,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """`group_norm` with a group for each channel."""
    values = working_values(x, mixed_precision)
    axes = range(1, x.ndim - 1) if layout == "NHWC" else range(2, x.ndim)
    y = _standardized(values, tuple(axes), epsilon)
    return stored_like(x, _affine(y, *_per_channel(y, layout, scale, bias)), out_qinfo)


@jitted
def group_norm(
    x: Any,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """Normalizes each group of consecutive channels of each image. `scale` is for each channel."""
    values = working_values(x, mixed_precision)
    if layout == "NHWC":
        shape = (*x.shape[:-1], groups, x.shape[-1] // groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
    else:
        shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
        axes = tuple(range(2, x.ndim + 1))
    y = _standardized(values.reshape(shape), axes, epsilon).reshape(x.shape)
    return stored_like(x, _affine(y, *_per_channel(y, layout, scale, bias)), out_qinfo)


@jitted
def l2_normalize(
    x: Any,
    *,
    axis: int = -1,
    epsilon: float = 1e-12,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """x / max(its Euclidean norm along `axis`, epsilon)."""
    values = working_values(x, mixed_precision)
    norm = lax.sqrt(jnp.sum(values * values, axis, keepdims=True))
    return stored_like(x, values / jnp.maximum(norm, epsilon), out_qinfo)


def _unit_power(x: jax.Array, axes: Sizes, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon)


def _standardized(x: jax.Array, axes: Sizes, epsilon: float) -> jax.Array:
    return _unit_power(x - jnp.mean(x, axes, keepdims=True), axes, epsilon)


def _per_channel(x: jax.Array, layout: str, *vectors: Any) -> list[Any]:
    others = [axis for axis in range(x.ndim) if axis != (x.ndim - 1 if layout == "NHWC" else 1)]
    return [None if v is None else lax.expand_dims(v.astype(x.dtype), others) for v in vectors]


def _affine(y: jax.Array, scale: Any, bias: Any) -> jax.Array:
    y = y if scale is None else y * jnp.broadcast_to(scale.astype(y.dtype), y.shape)
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)

"""Operators that divide a tensor by its spread. Those of codes take float32 parameters.

`affine` is the scale and the bias, as far as they are given.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import DeviceTensor, QArray, type_of, values_of, with_values
from jaxval.ops.accumulate import code_accumulator
from jaxval.ops.jitted import jitted
from jaxval.ops.values import on_working_values, storing, working_values
from jaxval.quant.wide import widen


@jitted
@storing
def layer_norm(
    x: DeviceTensor, *affine: jax.Array | None, axis: int, epsilon: float, mixed_precision: bool
) -> jax.Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_normalized(x, axes, epsilon, mixed_precision), *affine)


@jitted
@storing
def rms_norm(
    x: DeviceTensor, *affine: jax.Array | None, axis: int, epsilon: float, mixed_precision: bool
) -> jax.Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _affine(_normalized(x, axes, epsilon, mixed_precision, centers=False), *affine)


@jitted
@on_working_values
def batch_norm(x: jax.Array, *vectors: jax.Array | None, epsilon: float, layout: str) -> jax.Array:
    mean, variance, *affine = _per_channel(x, layout, *vectors)
    return _affine((x - mean) * lax.rsqrt(variance + epsilon), *affine)


@jitted
@storing
def instance_norm(
    x: DeviceTensor, *affine: jax.Array | None, epsilon: float, mixed_precision: bool, layout: str
) -> jax.Array:
    axes = range(1, x.ndim - 1) if layout == "NHWC" else range(2, x.ndim)
    y = _normalized(x, tuple(axes), epsilon, mixed_precision)
    return _affine(y, *_per_channel(y, layout, *affine))


@jitted
@storing
def group_norm(
    x: DeviceTensor,
    *affine: jax.Array | None,
    groups: int,
    epsilon: float,
    mixed_precision: bool,
    layout: str,
) -> jax.Array:
    if layout == "NHWC":
        shape = (*x.shape[:-1], groups, x.shape[-1] // groups)
        axes = (*range(1, x.ndim - 1), x.ndim)
    else:
        shape = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
        axes = tuple(range(2, x.ndim + 1))
    grouped = with_values(x, values_of(x).reshape(shape))
    y = _normalized(grouped, axes, epsilon, mixed_precision).reshape(x.shape)
    return _affine(y, *_per_channel(y, layout, *affine))


@jitted
@on_working_values
def l2_normalize(x: jax.Array, *, axis: int, epsilon: float) -> jax.Array:
    norm = lax.sqrt(jnp.sum(x * x, axis, keepdims=True))
    return x / jnp.maximum(norm, epsilon)


def _normalized(
    x: DeviceTensor, axes: Sizes, epsilon: float, mixed_precision: bool, centers: bool = True
) -> jax.Array:
    """`x`, less its mean if this `centers`, over the root mean square of that."""

    def from_values() -> jax.Array:
        y = working_values(x, mixed_precision)
        y = y - jnp.mean(y, axes, keepdims=True) if centers else y
        return y * lax.rsqrt(jnp.mean(y * y, axes, keepdims=True) + epsilon)

    if not isinstance(x, QArray):
        return from_values()
    # A CPU would store the values in float64. On a GPU they take one kernel, and the sums three.
    return lax.platform_dependent(
        cpu=lambda: _from_code_sums(x, axes, epsilon, centers), default=from_values
    )


def _from_code_sums(x: QArray, axes: Sizes, epsilon: float, centers: bool) -> jax.Array:
    """`_normalized`, from the exact sums of the codes and of their squares."""
    terms = math.prod(x.shape[axis] for axis in axes)
    # A square is at most as large as a sum of 2^bits codes.
    codes = x.values.astype(code_accumulator(x.values.dtype, terms * 2 ** type_of(x).bits))
    zeros = (np.zeros((), codes.dtype),) * 2
    sums = lax.reduce((codes, codes * codes), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
    total, squares = (widen(lax.expand_dims(each, axes)) for each in sums)
    count, scale = widen(terms), widen(x.qinfo.scale)
    # The center is origin + rest. With the nearest whole origin, at most one bit cancels below.
    origin = lax.round(total / count) if centers else widen(x.qinfo.zero_point)
    rest = (total - count * origin) / count if centers else 0
    mean_square = (squares - origin * (2 * total - count * origin)) / count - rest * rest
    return (widen(x.values) - origin - rest) * (scale * lax.rsqrt(mean_square * scale**2 + epsilon))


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

"""Reductions over whole axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.accumulate import (
    code_accumulator,
    float_accumulator,
    keeping_nan,
    stored_like,
    sum_in_order,
    summed,
    working_values,
)
from jaxval.ops.jitted import jitted
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import float32_codes, float32_values, nearest_codes
from jaxval.quant.rounding import round_to_integer
from jaxval.quant.wide import round32, widen

__all__ = ["reduce_max", "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum"]


@jitted
def reduce_mean(
    x: Any,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The mean over `axes`. Their order matters only to ACL's arithmetics."""
    axes = tuple(axis % x.ndim for axis in axes)
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(x, QArray):
        total = _sum(x, axes, float_accumulator(x.dtype, mixed_precision))
        quotient = lax.div(_as_float32(total), _as_float32(count))
        mean = lax.convert_element_type(quotient, x.dtype)
    elif arithmetic in _MEANS_OF_SUMS:
        # Fused into the reduction, the float64 steps would run on one thread of each warp.
        total = widen(lax.optimization_barrier(_sum(x.values, axes, code_accumulator(count))))
        total -= widen(count) * widen(x.qinfo.zero_point)
        mean = _MEANS_OF_SUMS[arithmetic](total, count, x, out_qinfo or x.qinfo)
    else:
        mean = _acl_mean(
            x, axes, out_qinfo, "to_zero" if arithmetic == "acl-opencl" else "half_away"
        )
    return _shaped(mean, x, axes, keepdims)


@jitted
def reduce_sum(
    x: Any,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The sum over `axes`. int32 wraps."""
    axes = tuple(axis % x.ndim for axis in axes)
    count = math.prod(x.shape[axis] for axis in axes)
    total = summed(lambda terms: lax.reduce_sum(terms, axes), x, count, count, mixed_precision)
    return _shaped(stored_like(x, total, out_qinfo), x, axes, keepdims)


@jitted
def reduce_prod(
    x: Any,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The product over `axes`. int32 wraps."""
    axes = tuple(axis % x.ndim for axis in axes)
    product = lax.reduce_prod(working_values(x, mixed_precision), axes)
    return _shaped(stored_like(x, product, out_qinfo), x, axes, keepdims)


@jitted
def reduce_min(
    x: Any,
    *,
    axes: Sizes,
    keepdims: bool = False,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The least element over `axes`, or NaN. Of nothing, it is the dtype's highest value."""
    return _extreme(lax.reduce_min, x, axes, keepdims, out_qinfo)


@jitted
def reduce_max(
    x: Any,
    *,
    axes: Sizes,
    keepdims: bool = False,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The greatest element over `axes`, or NaN. Of nothing, it is the dtype's lowest value."""
    return _extreme(lax.reduce_max, x, axes, keepdims, out_qinfo)


def _extreme(
    reduce: Any, x: Any, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None
) -> jax.Array:
    axes = tuple(axis % x.ndim for axis in axes)
    if not isinstance(x, QArray):
        found = keeping_nan(reduce(x, axes), x, lambda nan: lax.reduce_or(nan, axes))
    elif 0 in x.shape:
        found = stored_like(x, reduce(working_values(x), axes), out_qinfo)
    else:
        codes = lax.optimization_barrier(reduce(x.values, axes))
        found = stored_like(x, working_values(QArray(codes, x.qinfo)), out_qinfo)
    return _shaped(found, x, axes, keepdims)


def _shaped(reduced: jax.Array, x: Any, axes: Sizes, keepdims: bool) -> jax.Array:
    kept = [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]
    return lax.reshape(reduced, kept)


def _sum(x: jax.Array, axes: Sizes, dtype: Any) -> jax.Array:
    return lax.reduce_sum(lax.convert_element_type(x, dtype), axes)


def _as_float32(x: Any) -> jax.Array:
    return lax.convert_element_type(x, np.float32)


def _nearest_mean(total: jax.Array, count: Any, x: QArray, out: QuantInfo) -> jax.Array:
    return nearest_codes(total * (widen(x.qinfo.scale) / widen(count)), out, x.values.dtype)


_MEANS_OF_SUMS = {None: _nearest_mean, "litert": litert.mean, "onnxruntime": onnxruntime.mean}


def _acl_mean(x: QArray, axes: Sizes, out_qinfo: QuantInfo | None, rounding: str) -> jax.Array:
    """ACL reduces one axis at a time, and rounds to codes after each."""
    codes = _mean_of_codes(x.values, axes[0], rounding)
    if out_qinfo is not None:
        same = (out_qinfo.scale == x.qinfo.scale) & (out_qinfo.zero_point == x.qinfo.zero_point)
        codes = jnp.where(same, codes, _float32_mean(x, axes[0], out_qinfo))
    for axis in axes[1:]:
        codes = _mean_of_codes(codes, axis, rounding)
    return codes


def _mean_of_codes(codes: jax.Array, axis: int, rounding: str) -> jax.Array:
    count = codes.shape[axis]
    total = widen(_sum(codes, (axis,), code_accumulator(count)))
    mean = round_to_integer(round32(lax.div(round32(total), widen(count))), rounding)
    return lax.expand_dims(lax.convert_element_type(mean, codes.dtype), (axis,))


def _float32_mean(x: QArray, axis: int, out_qinfo: QuantInfo) -> jax.Array:
    def term(index: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(x.values, index, 1, axis, allow_negative_indices=False)
        return float32_values(QArray(row, x.qinfo))

    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    total = sum_in_order(term, x.shape[axis], shape, round32)
    return float32_codes(round32(lax.div(total, widen(x.shape[axis]))), out_qinfo, x.values.dtype)

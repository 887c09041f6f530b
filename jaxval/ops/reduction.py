"""Reductions over whole axes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.attributes import AttrValue, Sizes
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.core.signatures import wrapping
from jaxval.ops.accumulate import centered_sum, code_accumulator, float32_sum, keeping_nan, summed
from jaxval.ops.jitted import jitted
from jaxval.ops.values import Function, on_working_values, stored_like, storing, working_values
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import float32_codes, float32_values, round_to_integer
from jaxval.quant.wide import round32, widen


def _reduction(reduce: Function) -> Function:
    """Adds `keepdims` to an operator, and hands it `axes` that are not negative."""

    def operator(x: DeviceTensor, *, axes: Sizes, keepdims: bool, **attrs: AttrValue) -> jax.Array:
        axes = tuple(axis % x.ndim for axis in axes)
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
        return lax.reshape(reduce(x, axes=axes, **attrs), shape)

    return wrapping(reduce, operator, keepdims=False)


@jitted
@_reduction
def reduce_mean(
    x: DeviceTensor,
    *,
    axes: Sizes,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> jax.Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(x, QArray):
        total = lax.reduce_sum(working_values(x, mixed_precision), axes)
        mean = lax.div(*(lax.convert_element_type(y, np.float32) for y in (total, count)))
        return lax.convert_element_type(mean, x.dtype)
    if arithmetic in ("acl", "acl-2023", "acl-opencl"):
        rounding = "to_zero" if arithmetic == "acl-opencl" else "half_away"
        return _acl_mean(x, axes, out_qinfo, rounding)
    total = centered_sum(lambda codes: lax.reduce_sum(codes, axes), x, count, count)
    if arithmetic is None:
        return stored_like(x, total * (widen(x.qinfo.scale) / widen(count)), out_qinfo)
    runtime_mean = litert.mean if arithmetic == "litert" else onnxruntime.mean
    return runtime_mean(total, count, x, out_qinfo or x.qinfo)


@jitted
@_reduction
@storing
def reduce_sum(x: DeviceTensor, *, axes: Sizes, mixed_precision: bool) -> jax.Array:
    count = math.prod(x.shape[axis] for axis in axes)
    return summed(lambda terms: lax.reduce_sum(terms, axes), x, count, count, mixed_precision)


@jitted
@_reduction
@on_working_values
def reduce_prod(x: jax.Array, *, axes: Sizes) -> jax.Array:
    return lax.reduce_prod(x, axes)


@jitted
@_reduction
@storing
def reduce_min(x: DeviceTensor, *, axes: Sizes) -> jax.Array:
    return _extreme(lax.reduce_min, x, axes)


@jitted
@_reduction
@storing
def reduce_max(x: DeviceTensor, *, axes: Sizes) -> jax.Array:
    return _extreme(lax.reduce_max, x, axes)


def _extreme(reduce: Function, x: DeviceTensor, axes: Sizes) -> jax.Array:
    if not isinstance(x, QArray):
        return keeping_nan(reduce(x, axes), x, lambda nan: lax.reduce_or(nan, axes))
    if 0 in x.shape:
        # The extreme of nothing is infinite, which no code of `x` stands for.
        return reduce(working_values(x), axes)
    return working_values(QArray(lax.optimization_barrier(reduce(x.values, axes)), x.qinfo))


def _acl_mean(x: QArray, axes: Sizes, out_qinfo: QuantInfo | None, rounding: str) -> jax.Array:
    """ACL reduces one axis at a time, and rounds to codes after each."""
    codes = _mean_of_codes(x.values, axes[0], rounding)
    if out_qinfo is not None:
        # ACL averages raw codes only if the quantization is unchanged, which tracing cannot tell.
        same = (out_qinfo.scale == x.qinfo.scale) & (out_qinfo.zero_point == x.qinfo.zero_point)
        codes = jnp.where(same, codes, _float32_mean(x, axes[0], out_qinfo))
    for axis in axes[1:]:
        codes = _mean_of_codes(codes, axis, rounding)
    return codes


def _mean_of_codes(codes: jax.Array, axis: int, rounding: str) -> jax.Array:
    count = codes.shape[axis]
    terms = lax.convert_element_type(codes, code_accumulator(codes.dtype, count))
    total = widen(lax.reduce_sum(terms, (axis,)))
    mean = round_to_integer(round32(lax.div(round32(total), widen(count))), rounding)
    return lax.expand_dims(lax.convert_element_type(mean, codes.dtype), (axis,))


def _float32_mean(x: QArray, axis: int, out_qinfo: QuantInfo) -> jax.Array:
    def term(index: jax.Array) -> jax.Array:
        row = lax.dynamic_slice_in_dim(x.values, index, 1, axis, allow_negative_indices=False)
        return float32_values(QArray(row, x.qinfo))

    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    total = float32_sum(term, x.shape[axis], shape)
    return float32_codes(round32(lax.div(total, widen(x.shape[axis]))), out_qinfo, x.values.dtype)

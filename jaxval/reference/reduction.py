"""Reductions over whole axes."""

import math
from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.dtypes import code_range
from jaxval.core.quantized import QArray, QuantInfo, with_values
from jaxval.reference import acl, litert, onnxruntime
from jaxval.reference.arrays import Tensor, quietly, rows, widened
from jaxval.reference.quantization import (
    centered,
    from_steps,
    quantize,
    real,
    round_half_away,
    stored_like,
)

# So many mantissas, each at least 1/2, have a product that float64 holds.
_MANTISSAS = 512


def output_shape(x_shape: Sizes, *, axes: Sizes, keepdims: bool = False, **unused: Any) -> Sizes:
    reduced = {axis % len(x_shape) for axis in axes}
    return tuple(
        1 if axis in reduced else size
        for axis, size in enumerate(x_shape)
        if keepdims or axis not in reduced
    )


@quietly
def reduce_mean(
    x: Tensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """The mean over `axes`. ACL's arithmetics round after each axis, in the order listed."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(x, QArray):
        return np.asarray(widened(x).sum(axes, keepdims=keepdims) / count)
    out_qinfo = out_qinfo or x.qinfo
    if arithmetic in acl.ARITHMETICS:
        shape = output_shape(x.shape, axes=axes, keepdims=keepdims)
        for axis in axes:
            x = _acl_mean(x, axis, out_qinfo, arithmetic)
        return with_values(x, x.values.reshape(shape))
    total = centered(x).sum(axes, keepdims=keepdims)
    if arithmetic is not None:
        mean = {"litert": litert.mean, "onnxruntime": onnxruntime.mean}[arithmetic]
        steps = mean(total, count, x.qinfo.scale, out_qinfo.scale)
        return from_steps(steps, out_qinfo, x.values.dtype)
    return quantize(total * x.qinfo.scale / count, out_qinfo, x.values.dtype)


@quietly
def reduce_sum(
    x: Tensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """The sum over `axes`. int32 wraps."""
    values = real(x)
    return stored_like(x, values.sum(axes, values.dtype, keepdims=keepdims), out_qinfo)


@quietly
def reduce_prod(
    x: Tensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """The product over `axes`. int32 wraps."""
    values = real(x)
    if values.dtype.kind == "i":
        return np.asarray(values.prod(axes, values.dtype, keepdims=keepdims))
    product = _unbounded_product(rows(values, axes))
    shape = output_shape(x.shape, axes=axes, keepdims=keepdims)
    return stored_like(x, product.reshape(shape), out_qinfo)


@quietly
def reduce_min(
    x: Tensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """The least element over `axes`, or NaN. Of nothing, it is the dtype's highest value."""
    values = real(x)
    least = values.min(axes, keepdims=keepdims, initial=_limits(values)[1])
    return stored_like(x, least, out_qinfo)


@quietly
def reduce_max(
    x: Tensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """The greatest element over `axes`, or NaN. Of nothing, it is the dtype's lowest value."""
    values = real(x)
    greatest = values.max(axes, keepdims=keepdims, initial=_limits(values)[0])
    return stored_like(x, greatest, out_qinfo)


def _limits(values: np.ndarray) -> tuple[Any, Any]:
    return code_range(values.dtype) if values.dtype.kind == "i" else (-np.inf, np.inf)


def _unbounded_product(factors: np.ndarray) -> np.ndarray:
    """Along the last axis, with the exponents kept apart so that no partial product overflows."""
    product, exponent = np.ones(len(factors)), np.zeros(len(factors), np.int64)
    for start in range(0, factors.shape[1], _MANTISSAS):
        mantissas, exponents = np.frexp(factors[:, start : start + _MANTISSAS])
        product, carry = np.frexp(product * mantissas.prod(axis=1))
        exponent += exponents.sum(axis=1) + carry
    return np.ldexp(product, np.clip(exponent, -4096, 4096).astype(np.int32))


def _acl_mean(x: QArray, axis: int, out_qinfo: QuantInfo, arithmetic: str) -> QArray:
    """One axis, which is kept. Under an unchanged quantization ACL averages the raw codes."""
    count, storage = np.float32(x.shape[axis]), x.values.dtype
    if x.qinfo != out_qinfo:
        total = acl.ordered_sum(np.moveaxis(acl.dequantize(x), axis, 0))
        return acl.quantize(np.expand_dims(total, axis) / count, out_qinfo, storage)
    mean = x.values.sum(axis, np.int64, keepdims=True).astype(np.float32) / count
    codes = np.trunc(mean) if arithmetic == "acl-opencl" else round_half_away(mean)
    return from_steps(codes - out_qinfo.zero_point, out_qinfo, storage)

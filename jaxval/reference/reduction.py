"""Reductions over whole axes."""

import math
from collections.abc import Callable

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, with_values
from jaxval.reference import acl, litert, onnxruntime
from jaxval.reference.arrays import quietly, round_half_away, rows, widened
from jaxval.reference.quantization import centered, from_steps, on_real_values, stored_like

# So many mantissas, each at least 1/2, have a product that float64 holds.
_MANTISSAS = 512


def output_shape(x_shape: Sizes, *, axes: Sizes, keepdims: bool = False, **unused: object) -> Sizes:
    reduced = {axis % len(x_shape) for axis in axes}
    return tuple(
        1 if axis in reduced else size
        for axis, size in enumerate(x_shape)
        if keepdims or axis not in reduced
    )


@quietly
def reduce_mean(
    x: HostTensor,
    *,
    axes: Sizes,
    keepdims: bool = False,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> HostTensor:
    """The mean over `axes`. ACL's arithmetics round after each axis, in the order listed."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not isinstance(x, QArray):
        return np.asarray(_reduced(np.sum, widened(x), axes, keepdims) / count)
    out_qinfo = out_qinfo or x.qinfo
    if arithmetic in acl.ARITHMETICS:
        shape = output_shape(x.shape, axes=axes, keepdims=keepdims)
        for axis in axes:
            x = _acl_mean(x, axis, out_qinfo, arithmetic)
        return with_values(x, x.values.reshape(shape))
    total = _reduced(np.sum, centered(x), axes, keepdims)
    if arithmetic is not None:
        mean = {"litert": litert.mean, "onnxruntime": onnxruntime.mean}[arithmetic]
        return from_steps(x, mean(total, count, x.qinfo.scale, out_qinfo.scale), out_qinfo)
    return stored_like(x, total * x.qinfo.scale / count, out_qinfo)


@on_real_values(takes_mixed_precision=True)
def reduce_sum(x: np.ndarray, *, axes: Sizes, keepdims: bool = False) -> np.ndarray:
    """The sum over `axes`. int32 wraps."""
    return _reduced(np.sum, x, axes, keepdims, dtype=x.dtype)


@on_real_values(takes_mixed_precision=True)
def reduce_prod(x: np.ndarray, *, axes: Sizes, keepdims: bool = False) -> np.ndarray:
    """The product over `axes`. int32 wraps."""
    if x.dtype.kind in "iu":
        return _reduced(np.prod, x, axes, keepdims, dtype=x.dtype)
    shape = output_shape(x.shape, axes=axes, keepdims=keepdims)
    return _unbounded_product(rows(x, axes)).reshape(shape)


@on_real_values()
def reduce_min(x: np.ndarray, *, axes: Sizes, keepdims: bool = False) -> np.ndarray:
    """The least element over `axes`, or the dtype's highest if there is none. NaN propagates."""
    return _reduced(np.min, x, axes, keepdims, initial=element_type(x.dtype).extremes[1])


@on_real_values()
def reduce_max(x: np.ndarray, *, axes: Sizes, keepdims: bool = False) -> np.ndarray:
    """The greatest element over `axes`, or the dtype's lowest if there is none. NaN propagates."""
    return _reduced(np.max, x, axes, keepdims, initial=element_type(x.dtype).extremes[0])


def _reduced(
    reduce: Callable[..., np.ndarray], x: np.ndarray, axes: Sizes, keepdims: bool, **options: object
) -> np.ndarray:
    """NumPy's type stubs take `keepdims` only as a literal."""
    return reduce(x, axes, keepdims=keepdims, **options)


def _unbounded_product(factors: np.ndarray) -> np.ndarray:
    """Along the last axis, with the exponents kept apart so that no partial product overflows."""
    product, exponent = np.ones(len(factors)), np.zeros(len(factors), np.int64)
    for start in range(0, factors.shape[1], _MANTISSAS):
        mantissas, exponents = np.frexp(factors[:, start : start + _MANTISSAS])
        product, carry = np.frexp(product * mantissas.prod(axis=1))
        exponent += exponents.sum(axis=1) + carry
    # Any exponent past these gives infinity or zero, and ldexp wants one that fits int32.
    return np.ldexp(product, np.clip(exponent, -4096, 4096).astype(np.int32))


def _acl_mean(x: QArray, axis: int, out_qinfo: QuantInfo, arithmetic: str) -> QArray:
    """One axis, which is kept. Under an unchanged quantization ACL averages the raw codes."""
    count, storage = np.float32(x.shape[axis]), x.values.dtype
    if x.qinfo != out_qinfo:
        total = acl.ordered_sum(np.moveaxis(acl.dequantize(x), axis, 0))
        return acl.quantize(np.expand_dims(total, axis) / count, out_qinfo, storage)
    mean = x.values.sum(axis, np.int64, keepdims=True).astype(np.float32) / count
    codes = np.trunc(mean) if arithmetic == "acl-opencl" else round_half_away(mean)
    return from_steps(x, codes - out_qinfo.zero_point, out_qinfo)

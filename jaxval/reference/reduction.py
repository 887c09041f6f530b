"""Reductions over whole axes."""

import math
from typing import Any

import numpy as np

from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QArray, QuantInfo, with_values
from jaxval.reference import acl
from jaxval.reference.arrays import Tensor, quietly, widened
from jaxval.reference.quantization import centered, offset_codes, quantize, round_half_away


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
    return quantize(total * x.qinfo.scale / count, out_qinfo, x.values.dtype)


def _acl_mean(x: QArray, axis: int, out_qinfo: QuantInfo, arithmetic: str) -> QArray:
    """One axis, which is kept. Under an unchanged quantization ACL averages the raw codes."""
    count, storage = np.float32(x.shape[axis]), x.values.dtype
    if x.qinfo != out_qinfo:
        total = acl.ordered_sum(np.moveaxis(acl.dequantize(x), axis, 0))
        return acl.quantize(np.expand_dims(total, axis) / count, out_qinfo, storage)
    mean = x.values.sum(axis, np.int64, keepdims=True).astype(np.float32) / count
    codes = np.trunc(mean) if arithmetic == "acl-opencl" else round_half_away(mean)
    return QArray(offset_codes(codes - out_qinfo.zero_point, out_qinfo, storage), out_qinfo)

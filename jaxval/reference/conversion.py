"""Conversions between dtypes, and between real values and codes."""

import numpy as np

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.arrays import quietly, truncated
from jaxval.reference.quantization import offset_codes, real_values, to_codes


@quietly
def quantize(x: np.ndarray, *, out_qinfo: QuantInfo, to: str = "qasymm8", axis: int = -1) -> QArray:
    """The codes of dtype `to` for `x`, as ONNX's QuantizeLinear gives them.

    The quotient is a float32, ties go to even, and NaN becomes the zero point. Per-channel scales
    and zero points run along `axis`.
    """
    affine = out_qinfo.along(axis, x.ndim)
    steps = np.rint(np.asarray(x, np.float32) / np.float32(affine.scale))
    codes = offset_codes(steps.astype(np.float64), affine, element_type(to).storage)
    return QArray(codes, out_qinfo)


def dequantize(x: QArray, *, to: str = "float32", axis: int = -1) -> np.ndarray:
    """scale * (code - zero_point). Per-channel scales and zero points run along `axis`."""
    return real_values(x, axis)


def requantize(x: QArray, *, out_qinfo: QuantInfo, to: str | None = None) -> QArray:
    """The codes of dtype `to` (by default that of x) that are nearest to the values of x."""
    storage = element_type(to or x.values.dtype).storage
    return QArray(to_codes(real_values(x), out_qinfo, storage), out_qinfo)


@quietly
def cast(x: np.ndarray, *, to: str) -> np.ndarray:
    """x in dtype `to`. Unlike other references it rounds, since that is all it does.

    To a float, ties go to even. To int32 it truncates, and is unspecified out of range.
    """
    values, storage = np.asarray(x, np.float64), element_type(to).storage
    return truncated(values, storage) if storage.kind == "i" else values.astype(storage)

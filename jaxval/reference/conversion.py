"""Conversions between dtypes, and between real values and 8-bit codes."""

import numpy as np

from jaxval.core.dtypes import STORAGE, code_range
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.arrays import quietly
from jaxval.reference.quantization import offset_codes, real_values, to_codes


@quietly
def quantize(x: np.ndarray, *, out_qinfo: QuantInfo, to: str = "qasymm8", axis: int = -1) -> QArray:
    """As ONNX's QuantizeLinear: a float32 quotient, ties to even. NaN becomes the zero point."""
    affine = out_qinfo.along(axis, x.ndim)
    steps = np.rint(np.asarray(x, np.float32) / np.float32(affine.scale))
    return QArray(offset_codes(steps.astype(np.float64), affine, STORAGE[to]), out_qinfo)


def dequantize(x: QArray, *, to: str = "float32", axis: int = -1) -> np.ndarray:
    """What the codes stand for. Per-channel scales and zero points run along `axis`."""
    return real_values(x, axis)


def requantize(x: QArray, *, out_qinfo: QuantInfo, to: str | None = None) -> QArray:
    """The codes of dtype `to` (by default that of x) that are nearest to the values of x."""
    storage = STORAGE[to] if to else x.values.dtype
    return QArray(to_codes(real_values(x), out_qinfo, storage), out_qinfo)


@quietly
def cast(x: np.ndarray, *, to: str) -> np.ndarray:
    """x in dtype `to`. Unlike other references it rounds, since that is all it does.

    To a float, ties go to even. To int32 it truncates, and is unspecified out of range.
    """
    values = np.asarray(x, np.float64)
    if to == "int32":
        values = np.clip(np.nan_to_num(values), *code_range(np.int32))
    return np.asarray(values).astype(STORAGE[to])

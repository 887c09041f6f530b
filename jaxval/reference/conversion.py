"""Conversions between dtypes, and between real values and codes."""

import numpy as np

from jaxval.core.dtypes import E8M0, NARROW_FLOATS, element_type
from jaxval.core.quantized import Affine, BlockInfo, QArray, QuantInfo
from jaxval.reference.arrays import quietly, truncated
from jaxval.reference.narrow import magnitudes, nearest
from jaxval.reference.quantization import block_affine, offset_codes, real_values, to_codes


@quietly
def quantize(x: np.ndarray, *, out_qinfo: QuantInfo, to: str = "qasymm8", axis: int = -1) -> QArray:
    """The codes of dtype `to` for `x`, as ONNX's QuantizeLinear gives them.

    The quotient is a float32, ties go to even, and NaN becomes the zero point. Per-channel scales
    and zero points run along `axis`. Under a `BlockInfo`, `to` may be any narrow type.
    """
    codes = element_type(to)
    scale, zero_point = (
        block_affine(out_qinfo, x.shape)
        if isinstance(out_qinfo, BlockInfo)
        else out_qinfo.along(axis, x.ndim)
    )
    steps = np.asarray(x, np.float32) / np.float32(scale)
    if codes.is_float:
        moved = np.where(zero_point, steps + np.float32(zero_point), steps)
        return QArray(nearest(moved, to), out_qinfo)
    whole = np.rint(steps).astype(np.float64)
    return QArray(offset_codes(whole, Affine(scale, np.rint(zero_point)), codes.storage), out_qinfo)


def dequantize(x: QArray, *, to: str = "float32", axis: int = -1) -> np.ndarray:
    """scale * (code - zero_point). Per-channel scales and zero points run along `axis`."""
    return real_values(x, axis)


def requantize(x: QArray, *, out_qinfo: QuantInfo, to: str | None = None) -> QArray:
    """The codes of dtype `to` (by default that of x) that are nearest to the values of x."""
    storage = element_type(to or x.values.dtype).storage
    return QArray(to_codes(real_values(x), out_qinfo, storage), out_qinfo)


@quietly
def cast(x: np.ndarray, *, to: str, saturate: bool = True, round_mode: str = "up") -> np.ndarray:
    """x in dtype `to`. Unlike other references it rounds, since that is all it does.

    To a float, ties go to even. To an integer it truncates, and is unspecified out of range. As in
    ONNX, `saturate` is for float8, and `round_mode` ("up", "down" or "nearest") for E8M0.
    """
    values, target = np.asarray(x, np.float64), element_type(to)
    if to == E8M0:
        return _powers_of_two(np.abs(values), saturate, round_mode)
    if to in NARROW_FLOATS:
        return nearest(values, to, saturate)
    if not target.is_integer:
        return values.astype(target.storage)
    whole = truncated(values, np.dtype(np.int32))
    if target.bits <= 8 and element_type(x.dtype).is_float:
        # ONNX leaves the rest undefined, but its node cases have zeros there.
        whole = np.where((whole >= target.lowest) & (whole <= target.highest), whole, 0)
    return whole.astype(target.storage)


def _powers_of_two(sizes: np.ndarray, saturate: bool, round_mode: str) -> np.ndarray:
    powers = magnitudes(E8M0)[:-1]
    if round_mode == "up":
        places = np.searchsorted(powers, sizes)
    else:
        ends = 2 * powers if round_mode == "down" else 1.5 * powers
        places = np.searchsorted(ends, sizes, "right")
    fits = (sizes >= powers[0]) & (places < len(powers))
    is_number = ~np.isnan(sizes) & (fits | saturate)
    return np.where(is_number, powers.take(places, mode="clip"), np.nan).astype(E8M0)

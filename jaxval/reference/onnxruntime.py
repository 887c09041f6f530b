"""The arithmetic of ONNX Runtime's x86-64 kernels on quantized tensors, bit for bit.

All of it is float32, with ties to even. Results are whole steps from the output's zero point.
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.arrays import in_int32
from jaxval.reference.quantization import centered

_single = np.float32


def rescale(
    total: np.ndarray, scale: float, weight_scale: np.ndarray, out_scale: float
) -> np.ndarray:
    multiplier = _single(scale) * _single(weight_scale) / _single(out_scale)
    return np.rint(_single(total) * multiplier).astype(np.float64)


def mean(total: np.ndarray, count: int, scale: float, out_scale: float) -> np.ndarray:
    multiplier = _single(scale) / (_single(out_scale) * _single(count))
    return np.rint(_single(in_int32(total)) * multiplier).astype(np.float64)


def quantize(value: np.ndarray, out: QuantInfo) -> np.ndarray:
    return _steps(value / _single(out.scale) + _single(out.zero_point), out)


def add(x: QArray, y: QArray, out: QuantInfo) -> np.ndarray:
    a, b = (y, x) if _is_repeated_innermost(x.shape, y.shape) else (x, y)
    of_a, of_b = (_single(each.qinfo.scale) / _single(out.scale) for each in (a, b))
    zeros = _fused(of_a, a.qinfo.zero_point, of_b * _single(b.qinfo.zero_point))
    offset = _single(out.zero_point) - zeros
    return _steps(_fused(a.values, of_a, _fused(b.values, of_b, offset)), out)


def mul(x: QArray, y: QArray, out: QuantInfo) -> np.ndarray:
    multiplier = _single(x.qinfo.scale) * _single(y.qinfo.scale) / _single(out.scale)
    return _steps(_single(centered(x) * centered(y)) * multiplier + _single(out.zero_point), out)


def _steps(code: np.ndarray | np.float32, out: QuantInfo) -> np.ndarray:
    return np.asarray(np.rint(code), np.float64) - out.zero_point


def _fused(a: ArrayLike, b: ArrayLike, c: np.float32) -> np.float32:
    """a * b + c, with the product unrounded."""
    return _single(np.asarray(a, np.float64) * np.asarray(b, np.float64) + c)


def _is_repeated_innermost(x: tuple[int, ...], y: tuple[int, ...]) -> bool:
    """Whether the kernel's inner loop holds `x` constant, and so takes it second."""
    for of_x, of_y in zip(reversed(x or (1,)), reversed(y or (1,))):
        if of_x != 1 or of_y != 1:
            return of_x == 1
    return True

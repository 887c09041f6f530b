"""Conversions between dtypes, and between real values and 8-bit codes."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.dtypes import STORAGE
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.jitted import jitted
from jaxval.quant.affine import float32_codes, nearest_codes, real_values, spread
from jaxval.quant.wide import widen

__all__ = ["cast", "dequantize", "quantize", "requantize"]


@jitted
def quantize(x: Any, *, out_qinfo: QuantInfo, to: str = "qasymm8", axis: int = -1) -> jax.Array:
    """As ONNX's QuantizeLinear: a float32 quotient, ties to even. NaN becomes the zero point."""
    return float32_codes(widen(x), out_qinfo, STORAGE[to], "half_even", axis)


@jitted
def dequantize(x: QArray, *, to: str = "float32", axis: int = -1) -> jax.Array:
    """scale * (code - zero_point), computed in float32."""
    codes = lax.convert_element_type(x.values, np.float32)
    zero_point, scale = (
        spread(lax.convert_element_type(part, np.float32), x.shape, axis)
        for part in (x.qinfo.zero_point, x.qinfo.scale)
    )
    return lax.convert_element_type((codes - zero_point) * scale, STORAGE[to])


@jitted
def requantize(x: QArray, *, out_qinfo: QuantInfo, to: str | None = None) -> jax.Array:
    """The codes of dtype `to` (by default that of x) that are nearest to the values of x."""
    return nearest_codes(real_values(x), out_qinfo, STORAGE[to] if to else x.values.dtype)


@jitted
def cast(x: Any, *, to: str) -> jax.Array:
    """x in dtype `to`: to the nearest float, ties to even, or truncated to int32."""
    return lax.convert_element_type(x, STORAGE[to])

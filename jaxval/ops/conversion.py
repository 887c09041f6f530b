"""Conversions between dtypes, and between real values and codes."""

import jax
import numpy as np
from jax import lax

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.ops.jitted import jitted
from jaxval.quant.affine import float32_codes, nearest_codes, real_values, spread
from jaxval.quant.wide import widen


@jitted
def quantize(x: jax.Array, *, out_qinfo: QuantInfo, to: str, axis: int) -> DeviceTensor:
    return float32_codes(widen(x), out_qinfo, element_type(to).storage, "half_even", axis)


@jitted
def dequantize(x: QArray, *, to: str, axis: int) -> jax.Array:
    """scale * (code - zero_point), computed in float32 and returned as `to`.

    Per-channel scales and zero points run along `axis`.
    """
    codes = lax.convert_element_type(x.values, np.float32)
    zero_point, scale = (
        spread(lax.convert_element_type(part, np.float32), x.shape, axis)
        for part in (x.qinfo.zero_point, x.qinfo.scale)
    )
    return lax.convert_element_type((codes - zero_point) * scale, element_type(to).storage)


@jitted
def requantize(x: QArray, *, out_qinfo: QuantInfo, to: str | None) -> DeviceTensor:
    return nearest_codes(real_values(x), out_qinfo, element_type(to or x.values.dtype).storage)


@jitted
def cast(x: jax.Array, *, to: str) -> jax.Array:
    """x in dtype `to`: to the nearest float, ties to even, or truncated to int32."""
    return lax.convert_element_type(x, element_type(to).storage)

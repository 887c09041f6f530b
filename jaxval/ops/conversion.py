"""Conversions between dtypes, and between real values and codes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.dtypes import E8M0, FLOAT32, element_type, float_format
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, has_blocks
from jaxval.ops.jitted import jitted
from jaxval.quant.affine import float32_codes, nearest_codes, read, real_values, spread
from jaxval.quant.narrow import exact, exponent_of, narrowed, nearest, power_of_two
from jaxval.quant.wide import with_64_bits


@jitted
def quantize(x: jax.Array, *, out_qinfo: QuantInfo, to: str, axis: int) -> DeviceTensor:
    return float32_codes(read(x, out_qinfo), out_qinfo, element_type(to).storage, "half_even", axis)


@jitted
def dequantize(x: QArray, *, to: str, axis: int) -> jax.Array:
    """scale * (code - zero_point), computed in float32 and returned as `to`.

    Per-channel scales and zero points run along `axis`.
    """
    if has_blocks(x):
        return narrowed(nearest(real_values(x), FLOAT32), to)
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
def cast(x: jax.Array, *, to: str, saturate: bool, round_mode: str) -> jax.Array:
    """x in dtype `to`: to the nearest float, ties to even, or truncated to an integer.

    As in ONNX, `saturate` is for float8, and `round_mode` ("up", "down" or "nearest") for E8M0.
    """
    if any(1 < element_type(each).bits <= 8 for each in (x.dtype, to)):
        return _narrow_cast(x, to, saturate, round_mode)
    return lax.convert_element_type(x, element_type(to).storage)


@with_64_bits
def _narrow_cast(x: jax.Array, to: str, saturate: bool, round_mode: str) -> jax.Array:
    real, target = exact(x), element_type(to)
    if target.is_integer and target.bits <= 8 and element_type(x.dtype).is_float:
        real = jnp.where((real > target.lowest - 1) & (real < target.highest + 1), real, 0)
    if not target.is_float:
        return (real.astype(np.int32) if target.is_integer else real).astype(target.storage)
    if to == E8M0:
        size = jnp.abs(real)
        below = power_of_two(exponent_of(size))
        goes_up = (
            size > below
            if round_mode == "up"
            else (size >= 1.5 * below) & (round_mode == "nearest")
        )
        real = jnp.where(jnp.isnan(size), size, jnp.where(goes_up, 2 * below, below))
        real = real if saturate else jnp.where(size < float_format(to).tiny, np.nan, real)
    return narrowed(real, to, saturate and target.bits <= 8)

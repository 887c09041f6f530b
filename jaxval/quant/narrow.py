"""Between float64 and any narrower float, inside `with_64_bits`.

XLA flushes float32's subnormals on the CPU, and its casts overflow in different ways on each
device. So these round in float64, where every value is normal, and move subnormals as bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxval.core.dtypes import FloatFormat, element_type, float_format
from jaxval.quant.wide import widen

_FRACTION_BITS, _BIAS = 52, 1023
_E8M0_BIAS, _E8M0_NAN = 127, 255


def exponent_of(real: jax.Array) -> jax.Array:
    """floor(log2|real|), which is -1023 for zero and 1024 for what is not finite."""
    return (lax.bitcast_convert_type(jnp.abs(real), np.int64) >> _FRACTION_BITS) - _BIAS


def power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + _BIAS) << _FRACTION_BITS, np.float64)


def unpacked(values: jax.Array) -> jax.Array:
    """In whole bytes. XLA on a GPU cannot compile some reductions that read packed values."""
    type = element_type(values.dtype)
    if type.bits >= 8 or values.dtype == bool:
        return values
    return lax.optimization_barrier(values.astype(np.float16 if type.is_float else np.int8))


def exact(x: ArrayLike) -> jax.Array:
    """Numbers of any dtype as float64, subnormals included."""
    x = jnp.asarray(x)
    format = element_type(x.dtype).format
    if format and not format.is_signed:
        bits = lax.bitcast_convert_type(x, np.uint8).astype(np.int64)
        return jnp.where(bits == _E8M0_NAN, np.nan, power_of_two(bits - _E8M0_BIAS))
    if not (format and format.flushable):
        return widen(unpacked(x))
    bits = lax.bitcast_convert_type(x, np.dtype(f"int{format.bits}"))
    size = bits & (2 ** (format.bits - 1) - 1)
    subnormal = widen(size) * jnp.where(bits < 0, -format.smallest, format.smallest)
    return jnp.where(size < 2 ** (format.precision - 1), subnormal, widen(x))


def nearest(real: jax.Array, format: FloatFormat) -> jax.Array:
    """Rounded to the precision of `format`, with ties to even. Nothing overflows."""
    exponent = jnp.clip(exponent_of(real), round(np.log2(format.tiny)), _BIAS - 1)
    place = exponent - (format.precision - 1)
    return jnp.rint(real * power_of_two(-place)) * power_of_two(place)


def clamped(real: jax.Array, low: float, high: float) -> jax.Array:
    """NaN stays on every device, and so does the sign of a zero."""
    return jnp.where(real < low, low, jnp.where(real > high, high, real))


def narrowed(real: jax.Array, dtype: str | np.dtype, saturate: bool = False) -> jax.Array:
    """The nearest values in `dtype`. Without a NaN it always saturates, and NaN becomes zero."""
    format, storage = float_format(dtype), element_type(dtype).storage
    real = nearest(real, format)
    if saturate or not format.has_nan:
        real = clamped(real, format.lowest, format.max)
    else:
        overflow = real * np.inf if format.has_infinity else np.nan
        real = jnp.where(jnp.abs(real) > format.max, overflow, real)
    if not format.is_signed:
        bits = jnp.where(jnp.isnan(real), _E8M0_NAN, exponent_of(real) + _E8M0_BIAS)
        return lax.bitcast_convert_type(bits.astype(np.uint8), storage)
    if not format.has_nan:
        return jnp.where(jnp.isnan(real), 0, real).astype(np.float32).astype(storage)
    unsigned, size = np.dtype(f"uint{format.bits}"), jnp.abs(real)
    bits = lax.bitcast_convert_type(real.astype(np.float32).astype(storage), unsigned)
    if format.flushable:
        steps = size / format.smallest + jnp.where(jnp.signbit(real), 2.0 ** (format.bits - 1), 0)
        bits = jnp.where(size < format.tiny, steps.astype(unsigned), bits)
    # Each device has a NaN of its own.
    bits = jnp.where(jnp.isnan(real), np.array(np.nan, storage).view(unsigned), bits)
    return lax.bitcast_convert_type(bits, storage)

"""Between real values and codes.

What `jaxval.quant` does not export works on float64, inside `with_64_bits`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.dtypes import code_type, element_type
from jaxval.core.errors import choose, require
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.quant.wide import round32, widen, with_64_bits

POLICIES = ("half_away", "half_even", "to_zero")
"""The values that `rounding` may take."""
# A few float64 roundings can leave an exact tie just short of itself; this puts it just past.
_TIE_NUDGE = 1 + 2.0**-50
# The float64 values around this one are the whole numbers, and their bits count up by one.
_WHOLE = np.float64(1.5 * 2**52)


def quantize(
    x: ArrayLike,
    qinfo: QuantInfo,
    dtype: DTypeLike = "qasymm8",
    *,
    rounding: str = "half_away",
    axis: int = -1,
) -> QArray:
    """The codes for `x`: clamp(round(float32(x / scale)) + zero_point), the same on every device.

    `rounding` is one of `POLICIES`. Infinities saturate, and NaN becomes the zero point.
    Per-channel scales and zero points run along `axis`.
    """
    storage = code_type(dtype).storage
    return QArray(_quantize(jnp.asarray(x), qinfo, storage, rounding, axis), qinfo)


def dequantize(x: QArray, *, axis: int = -1) -> jax.Array:
    """What the codes of `x` stand for: float32(scale * (code - zero_point)).

    Per-channel scales and zero points run along `axis`.
    """
    require(isinstance(x, QArray), f"x must be a QArray, got {type(x).__name__}")
    return _dequantize(x, axis)


def round_to_integer(x: jax.Array, rounding: str = "half_away") -> jax.Array:
    """`x` rounded to whole numbers, in its own dtype.

    `rounding` is `half_away` or `half_even` for the nearest one, with ties away from zero or to
    even, or `to_zero` to truncate.
    """
    if choose("rounding", rounding, POLICIES) == "to_zero":
        return jnp.trunc(x)
    if rounding == "half_even":
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


@jax.jit(static_argnums=(2, 3, 4))
@with_64_bits
def _quantize(
    x: jax.Array, qinfo: QuantInfo, storage: np.dtype, rounding: str, axis: int
) -> jax.Array:
    return float32_codes(widen(x), qinfo, storage, rounding, axis)


@jax.jit(static_argnums=1)
@with_64_bits
def _dequantize(x: QArray, axis: int) -> jax.Array:
    return float32_values(x, axis).astype(np.float32)


def scale_along(qinfo: QuantInfo, shape: tuple[int, ...], axis: int = -1) -> jax.Array:
    """The scale in float64, shaped to broadcast against a tensor of `shape`."""
    return spread(widen(qinfo.scale), shape, axis)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """A value for each channel, along `axis` of `shape`. A single one stays as it is."""
    if not vector.ndim:
        return vector
    require(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for shape {shape}")
    require(
        vector.shape[0] == shape[axis],
        f"scale has {vector.shape[0]} entries, but axis {axis} of shape {shape} has {shape[axis]}",
    )
    return lax.broadcast_in_dim(vector, shape, (axis % len(shape),))


def unpacked(values: jax.Array) -> jax.Array:
    """In whole bytes. XLA on a GPU cannot compile some reductions that read packed values."""
    if element_type(values.dtype).bits >= 8 or values.dtype == bool:
        return values
    return lax.optimization_barrier(values.astype(np.int8))


def centered(x: QArray, axis: int = -1) -> jax.Array:
    """The codes minus the zero point."""
    return lax.sub(widen(unpacked(x.values)), spread(widen(x.qinfo.zero_point), x.shape, axis))


def real_values(x: QArray, axis: int = -1) -> jax.Array:
    """What the codes stand for, exactly."""
    return lax.mul(centered(x, axis), scale_along(x.qinfo, x.shape, axis))


def float32_values(x: QArray, axis: int = -1) -> jax.Array:
    """What the codes stand for, as a float32 dequantization gives it."""
    return round32(real_values(x, axis))


def float32_steps(real: jax.Array, qinfo: QuantInfo, rounding: str, axis: int) -> jax.Array:
    """round(float32(real / scale))"""
    return round_to_integer(round32(lax.div(real, scale_along(qinfo, real.shape, axis))), rounding)


def float32_codes(
    real: jax.Array,
    qinfo: QuantInfo,
    storage: np.dtype,
    rounding: str = "half_away",
    axis: int = -1,
) -> jax.Array:
    """The codes that a float32 quantization gives."""
    zero_point = spread(widen(qinfo.zero_point), real.shape, axis)
    return saturate(float32_steps(real, qinfo, rounding, axis), zero_point, storage)


def nearest_codes(real: jax.Array, qinfo: QuantInfo, storage: np.dtype) -> jax.Array:
    """The codes nearest to `real`, rounded once, ties away from zero."""
    steps = lax.mul(real, lax.div(_TIE_NUDGE, widen(qinfo.scale)))
    return saturate(steps, qinfo.zero_point, storage)


def saturate(steps: jax.Array, zero_point: ArrayLike, storage: np.dtype) -> jax.Array:
    """The codes nearest to so many steps from the zero point. NaN counts as no steps.

    An addition rounds, and the rest is done on its bits. On a GPU, clamping and converting a
    float64 takes three times the instructions, and `lax.round` does not fuse with a reduction.
    """
    steps = lax.select(lax.eq(steps, steps), steps, lax.full_like(steps, 0))
    bits = lax.bitcast_convert_type(lax.add(steps, lax.add(widen(zero_point), _WHOLE)), np.int64)
    origin, (low, high) = _WHOLE.view(np.int64), element_type(storage).integer_range
    codes = lax.sub(lax.clamp(origin + low, bits, origin + high), origin)
    return lax.convert_element_type(codes, storage)

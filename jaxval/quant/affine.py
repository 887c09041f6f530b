"""Between real values and codes.

What `jaxval.quant` does not export works on float64, inside `with_64_bits`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.block_formats import Block, extents
from jaxval.core.dtypes import FLOAT32, ElementType, block_code_type, code_type, element_type
from jaxval.core.errors import choose, require
from jaxval.core.quantized import BlockInfo, QArray, QuantInfo, has_blocks
from jaxval.quant.narrow import exact, narrowed, nearest, unpacked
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
    Per-channel scales and zero points run along `axis`. Under a `BlockInfo`, `dtype` may be a
    narrower integer or a float, whose ties always go to even.
    """
    storage = codes_under(qinfo, dtype).storage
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
    return float32_codes(read(x, qinfo), qinfo, storage, rounding, axis)


@jax.jit(static_argnums=1)
@with_64_bits
def _dequantize(x: QArray, axis: int) -> jax.Array:
    if has_blocks(x):
        return narrowed(real_values(x), FLOAT32.name)
    return float32_values(x, axis).astype(np.float32)


def codes_under(qinfo: QuantInfo, dtype: DTypeLike) -> ElementType:
    return block_code_type(dtype) if isinstance(qinfo, BlockInfo) else code_type(dtype)


def read(x: jax.Array, qinfo: QuantInfo) -> jax.Array:
    """`x` in float64. Only a block's scale can be so small that subnormals matter."""
    return exact(x) if isinstance(qinfo, BlockInfo) else widen(x)


def scale_along(qinfo: QuantInfo, shape: tuple[int, ...], axis: int = -1) -> jax.Array:
    """The scale in float64, shaped to broadcast against a tensor of `shape`."""
    if not isinstance(qinfo, BlockInfo):
        return spread(widen(qinfo.scale), shape, axis)
    scale = exact(qinfo.scale)
    if qinfo.tensor_scale is not None:
        scale = nearest(scale * exact(qinfo.tensor_scale), FLOAT32)
    return placed(scale, qinfo, shape, axis)


def zero_point_along(qinfo: QuantInfo, shape: tuple[int, ...], axis: int = -1) -> jax.Array:
    """The same for the zero point."""
    return placed(widen(unpacked(jnp.asarray(qinfo.zero_point))), qinfo, shape, axis)


def placed(part: jax.Array, qinfo: QuantInfo, shape: tuple[int, ...], axis: int) -> jax.Array:
    """A value for each scale of `qinfo`, at the elements that have that scale."""
    if not isinstance(qinfo, BlockInfo):
        return spread(part, shape, axis)
    qinfo.check(shape)
    return over_blocks(part, qinfo.block, shape)


def over_blocks(part: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    part = part.reshape(extents(part.shape, len(shape)))
    for axis, extent in enumerate(extents(block, len(shape))):
        if extent > 1 and part.shape[axis] > 1:
            part = lax.slice_in_dim(jnp.repeat(part, extent, axis), 0, shape[axis], axis=axis)
    return jnp.broadcast_to(part, shape)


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


def centered(x: QArray, axis: int = -1) -> jax.Array:
    """The codes minus the zero point."""
    return lax.sub(widen(unpacked(x.values)), zero_point_along(x.qinfo, x.shape, axis))


def real_values(x: QArray, axis: int = -1) -> jax.Array:
    """What the codes stand for, exactly."""
    return lax.mul(centered(x, axis), scale_along(x.qinfo, x.shape, axis))


def float32_values(x: QArray, axis: int = -1) -> jax.Array:
    """What the codes stand for, as a float32 dequantization gives it."""
    return round32(real_values(x, axis))


def float32_steps(
    real: jax.Array, qinfo: QuantInfo, storage: np.dtype, rounding: str, axis: int
) -> jax.Array:
    """round(float32(real / scale)): how far the code lies from the zero point, if it can."""
    if format := element_type(storage).format:
        return nearest(_float_codes(real, qinfo), format) - zero_point_along(qinfo, real.shape)
    return round_to_integer(round32(lax.div(real, scale_along(qinfo, real.shape, axis))), rounding)


def _float_codes(real: jax.Array, qinfo: QuantInfo) -> jax.Array:
    """In float32, not yet rounded to their type. Adding a zero would lose the sign of -0."""
    steps = round32(lax.div(real, scale_along(qinfo, real.shape)))
    zero_point = zero_point_along(qinfo, real.shape)
    return jnp.where(zero_point == 0, steps, round32(steps + zero_point))


def float32_codes(
    real: jax.Array,
    qinfo: QuantInfo,
    storage: np.dtype,
    rounding: str = "half_away",
    axis: int = -1,
) -> jax.Array:
    """The codes that a float32 quantization gives."""
    if element_type(storage).is_float:
        return narrowed(_float_codes(real, qinfo), storage, saturate=True)
    zero_point = zero_point_along(qinfo, real.shape, axis)
    return saturate(float32_steps(real, qinfo, storage, rounding, axis), zero_point, storage)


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

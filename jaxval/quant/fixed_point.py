"""Requantization of int32 accumulators as the named arithmetics do it, most in fixed point."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.dtypes import code_type, element_type
from jaxval.core.errors import UsageError, choose, require
from jaxval.quant.affine import round_to_integer, saturate
from jaxval.quant.wide import round32, widen, with_64_bits

_ARITHMETICS = ("acl", "acl-opencl", "acl-2023", "litert", "onnxruntime", "single-rounding")
_INT32 = element_type("int32").integer_range


def split_multiplier(multiplier: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """A positive multiplier in fixed point, as int32 (mantissa, exponent).

    mantissa * 2^(exponent - 31) is the nearest to it with 2^30 <= mantissa < 2^31, as in LiteRT.
    A Python float counts with all its 53 bits. ACL splits a float32, so pass one to get its parts.
    """
    with jax.enable_x64(True):
        wide = _checked_multiplier(multiplier)
        # A subnormal has no leading bit until NumPy has normalized it.
        fraction, shift = np.frexp(wide) if isinstance(wide, np.ndarray) else (wide, 0)
        mantissa, exponent = split_wide_multiplier(jnp.asarray(fraction))
        return mantissa.astype(np.int32), (exponent + shift).astype(np.int32)


def _checked_multiplier(multiplier: ArrayLike) -> jax.Array | np.ndarray:
    """In float64, inside `with_64_bits`. It is in NumPy unless it is traced."""
    if isinstance(multiplier, jax.core.Tracer):
        return widen(multiplier)
    try:
        values = np.asarray(multiplier).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise UsageError(f"multiplier must be numbers, got {multiplier!r}") from None
    is_valid = np.isfinite(values) & (values > 0)
    require(is_valid.all(), f"multiplier must be positive and finite, got {multiplier!r}")
    return values


def split_wide_multiplier(multiplier: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The parts of a float64, as int64, inside `with_64_bits`. Its mantissa is rounded half up."""
    # Of 52 stored bits, 30 stay. A carry out of them lands in the exponent, as it should.
    bits = (lax.bitcast_convert_type(multiplier, np.int64) + 2**21) >> 22
    return (bits & (2**30 - 1)) | 2**30, (bits >> 30) - 1022


def requantize(
    accumulator: ArrayLike,
    multiplier: ArrayLike,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = "qasymm8",
    *,
    arithmetic: str = "acl",
) -> jax.Array:
    """The codes of `accumulator * multiplier + zero_point`, bit for bit as `arithmetic` has them.

    `arithmetic` is `acl`, `acl-2023`, `acl-opencl`, `onnxruntime`, `litert` for the scheme of
    LiteRT's convolutions, or `single-rounding` for TOSA's. `multiplier` broadcasts against the
    int32 `accumulator`. All but the last two round it to float32.
    """
    accumulator = jnp.asarray(accumulator)
    require(accumulator.dtype == np.int32, f"accumulator must be int32, got {accumulator.dtype}")
    storage = code_type(dtype).storage
    scheme = choose("arithmetic", arithmetic, _ARITHMETICS)
    with jax.enable_x64(True):
        return _requantize(
            accumulator, _checked_multiplier(multiplier), zero_point, storage, scheme
        )


@jax.jit(static_argnums=(3, 4))
@with_64_bits
def _requantize(
    total: jax.Array, multiplier: jax.Array, zero_point: ArrayLike, storage: np.dtype, scheme: str
) -> jax.Array:
    if scheme == "onnxruntime":
        return saturate(float32_product(total, multiplier), zero_point, storage)
    mantissa, exponent = split_wide_multiplier(
        round32(multiplier) if scheme.startswith("acl") else multiplier
    )
    steps = fixed_point_steps(total, mantissa, exponent, scheme)
    return saturate(widen(steps), zero_point, storage)


def wrap32(total: jax.Array) -> jax.Array:
    """An exact sum as an int32 accumulator leaves it: its low 32 bits, signed, as int64."""
    return ((total.astype(np.int64) + 2**31) & (2**32 - 1)) - 2**31


def rounding_shift(product: jax.Array, shift: jax.Array) -> jax.Array:
    """An int64 of up to 62 bits over 2^shift, rounded half up."""
    # Past these limits the code saturates, or is the zero point, whatever the exact shift.
    shift = jnp.clip(shift, 1, 63)
    return (product + (1 << (shift - 1))) >> shift


def float32_product(integers: jax.Array, multiplier: jax.Array) -> jax.Array:
    """The product of the two as float32, to the nearest whole number, ties to even."""
    return round_to_integer(round32(round32(widen(integers)) * round32(multiplier)), "half_even")


def fixed_point_steps(
    integers: jax.Array, mantissa: jax.Array, exponent: jax.Array, arithmetic: str
) -> jax.Array:
    """integers * mantissa * 2^(exponent - 31), as int64."""
    if arithmetic == "single-rounding":
        product = jnp.clip(integers.astype(np.int64), *_INT32) * mantissa
        return rounding_shift(product, 31 - exponent)
    # Past these limits the code saturates, or is the zero point, whatever the exact shift.
    left, right = jnp.clip(exponent, 0, 31), jnp.clip(-exponent, 0, 40)
    # The first clamp keeps the shift within int64.
    shifted = jnp.clip(jnp.clip(integers.astype(np.int64), *_INT32) << left, *_INT32)
    product, half = shifted * mantissa, (1 << right) >> 1
    if arithmetic in ("acl", "acl-opencl"):
        return ((product >> 31) + half) >> right
    # The others round the product too, where those truncate it.
    high = (product + 2**30) >> 31
    return jnp.sign(high) * ((jnp.abs(high) + half) >> right)

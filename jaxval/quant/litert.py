"""The codes of LiteRT's reference kernels, inside `with_64_bits`.

A `total` is a sum of codes, or of their products, after the zero points are taken off.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxval.core.activations import Activation, clamp_limits
from jaxval.core.quantized import QArray, QuantInfo, type_of
from jaxval.quant.affine import centered, float32_codes, round_to_integer, saturate
from jaxval.quant.fixed_point import (
    fixed_point_steps,
    rounding_shift,
    split_wide_multiplier,
    wrap32,
)
from jaxval.quant.wide import divide64, widen

ARITHMETICS = ("litert", "single-rounding")
"""The second is that of a build with TFLITE_SINGLE_ROUNDING, and of TOSA."""
# An addition brings its operands to a common scale with so many bits of fraction.
_FRACTION_BITS = {8: 20, 16: 15}


def multiplier(scale: ArrayLike, other_scale: ArrayLike, out: QuantInfo) -> jax.Array:
    return divide64(widen(scale) * widen(other_scale), widen(out.scale))


def rescale(
    total: jax.Array, factor: jax.Array, out: QuantInfo, storage: np.dtype, arithmetic: str
) -> jax.Array:
    return saturate(widen(_times(total, factor, arithmetic)), out.zero_point, storage)


def rescale_wide(
    total: jax.Array, factor: jax.Array, out: QuantInfo, storage: np.dtype
) -> jax.Array:
    """A 48-bit sum leaves room in int64 for 15 bits of the mantissa."""
    mantissa, exponent = split_wide_multiplier(factor)
    short = jnp.where(exponent < -31, 0, jnp.minimum((mantissa + 2**15) >> 16, 2**15 - 1))
    steps = rounding_shift(jnp.clip(total, -(2**47), 2**47) * short, 15 - exponent)
    # LiteRT cuts the result to an int32, and does not define a shift below 1.
    steps = jnp.where(exponent < 15, wrap32(steps), steps)
    return saturate(widen(steps), out.zero_point, storage)


def rescale_once(
    total: jax.Array, factor: jax.Array, out: QuantInfo, storage: np.dtype
) -> jax.Array:
    """The fully connected kernels multiply in float64, not in fixed point."""
    # The barrier keeps the product from being fused into the addition that rounds it.
    steps = lax.optimization_barrier(widen(total) * factor)
    return saturate(round_to_integer(steps), out.zero_point, storage)


def activated(codes: jax.Array, activation: Activation, out: QuantInfo) -> jax.Array:
    limits = float32_codes(jnp.array(clamp_limits(activation), np.float64), out, codes.dtype)
    return lax.clamp(limits[0], codes, limits[1])


def add(x: QArray, y: QArray, out: QuantInfo, arithmetic: str) -> jax.Array:
    bits = _FRACTION_BITS[type_of(x).bits]
    common = 2 * lax.max(widen(x.qinfo.scale), widen(y.qinfo.scale))
    a, b = (
        _times(centered(each) * 2**bits, divide64(widen(each.qinfo.scale), common), arithmetic)
        for each in (x, y)
    )
    return rescale(a + b, multiplier(common, 2.0**-bits, out), out, x.values.dtype, arithmetic)


def mul(x: QArray, y: QArray, out: QuantInfo, arithmetic: str) -> jax.Array:
    factor = multiplier(x.qinfo.scale, y.qinfo.scale, out)
    return rescale(centered(x) * centered(y), factor, out, x.values.dtype, arithmetic)


def mean(total: jax.Array, count: int, x: QArray, out: QuantInfo) -> jax.Array:
    """The division is folded into the fixed-point multiplier, which it truncates."""
    terms = lax.convert_element_type(count, np.int64)
    mantissa, exponent = split_wide_multiplier(multiplier(x.qinfo.scale, 1.0, out))
    shift = jnp.clip(31 + exponent, 0, 63 - lax.clz(terms))
    mantissa, exponent = (mantissa << shift) // terms, exponent - shift
    steps = fixed_point_steps(wrap32(total), mantissa, exponent, "litert")
    return saturate(widen(steps), out.zero_point, x.values.dtype)


def average(total: jax.Array, count: jax.Array, x: QArray) -> jax.Array:
    """Pooling divides the sum of the raw codes, in integers, with ties away from code 0."""
    raw = wrap32(total + count * widen(x.qinfo.zero_point))
    count = count.astype(np.int64)
    codes = jnp.sign(raw) * ((jnp.abs(raw) + count // 2) // count)
    return saturate(widen(codes), 0, x.values.dtype)


def _times(integers: jax.Array, multiplier: jax.Array, arithmetic: str) -> jax.Array:
    return fixed_point_steps(integers, *split_wide_multiplier(multiplier), arithmetic)

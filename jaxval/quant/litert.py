"""The codes of LiteRT's reference kernels, inside `with_64_bits`. Sums are from the zero point."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.activations import Activation, clamp_limits
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.quant.affine import centered, float32_codes, saturate
from jaxval.quant.fixed_point import fixed_point_steps, split_wide_multiplier
from jaxval.quant.rounding import round_to_integer
from jaxval.quant.wide import divide64, widen

# An addition brings its operands to a common scale with so many bits of fraction.
_FRACTION_BITS = 20


def multiplier(scale: Any, other_scale: Any, out: QuantInfo) -> jax.Array:
    return divide64(widen(scale) * widen(other_scale), widen(out.scale))


def convolved(total: jax.Array, multiplier: jax.Array, out: QuantInfo, storage: Any) -> jax.Array:
    return saturate(widen(_times(total, multiplier)), out.zero_point, storage)


def connected(total: jax.Array, multiplier: jax.Array, out: QuantInfo, storage: Any) -> jax.Array:
    """A fully connected layer has no fixed point."""
    # The barrier keeps the product from being fused into the addition that rounds it.
    steps = lax.optimization_barrier(widen(total) * multiplier)
    return saturate(round_to_integer(steps), out.zero_point, storage)


def activated(codes: jax.Array, activation: Activation, out: QuantInfo) -> jax.Array:
    limits = float32_codes(jnp.array(clamp_limits(activation), np.float64), out, codes.dtype)
    return lax.clamp(limits[0], codes, limits[1])


def add(x: QArray, y: QArray, out: QuantInfo) -> jax.Array:
    common = 2 * lax.max(widen(x.qinfo.scale), widen(y.qinfo.scale))
    a, b = (
        _times(centered(each) * 2**_FRACTION_BITS, divide64(widen(each.qinfo.scale), common))
        for each in (x, y)
    )
    return convolved(a + b, multiplier(common, 2.0**-_FRACTION_BITS, out), out, x.values.dtype)


def mul(x: QArray, y: QArray, out: QuantInfo) -> jax.Array:
    factor = multiplier(x.qinfo.scale, y.qinfo.scale, out)
    return convolved(centered(x) * centered(y), factor, out, x.values.dtype)


def mean(total: jax.Array, count: Any, x: QArray, out: QuantInfo) -> jax.Array:
    count = lax.convert_element_type(count, np.int64)
    mantissa, exponent = split_wide_multiplier(multiplier(x.qinfo.scale, 1.0, out))
    shift = jnp.clip(31 + exponent, 0, 63 - lax.clz(count))
    steps = fixed_point_steps(total, (mantissa << shift) // count, exponent - shift, "litert")
    return saturate(widen(steps), out.zero_point, x.values.dtype)


def average(total: jax.Array, count: jax.Array, x: QArray) -> jax.Array:
    """Of raw codes, in integers."""
    raw, count = (
        (total + count * widen(x.qinfo.zero_point)).astype(np.int64),
        count.astype(np.int64),
    )
    codes = jnp.sign(raw) * ((jnp.abs(raw) + count // 2) // count)
    return saturate(widen(codes), 0, x.values.dtype)


def _times(integers: jax.Array, multiplier: jax.Array) -> jax.Array:
    return fixed_point_steps(integers, *split_wide_multiplier(multiplier), "litert")

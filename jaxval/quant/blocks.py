"""Quantization under scales that come from the blocks of the tensor itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import parse_int
from jaxval.core.block_formats import (
    TENSOR_SCALES,
    Block,
    BlockFormat,
    block_format,
    extents,
    parse_tensor_scale,
    scale_shape,
)
from jaxval.core.dtypes import FLOAT32, FLOATS, ElementType, block_code_type, float_format
from jaxval.core.errors import require
from jaxval.core.quantized import BlockInfo, QArray
from jaxval.quant.affine import dequantize, over_blocks
from jaxval.quant.narrow import clamped, exact, exponent_of, narrowed, power_of_two
from jaxval.quant.wide import round32, with_64_bits

_WIDEST_EXPONENT = 127


def quantize_blocks(
    x: ArrayLike,
    *,
    format: str,
    axis: int = -1,
    rule: str = "floor",
    tensor_scale: ArrayLike | None = None,
) -> QArray:
    """`x` in a block format, as `ops.quantize_blocks` gives it. `tensor_scale` may be traced."""
    x, named = _floats(x), block_format(format)
    named.check(rule, tensor_scale is not None)
    if not (tensor_scale is None or isinstance(tensor_scale, jax.core.Tracer)):
        tensor_scale = np.float32(parse_tensor_scale("tensor_scale", tensor_scale))
    require(not np.ndim(tensor_scale), "tensor_scale must be one number")  # type: ignore[arg-type]
    block = named.block(x.shape, parse_int()("axis", axis))
    return _quantize_blocks(*lax.stop_gradient((x, tensor_scale)), named, block, rule)


def fake_quant_blocks(
    x: ArrayLike,
    *,
    format: str,
    axis: int = -1,
    rule: str = "floor",
    tensor_scale: ArrayLike | None = None,
) -> jax.Array:
    """dequantize(quantize_blocks(x)), in the dtype of `x`.

    The gradient passes straight through to `x`, also where an element saturates, since the scales
    follow `x`. They get none.
    """
    x = _floats(x)
    codes = quantize_blocks(x, format=format, axis=axis, rule=rule, tensor_scale=tensor_scale)
    return in_place_of(x, _stored_as(dequantize(codes), x.dtype))


def fit_groups(
    x: ArrayLike,
    dtype: DTypeLike = "uint4",
    *,
    group_size: int = 128,
    axis: int = -1,
    symmetric: bool = False,
) -> BlockInfo:
    """For each group along `axis`, the scale and zero point under which integer codes span it.

    The span reaches from the least value to the greatest, and holds zero. If it is `symmetric`,
    zero is in its middle. No gradient passes back to `x`.
    """
    x, codes = _floats(x), block_code_type(dtype)
    require(not codes.is_float, f"dtype must be an integer type, got {codes.name}")
    require(-x.ndim <= axis < x.ndim, f"axis {axis} is out of range for shape {x.shape}")
    block = (parse_int(1)("group_size", group_size), *(1,) * (x.ndim - 1 - axis % x.ndim))
    return _fit_groups(lax.stop_gradient(x), codes, block, symmetric)


def _floats(x: ArrayLike) -> jax.Array:
    require(not isinstance(x, QArray), "x must be a float array, got a QArray")
    x = jnp.asarray(x)
    require(x.dtype.name in FLOATS, f"x must have dtype {', '.join(FLOATS)}, got {x.dtype}")
    return x


@jax.custom_jvp
def in_place_of(x: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the gradient of `x`. Adding their difference to `x` would round."""
    return value


in_place_of.defjvp(lambda primals, tangents: (in_place_of(*primals), tangents[0]))


@jax.jit(static_argnums=1)
@with_64_bits
def _stored_as(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return narrowed(exact(x), dtype)


def _largest(sizes: jax.Array, block: Block) -> jax.Array:
    """Of each block. As integers, since a float maximum loses NaN on some devices."""
    pairs = list(zip(scale_shape(sizes.shape, block), extents(block, sizes.ndim)))
    bits = lax.bitcast_convert_type(jnp.abs(sizes), np.int64)
    bits = jnp.pad(bits, [(0, n * extent - size) for (n, extent), size in zip(pairs, bits.shape)])
    tiles = bits.reshape([size for pair in pairs for size in pair])
    return lax.bitcast_convert_type(tiles.max(tuple(range(1, tiles.ndim, 2))), np.float64)


@jax.jit(static_argnums=(2, 3, 4))
@with_64_bits
def _quantize_blocks(
    x: jax.Array, tensor_scale: jax.Array | None, format: BlockFormat, block: Block, rule: str
) -> QArray:
    real, top = exact(x), format.elements.max
    largest = _largest(real, block)
    spread = functools.partial(over_blocks, block=block, shape=x.shape)
    if format.takes_tensor_scale:
        outer = exact(1.0 if tensor_scale is None else tensor_scale)
        outer, limits = round32(clamped(outer, *TENSOR_SCALES)), float_format(format.scale)
        wanted = clamped(round32(round32(largest / top) / outer), limits.tiny, limits.max)
        scale = narrowed(wanted, format.scale)
        quotients = real * spread(round32(round32(1 / outer) / exact(scale)))
        tensor_scale = None if tensor_scale is None else outer.astype(np.float32)
    else:
        wanted = clamped(round32(largest / top), FLOAT32.tiny, np.inf)
        wanted = _power_for(largest, top, rule) if format.has_rules else wanted
        scale, quotients = narrowed(wanted, format.scale), real / spread(wanted)
    quotients = jnp.where(jnp.isnan(quotients), 0, round32(quotients))
    values = narrowed(quotients, format.element, saturate=True)
    return QArray(values, BlockInfo(scale, block=block, tensor_scale=tensor_scale))


def _power_for(largest: jax.Array, top: float, rule: str) -> jax.Array:
    # An infinity counts as 2^128, which is what the exponent bits of a float32 say.
    exponent = jnp.clip(exponent_of(largest), -2 * _WIDEST_EXPONENT, _WIDEST_EXPONENT + 1)
    exponent -= int(np.log2(top))
    if rule == "rceil":
        exponent += largest > top * power_of_two(exponent)
        exponent = jnp.where(jnp.isinf(largest), _WIDEST_EXPONENT, exponent)
    power = power_of_two(jnp.clip(exponent, -_WIDEST_EXPONENT, _WIDEST_EXPONENT))
    return jnp.where(jnp.isnan(largest), np.nan, power)


@jax.jit(static_argnums=(1, 2, 3))
@with_64_bits
def _fit_groups(x: jax.Array, codes: ElementType, block: Block, symmetric: bool) -> BlockInfo:
    real, (low, high) = exact(x), codes.integer_range
    if symmetric:
        span = 2 * _largest(real, block)
    else:
        below, above = (_largest(jnp.where(side, 0, real), block) for side in (real > 0, real < 0))
        span = round32(below + above)
    scale = clamped(round32(span / (high - low)), FLOAT32.tiny, np.inf)
    if symmetric:
        return BlockInfo(scale.astype(np.float32), (low + high + 1) // 2, block=block)
    steps = jnp.nan_to_num(jnp.rint(round32(below / scale)))
    zero_point = jnp.clip(low + steps, low, high).astype(np.int32)
    return BlockInfo(scale.astype(np.float32), zero_point, block=block)

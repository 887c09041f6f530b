"""Formats with a scale for each block, and the products that take those scales as inputs."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import quant
from jaxval.core.attributes import AttrValue
from jaxval.core.block_formats import operand_formats
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import BlockInfo, QArray
from jaxval.ops.jitted import jitted
from jaxval.ops.linear import block_products
from jaxval.quant.wide import with_64_bits


@jitted
def quantize_blocks(x: jax.Array, **attrs: AttrValue) -> QArray:
    return quant.quantize_blocks(x, **attrs)


@jitted
@with_64_bits
def scaled_matmul(
    a: jax.Array,
    b: jax.Array,
    a_scale: jax.Array,
    b_scale: jax.Array,
    *,
    format: str,
    to: str,
    alpha: float,
) -> jax.Array:
    left, right = (
        QArray(values, BlockInfo(scale, block=named.block(values.shape, -1)))
        for values, scale, named in zip((a, b), (a_scale, b_scale), operand_formats(format))
    )
    total = block_products(left, right, transpose_a=False, transpose_b=True, alpha=alpha)
    return total.astype(element_type(to).storage)


@jitted
@with_64_bits
def weight_only_matmul(
    x: jax.Array,
    w: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None = None,
    *,
    bits: int,
    group_size: int,
    mixed_precision: bool,
) -> jax.Array:
    fields = w[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    codes = jnp.reshape(fields, (len(w), w.shape[1] * 8 // bits))[:, : x.shape[-1]]
    zero = 2 ** (bits - 1) if zero_point is None else zero_point
    weights = QArray(codes, BlockInfo(scale, zero, block=(group_size,)))
    return block_products(x, weights, transpose_a=False, transpose_b=True).astype(x.dtype)

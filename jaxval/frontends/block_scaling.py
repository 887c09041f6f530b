"""JAX's products of block-scaled operands, written with the primitives that they stand for."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxval.core.dtypes import BFLOAT16, element_type


def _scaled_dot(
    lhs: Array,
    rhs: Array,
    lhs_scale: Array,
    rhs_scale: Array,
    *,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    preferred_element_type: np.dtype,
) -> Array:
    scaled = map(_scaled, (lhs, rhs), (lhs_scale, rhs_scale), [np.dtype(jnp.bfloat16)] * 2)
    return _product(list(scaled), dimension_numbers, preferred_element_type)


def _scaled_matmul(
    lhs: Array, rhs: Array, lhs_scale: Array, rhs_scale: Array, *, preferred_element_type: np.dtype
) -> Array:
    scaled = map(_scaled, (lhs, rhs), (lhs_scale, rhs_scale), [preferred_element_type] * 2)
    return _product(list(scaled), (((2,), (2,)), ((0,), (0,))), preferred_element_type)


def _product(
    operands: Sequence[Array], dimensions: jax.lax.DotDimensionNumbers, dtype: np.dtype
) -> Array:
    common = jnp.result_type(*operands)
    lhs, rhs = (x.astype(common) for x in operands)
    return jax.lax.dot_general(lhs, rhs, dimensions, preferred_element_type=dtype)


def _scaled(x: Array, scale: Array, dtype: np.dtype) -> Array:
    """`x` times the scale of its block, which JAX computes in `dtype`."""
    if dtype == jnp.bfloat16 and _product_bits(x.dtype, scale.dtype) <= BFLOAT16.precision:
        dtype = np.dtype(np.float32)  # a bfloat16 step would allow a rounding that never happens
    scale = scale.astype(dtype)
    for axis, (size, blocks) in enumerate(zip(x.shape, scale.shape)):
        if size != blocks:
            scale = jnp.repeat(scale, size // blocks, axis)
    return x.astype(dtype) * scale


def _product_bits(*dtypes: np.dtype) -> int:
    """Of the mantissa of a product. A power of two adds none."""
    bits = (x.format.precision if x.format else x.bits for x in map(element_type, dtypes))
    return sum(count for count in bits if count > 1)


EXPANSIONS: dict[str, Callable[..., Array]] = {
    "scaled_dot": _scaled_dot,
    "scaled_matmul_wrapper": _scaled_matmul,
}
"""Each takes the operands and the parameters of its primitive, and fails on any that is new."""

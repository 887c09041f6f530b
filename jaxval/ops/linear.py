"""Matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.attributes import AttrValue
from jaxval.core.quantized import (
    DeviceTensor,
    QArray,
    QuantInfo,
    has_blocks,
    type_of,
    values_of,
    with_values,
)
from jaxval.ops.jitted import jitted
from jaxval.ops.products import (
    EXACT_SUM,
    LARGEST_CODE,
    by_bytes,
    finish,
    full_precision,
    signed_codes,
    sum_type,
)
from jaxval.ops.values import float_accumulator
from jaxval.quant.affine import real_values
from jaxval.quant.blocks import in_place_of
from jaxval.quant.wide import widen

# So many products of two int8 values sum exactly in float32, and fewer than so many in int32.
_EXACT_TERMS, _INT32_TERMS = EXACT_SUM // LARGEST_CODE**2, 2**31 // LARGEST_CODE**2


@jitted
def matmul(
    a: DeviceTensor,
    b: DeviceTensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> DeviceTensor:
    if has_blocks(b):
        total = block_products(a, b, transpose_a, transpose_b)
        return total if isinstance(a, QArray) else total.astype(a.dtype)
    a, b = _transposed(a) if transpose_a else a, _transposed(b) if transpose_b else b
    if type_of(a).is_float and type_of(a).bits <= 8:
        return _float8_sums(values_of(a), values_of(b), mixed_precision)
    return finish(_sums(a, b, mixed_precision), (a, b, None), -1, None, out_qinfo, arithmetic)


@jitted
def fully_connected(
    x: DeviceTensor, w: DeviceTensor, bias: jax.Array | None = None, **attrs: AttrValue
) -> DeviceTensor:
    total = _sums(x, _transposed(w), attrs.pop("mixed_precision"))
    return finish(total, (x, w, bias), -1, is_fully_connected=True, **attrs)


@jitted
def integer_matmul(a: QArray, b: QArray, *, transpose_a: bool, transpose_b: bool) -> jax.Array:
    left, right = _transposed(a) if transpose_a else a, _transposed(b) if transpose_b else b
    return _sums(left, right, mixed_precision=True).astype(np.int32)


def block_products(
    a: DeviceTensor, b: DeviceTensor, transpose_a: bool, transpose_b: bool, alpha: float = 1.0
) -> jax.Array:
    """alpha * a @ b as float32, summed in float64, where no scaled code overflows or vanishes."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        return (jnp.matmul(a, b, precision="highest") * np.float32(alpha)).astype(np.float32)

    left, right = (
        real_values(x) if isinstance(x, QArray) else widen(x) for x in lax.stop_gradient((a, b))
    )
    if isinstance(a, QArray):
        return product(left, right)
    # The backward pass is traced later, when 64-bit types are off again.
    return in_place_of(
        product(a.astype(np.float32), right.astype(np.float32)), product(left, right)
    )


def _transposed(x: DeviceTensor) -> DeviceTensor:
    return with_values(x, jnp.swapaxes(values_of(x), -1, -2))


def _sums(a: DeviceTensor, b: DeviceTensor, mixed_precision: bool) -> jax.Array:
    if isinstance(a, QArray) and isinstance(b, QArray):
        return by_bytes(_code_sums, a, b)
    a, b = values_of(a), values_of(b)
    accumulator = float_accumulator(a.dtype, mixed_precision)
    is_row, is_column = a.shape[-2:-1] in ((), (1,)), b.ndim == 1 or b.shape[-1] == 1
    if accumulator != a.dtype and (is_row or is_column):
        # XLA makes this a plain reduction, and on the GPU rounds each product to the half type.
        a, b = a.astype(accumulator), b.astype(accumulator)
        a, b = (lax.optimization_barrier(a), b) if is_row else (a, lax.optimization_barrier(b))
    return jnp.matmul(a, b, precision=full_precision(a.dtype), preferred_element_type=accumulator)


def _float8_sums(a: jax.Array, b: jax.Array, mixed_precision: bool) -> jax.Array:
    if mixed_precision:
        # FP8 tensor cores keep fewer bits than float32, and XLA sees through a bare conversion.
        a, b = lax.optimization_barrier((a.astype(np.float16), b.astype(np.float16)))
    return jnp.matmul(a, b, preferred_element_type=np.float32)


def _code_sums(a: QArray, b: QArray) -> jax.Array:
    """Σ (a - za)(b - zb). The terms of the expansion may wrap, but cancel if the result fits."""
    (a_codes, a_zero), (b_codes, b_zero) = signed_codes(a), signed_codes(b)
    are_matrices = a.ndim > 1 and b.ndim > 1
    a_zero = a_zero[:, None] if a_zero.ndim and are_matrices else a_zero
    accumulator = sum_type(a.shape[-1])
    rows = jnp.sum(a_codes, -1, accumulator, keepdims=are_matrices)
    columns = jnp.sum(
        b_codes.astype(np.int32) - b_zero, -min(b.ndim, 2), accumulator, keepdims=are_matrices
    )
    products = _int8_products(a_codes, b_codes)
    return products - b_zero * rows - a_zero * columns


def _int8_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """a @ b in integers.

    On an H100, XLA's own int8 product doubles a sum that is shorter than 256 terms, or no multiple
    of 16. Those go through float32, in pieces that are short enough to be exact.
    """
    terms = a.shape[-1]
    is_known = isinstance(terms, int)
    if is_known and 256 <= terms < _INT32_TERMS and terms % 16 == 0:
        return jnp.matmul(a, b, preferred_element_type=np.int32)
    if is_known and terms <= _EXACT_TERMS:
        a, b = lax.optimization_barrier((a.astype(np.float32), b.astype(np.float32)))
        return jnp.matmul(a, b).astype(np.int32)
    pieces = (terms + _EXACT_TERMS - 1) // _EXACT_TERMS
    rows, columns = a if a.ndim > 1 else a[None], b.swapaxes(-1, -2) if b.ndim > 1 else b[None]

    def in_pieces(x: jax.Array) -> jax.Array:
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, pieces * _EXACT_TERMS - terms, 0)]
        padded = lax.pad(x, np.int8(0), widths).astype(np.float32)
        return lax.optimization_barrier(padded.reshape(*x.shape[:-1], pieces, _EXACT_TERMS))

    sums = jnp.einsum("...mpk,...npk->...pmn", in_pieces(rows), in_pieces(columns))
    total = jnp.sum(sums.astype(np.int32), -3, sum_type(terms))
    return jnp.squeeze(total, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])

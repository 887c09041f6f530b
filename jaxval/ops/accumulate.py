"""How operators add things up."""

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray
from jaxval.ops.values import Function, working_values
from jaxval.quant.wide import round32, widen


def code_accumulator(storage: np.dtype, terms: int) -> DTypeLike:
    """An integer type that holds a sum of `terms` codes. A symbolic count may be any size."""
    fits = isinstance(terms, int) and terms < 2 ** (31 - element_type(storage).bits)
    return np.int32 if fits else np.int64


def centered_sum(add_up: Function, x: QArray, terms: ArrayLike, most: int) -> jax.Array:
    """`add_up` of the codes minus their zero point, exactly, in float64.

    Each sum has `terms` terms, and none has more than `most`.
    """
    total = add_up(lax.convert_element_type(x.values, code_accumulator(x.values.dtype, most)))
    # Fused into the reduction, the float64 steps would run on one thread of each warp.
    total = lax.optimization_barrier(total)
    return widen(total) - widen(terms) * widen(x.qinfo.zero_point)


def summed(
    add_up: Function, x: DeviceTensor, terms: ArrayLike, most: int, mixed_precision: bool
) -> jax.Array:
    """`add_up` of the working values of `x`. `terms` and `most` are as in `centered_sum`."""
    if isinstance(x, QArray):
        return centered_sum(add_up, x, terms, most) * widen(x.qinfo.scale)
    return add_up(working_values(x, mixed_precision))


def keeping_nan(extreme: jax.Array, x: jax.Array, any_of: Function) -> jax.Array:
    """A maximum or minimum of `x`, with the NaN that JAX 0.10 loses in large tensors on the CPU."""
    if x.dtype != np.float32:
        return extreme
    return lax.platform_dependent(
        cpu=lambda: lax.select(any_of(lax.ne(x, x)), lax.full_like(extreme, np.nan), extreme),
        default=lambda: extreme,
    )


def float32_sum(term: Function, count: int, shape: tuple[int, ...]) -> jax.Array:
    """term(0) + term(1) + ... in float64, rounded to float32 after each step.

    It is a loop because XLA reorders the terms of a reduction as it likes.
    """
    zero = lax.full(shape, 0, np.float64)
    return lax.fori_loop(0, count, lambda index, total: round32(lax.add(total, term(index))), zero)

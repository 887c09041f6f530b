"""How operators add things up."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.dtypes import is_float
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.quant.affine import nearest_codes, real_values
from jaxval.quant.wide import widen


def float_accumulator(dtype: Any, mixed_precision: bool) -> Any:
    return np.float32 if mixed_precision else dtype


def code_accumulator(terms: Any) -> Any:
    """An integer type that holds a sum of `terms` codes. A symbolic count may be any size."""
    return np.int32 if isinstance(terms, int) and terms < 2**23 else np.int64


def working_values(x: Any, mixed_precision: bool = True) -> jax.Array:
    """What `x` stands for, in the type to compute in: float64 for codes, and integers as given."""
    if isinstance(x, QArray):
        return real_values(x)
    if not is_float(x.dtype):
        return x
    return lax.convert_element_type(x, float_accumulator(x.dtype, mixed_precision))


def stored_like(x: Any, result: jax.Array, out_qinfo: QuantInfo | None) -> jax.Array:
    """`result` in the dtype of `x`: the nearest codes, if that is quantized."""
    if isinstance(x, QArray):
        return nearest_codes(result, out_qinfo or x.qinfo, x.values.dtype)
    return lax.convert_element_type(result, x.dtype)


def summed(
    add_up: Callable[[jax.Array], jax.Array], x: Any, terms: Any, most: Any, mixed_precision: bool
) -> jax.Array:
    """`add_up` of the working values of `x`, where each sum has `terms`, and none over `most`."""
    if not isinstance(x, QArray):
        return add_up(working_values(x, mixed_precision))
    total = add_up(lax.convert_element_type(x.values, code_accumulator(most)))
    # Fused into the reduction, the float64 steps would run on one thread of each warp.
    total = lax.optimization_barrier(total)
    return (widen(total) - widen(terms) * widen(x.qinfo.zero_point)) * widen(x.qinfo.scale)


def keeping_nan(
    extreme: jax.Array, x: jax.Array, any_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """A maximum or minimum of `x`, with the NaN that JAX 0.10 loses in large tensors on the CPU."""
    if x.dtype != np.float32:
        return extreme
    return lax.platform_dependent(
        cpu=lambda: lax.select(any_of(lax.ne(x, x)), lax.full_like(extreme, np.nan), extreme),
        default=lambda: extreme,
    )


def sum_in_order(
    term: Callable[[jax.Array], jax.Array],
    count: Any,
    shape: tuple[int, ...],
    rounded: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """term(0) + term(1) + ... in float64, `rounded` after each step.

    A loop, because XLA reorders the terms of a reduction as it likes.
    """
    return lax.fori_loop(
        0,
        count,
        lambda index, total: rounded(lax.add(total, term(index))),
        lax.full(shape, 0, np.float64),
    )

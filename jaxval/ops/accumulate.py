"""How operators add things up."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


def float_accumulator(dtype: Any, mixed_precision: bool) -> Any:
    return np.float32 if mixed_precision else dtype


def code_accumulator(terms: Any) -> Any:
    """An integer type that holds a sum of `terms` codes. A symbolic count may be any size."""
    return np.int32 if isinstance(terms, int) and terms < 2**23 else np.int64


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

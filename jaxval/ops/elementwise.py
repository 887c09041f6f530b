"""What the elementwise families share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.dtypes import is_float
from jaxval.ops.jitted import jitted

Function = Callable[..., jax.Array]


def published(operator: Function, name: str, doc: str) -> Callable[..., Any]:
    """`jitted`, for an operator that a factory made."""
    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = doc
    return jitted(operator)


def in_float32(function: Function) -> Function:
    """Half types are computed in float32 and rounded once."""

    def widened(*arrays: jax.Array) -> jax.Array:
        dtype = arrays[0].dtype
        if dtype.itemsize > 2 or not is_float(dtype):
            return function(*arrays)
        result = function(*(lax.convert_element_type(x, np.float32) for x in arrays))
        return lax.convert_element_type(result, dtype)

    return widened

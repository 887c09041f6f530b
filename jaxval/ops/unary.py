"""Elementwise functions of one tensor."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.jitted import jitted
from jaxval.ops.tables import map_codes
from jaxval.quant.wide import round32

__all__ = ["abs", "exp", "log", "neg", "round", "rsqrt", "sin"]

Function = Callable[[jax.Array], jax.Array]


def _unary(
    name: str, doc: str, function: Function, acl_function: Function | None = None
) -> Callable[..., Any]:
    def operator(
        x: Any, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> jax.Array:
        if isinstance(x, QArray):
            chosen = acl_function if arithmetic and acl_function else function
            return map_codes(chosen, x, out_qinfo, arithmetic)
        return function(x)

    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = doc
    return jitted(operator)


def _in_float32(function: Function) -> Function:
    """Half types are computed in float32 and rounded once."""

    def widened(x: jax.Array) -> jax.Array:
        if x.dtype.itemsize > 2:
            return function(x)
        return lax.convert_element_type(function(lax.convert_element_type(x, np.float32)), x.dtype)

    return widened


exp = _unary("exp", "e^x.", _in_float32(lax.exp))
log = _unary("log", "The natural logarithm.", _in_float32(lax.log))
rsqrt = _unary("rsqrt", "1 / sqrt(x).", _in_float32(lax.rsqrt), lambda x: 1 / round32(lax.sqrt(x)))
sin = _unary("sin", "The sine, of radians.", _in_float32(lax.sin))
neg = _unary("neg", "-x. int32 wraps.", lax.neg)
abs = _unary("abs", "|x|. int32 wraps.", lax.abs)
round = _unary(
    "round",
    "The nearest integer, ties to even.",
    lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
)

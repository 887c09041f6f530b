"""Elementwise functions of one tensor."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxval.core.activations import Activation
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.ops.activations import activate
from jaxval.ops.elementwise import Function, in_float32, published
from jaxval.ops.jitted import jitted
from jaxval.ops.tables import map_codes
from jaxval.quant.wide import round32

__all__ = [
    "abs",
    "activation",
    "ceil",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "logistic",
    "neg",
    "reciprocal",
    "round",
    "rsqrt",
    "sin",
    "sqrt",
    "tanh",
]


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

    return published(operator, name, doc)


exp = _unary("exp", "e^x.", in_float32(lax.exp))
log = _unary("log", "The natural logarithm.", in_float32(lax.log))
rsqrt = _unary("rsqrt", "1 / sqrt(x).", in_float32(lax.rsqrt), lambda x: 1 / round32(lax.sqrt(x)))
sin = _unary("sin", "The sine, of radians.", in_float32(lax.sin))
neg = _unary("neg", "-x. int32 wraps.", lax.neg)
abs = _unary("abs", "|x|. int32 wraps.", lax.abs)
round = _unary(
    "round",
    "The nearest integer, ties to even.",
    lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
)
cos = _unary("cos", "The cosine, of radians.", in_float32(lax.cos))
sqrt = _unary("sqrt", "The square root.", in_float32(lax.sqrt))
erf = _unary("erf", "The error function.", in_float32(lax.erf))
log1p = _unary("log1p", "log(1 + x).", in_float32(lax.log1p))
expm1 = _unary("expm1", "exp(x) - 1.", in_float32(lax.expm1))
reciprocal = _unary("reciprocal", "1 / x.", in_float32(lax.reciprocal))
floor = _unary("floor", "The largest integer that is at most x.", lax.floor)
ceil = _unary("ceil", "The smallest integer that is at least x.", lax.ceil)
tanh = _unary("tanh", "The hyperbolic tangent.", in_float32(lax.tanh))
logistic = _unary("logistic", "1 / (1 + exp(-x)).", in_float32(lax.logistic))


@jitted
def activation(
    x: Any,
    *,
    activation: Activation,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """An activation on its own: a name, or (name, a, b)."""
    function = functools.partial(activate, activation=activation)
    if isinstance(x, QArray):
        return map_codes(function, x, out_qinfo, arithmetic)
    return in_float32(function)(x) if mixed_precision else function(x)

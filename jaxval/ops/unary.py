"""Elementwise functions of one tensor."""

import functools

from jax import lax

from jaxval.core.activations import Activation
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.core.signatures import named
from jaxval.ops.activations import activate
from jaxval.ops.jitted import PublicOperator, jitted
from jaxval.ops.tables import map_codes
from jaxval.ops.values import Function, in_float32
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
) -> PublicOperator:
    def operator(
        x: DeviceTensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> DeviceTensor:
        if isinstance(x, QArray):
            chosen = acl_function if arithmetic and acl_function else function
            return map_codes(chosen, x, out_qinfo, arithmetic)
        return function(x)

    return jitted(named(operator, name, doc))


exp = _unary("exp", "e to the power of x.", in_float32(lax.exp))
log = _unary("log", "The natural logarithm.", in_float32(lax.log))
# ACL rounds the root to float32 before it takes the reciprocal.
rsqrt = _unary("rsqrt", "1 / sqrt(x).", in_float32(lax.rsqrt), lambda x: 1 / round32(lax.sqrt(x)))
sin = _unary("sin", "The sine of x radians.", in_float32(lax.sin))
neg = _unary("neg", "-x. The lowest int32 wraps to itself.", lax.neg)
abs = _unary("abs", "|x|. The lowest int32 wraps to itself.", lax.abs)
round = _unary(
    "round",
    "The nearest integer, with ties to even.",
    lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
)
cos = _unary("cos", "The cosine of x radians.", in_float32(lax.cos))
sqrt = _unary("sqrt", "The square root.", in_float32(lax.sqrt))
erf = _unary("erf", "The error function.", in_float32(lax.erf))
log1p = _unary("log1p", "log(1 + x), accurate near zero.", in_float32(lax.log1p))
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.", in_float32(lax.expm1))
reciprocal = _unary("reciprocal", "1 / x.", in_float32(lax.reciprocal))
floor = _unary("floor", "The largest integer that is at most x.", lax.floor)
ceil = _unary("ceil", "The smallest integer that is at least x.", lax.ceil)
tanh = _unary("tanh", "The hyperbolic tangent.", in_float32(lax.tanh))
logistic = _unary("logistic", "1 / (1 + exp(-x)).", in_float32(lax.logistic))


@jitted
def activation(
    x: DeviceTensor,
    *,
    activation: Activation,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> DeviceTensor:
    """An activation on its own: a name such as "relu", or (name, a, b) with its parameters."""
    function = functools.partial(activate, activation=activation)
    if isinstance(x, QArray):
        return map_codes(function, x, out_qinfo, arithmetic)
    return in_float32(function)(x) if mixed_precision else function(x)

"""Elementwise functions of one tensor."""

import functools

from jax import lax

from jaxval.core.activations import Activation
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
from jaxval.ops.activations import activate
from jaxval.ops.jitted import PublicOperator, jitted
from jaxval.ops.values import Function, in_float32, map_codes
from jaxval.quant.wide import round32


def _unary(name: str, function: Function, acl_function: Function | None = None) -> PublicOperator:
    def operator(
        x: DeviceTensor, *, out_qinfo: QuantInfo | None, arithmetic: str | None
    ) -> DeviceTensor:
        if isinstance(x, QArray):
            chosen = acl_function if arithmetic and acl_function else function
            return map_codes(chosen, x, out_qinfo, arithmetic)
        return function(x)

    return jitted(operator, name)


exp = _unary("exp", in_float32(lax.exp))
log = _unary("log", in_float32(lax.log))
# ACL rounds the root to float32 before it takes the reciprocal.
rsqrt = _unary("rsqrt", in_float32(lax.rsqrt), lambda x: 1 / round32(lax.sqrt(x)))
sin = _unary("sin", in_float32(lax.sin))
neg = _unary("neg", lax.neg)
abs = _unary("abs", lax.abs)
round = _unary("round", lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN))
cos = _unary("cos", in_float32(lax.cos))
sqrt = _unary("sqrt", in_float32(lax.sqrt))
erf = _unary("erf", in_float32(lax.erf))
log1p = _unary("log1p", in_float32(lax.log1p))
expm1 = _unary("expm1", in_float32(lax.expm1))
reciprocal = _unary("reciprocal", in_float32(lax.reciprocal))
floor = _unary("floor", lax.floor)
ceil = _unary("ceil", lax.ceil)
tanh = _unary("tanh", in_float32(lax.tanh))
logistic = _unary("logistic", in_float32(lax.logistic))


@jitted
def activation(
    x: DeviceTensor,
    *,
    activation: Activation,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> DeviceTensor:
    function = functools.partial(activate, activation=activation)
    if isinstance(x, QArray):
        return map_codes(function, x, out_qinfo, arithmetic)
    return in_float32(function)(x) if mixed_precision else function(x)

"""Elementwise functions of one tensor."""

from collections.abc import Callable

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.core.signatures import named
from jaxval.reference import acl, error_function
from jaxval.reference.activations import activate
from jaxval.reference.arrays import quietly
from jaxval.reference.quantization import on_real_values, real, stored_like

Function = Callable[[np.ndarray], np.ndarray]

FUNCTIONS: dict[str, Function] = {}
"""By name, the formula of each operator below."""


def _unary(
    name: str, doc: str, function: Function, acl_function: Function | None = None
) -> Callable[..., HostTensor]:
    @quietly
    def operator(
        x: HostTensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> HostTensor:
        if isinstance(x, QArray) and arithmetic in acl.ARITHMETICS:
            return acl.elementwise(acl_function or function, x, out_qinfo or x.qinfo)
        return stored_like(x, function(real(x)), out_qinfo)

    FUNCTIONS[name] = quietly(function)
    return named(operator, name, doc)


def _acl_rsqrt(x: np.ndarray) -> np.ndarray:
    """ACL rounds the root to float32 before it takes the reciprocal."""
    return 1 / np.sqrt(x.astype(np.float32))


exp = _unary("exp", "e to the power of x.", np.exp)
log = _unary("log", "The natural logarithm.", np.log)
rsqrt = _unary("rsqrt", "1 / sqrt(x).", lambda x: 1 / np.sqrt(x), _acl_rsqrt)
neg = _unary("neg", "-x. The lowest int32 wraps to itself.", np.negative)
abs = _unary("abs", "|x|. The lowest int32 wraps to itself.", np.abs)
sin = _unary("sin", "The sine of x radians.", np.sin)
round = _unary("round", "The nearest integer, with ties to even.", np.round)
cos = _unary("cos", "The cosine of x radians.", np.cos)
sqrt = _unary("sqrt", "The square root.", np.sqrt)
erf = _unary("erf", "The error function.", error_function.erf)
log1p = _unary("log1p", "log(1 + x), accurate near zero.", np.log1p)
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.", np.expm1)
reciprocal = _unary("reciprocal", "1 / x.", lambda x: 1 / x)
floor = _unary("floor", "The largest integer that is at most x.", np.floor)
ceil = _unary("ceil", "The smallest integer that is at least x.", np.ceil)
tanh = _unary("tanh", "The hyperbolic tangent.", np.tanh)
logistic = _unary("logistic", "1 / (1 + exp(-x)).", lambda x: activate(x, "logistic"))


@on_real_values(takes_mixed_precision=True)
def activation(x: np.ndarray, *, activation: Activation) -> np.ndarray:
    """An activation on its own: a name such as "relu", or (name, a, b) with its parameters."""
    return activate(x, activation)

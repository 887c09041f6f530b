"""Elementwise operators."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.attributes import Sizes
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import acl, error_function
from jaxval.reference.activations import activate
from jaxval.reference.arrays import Tensor, quietly, widened
from jaxval.reference.quantization import quantize, real_values

Function = Callable[[np.ndarray], np.ndarray]

FUNCTIONS: dict[str, Function] = {
    "exp": quietly(np.exp),
    "log": quietly(np.log),
    "rsqrt": quietly(lambda x: 1 / np.sqrt(x)),
    "neg": quietly(np.negative),
    "abs": quietly(np.abs),
    "sin": quietly(np.sin),
    "round": quietly(np.round),
    "cos": quietly(np.cos),
    "sqrt": quietly(np.sqrt),
    "erf": error_function.erf,
    "log1p": quietly(np.log1p),
    "expm1": quietly(np.expm1),
    "reciprocal": quietly(lambda x: 1 / x),
    "floor": quietly(np.floor),
    "ceil": quietly(np.ceil),
    "tanh": quietly(np.tanh),
    "logistic": lambda x: activate(x, "logistic"),
}
# ACL rounds the root to float32 before it takes the reciprocal.
_ACL_FUNCTIONS = FUNCTIONS | {"rsqrt": quietly(lambda x: 1 / np.sqrt(x.astype(np.float32)))}


class Operator(Protocol):
    def __call__(
        self, x: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> Tensor: ...


def output_shape(x_shape: Sizes, **unused: Any) -> Sizes:
    return tuple(x_shape)


def _operator(name: str, summary: str) -> Operator:
    def operator(
        x: Tensor, *, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
    ) -> Tensor:
        if not isinstance(x, QArray):
            return np.asarray(FUNCTIONS[name](widened(x)))
        if arithmetic in acl.ARITHMETICS:
            return acl.elementwise(_ACL_FUNCTIONS[name], x, out_qinfo or x.qinfo)
        return quantize(FUNCTIONS[name](real_values(x)), out_qinfo or x.qinfo, x.values.dtype)

    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = summary
    return operator


exp = _operator("exp", "e to the power of x.")
log = _operator("log", "The natural logarithm.")
rsqrt = _operator("rsqrt", "1 / sqrt(x).")
neg = _operator("neg", "-x. The lowest int32 wraps to itself.")
abs = _operator("abs", "|x|. The lowest int32 wraps to itself.")
sin = _operator("sin", "The sine of x radians.")
round = _operator("round", "The nearest integer, with ties to even.")
cos = _operator("cos", "The cosine of x radians.")
sqrt = _operator("sqrt", "The square root.")
erf = _operator("erf", "The error function.")
log1p = _operator("log1p", "log(1 + x), accurate near zero.")
expm1 = _operator("expm1", "exp(x) - 1, accurate near zero.")
reciprocal = _operator("reciprocal", "1 / x.")
floor = _operator("floor", "The largest integer that is at most x.")
ceil = _operator("ceil", "The smallest integer that is at least x.")
tanh = _operator("tanh", "The hyperbolic tangent.")
logistic = _operator("logistic", "1 / (1 + exp(-x)).")


def activation(
    x: Tensor,
    *,
    activation: Activation,
    mixed_precision: bool = True,
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """An activation on its own: a name, or (name, a, b)."""
    if not isinstance(x, QArray):
        return activate(x, activation)
    return quantize(activate(real_values(x), activation), out_qinfo or x.qinfo, x.values.dtype)

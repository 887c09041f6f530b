"""Elementwise functions of one tensor, and the activations that other operators fuse."""

from collections.abc import Callable

import numpy as np

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.core.signatures import named
from jaxval.reference import acl, error_function
from jaxval.reference.arrays import quietly
from jaxval.reference.quantization import on_real_values, real, stored_like

Function = Callable[[np.ndarray], np.ndarray]

FUNCTIONS: dict[str, Function] = {}
"""By name, the formula of each operator below."""


def _logistic(x: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1.0) / (1 + decay)


# Each follows its formula under IEEE rules, as PyTorch's do: NaN propagates, and gelu, swish and
# hard_swish of -inf are -inf * 0, which is NaN.
_ACTIVATIONS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: a * x + b,
    "relu": lambda x, a, b: np.maximum(0.0, x),
    "bounded_relu": lambda x, a, b: np.minimum(a, np.maximum(0.0, x)),
    "lu_bounded_relu": lambda x, a, b: np.minimum(a, np.maximum(b, x)),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "soft_relu": lambda x, a, b: np.logaddexp(0.0, x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "logistic": lambda x, a, b: _logistic(x),
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "hard_swish": lambda x, a, b: x * (np.clip(x + 3, 0, 6) / 6),
    "swish": lambda x, a, b: x * _logistic(a * x),
    "gelu": lambda x, a, b: x * error_function.normal_cdf(x),
    # (1 + tanh(t)) / 2 is logistic(2t), which does not cancel for negative t.
    "gelu_tanh": lambda x, a, b: x * _logistic(np.sqrt(8 / np.pi) * x * (1 + 0.044715 * x * x)),
}


@quietly
def activate(y: np.ndarray, activation: Activation) -> np.ndarray:
    name, a, b = resolve_activation(activation)
    return np.asarray(_ACTIVATIONS[name](np.asarray(y, np.float64), a, b))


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

"""Elementwise functions of one tensor, and the activations that other operators fuse."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo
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
abs = _unary("abs", jnp.abs)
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


def _erfc(x: jax.Array) -> jax.Array:
    # JAX 0.12 lowers erfc after `with_64_bits` has ended. In float64, 1 - erf is ample for codes.
    return 1 - lax.erf(x) if x.dtype == np.float64 else lax.erfc(x)


_ACTIVATIONS: dict[str, Callable[[jax.Array, float, float], jax.Array]] = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: a * x + b,
    "relu": lambda x, a, b: jnp.maximum(x, 0),
    "bounded_relu": lambda x, a, b: jnp.minimum(jnp.maximum(x, 0), a),
    "lu_bounded_relu": lambda x, a, b: jnp.minimum(jnp.maximum(x, b), a),
    "leaky_relu": lambda x, a, b: jnp.where(x > 0, x, a * x),
    "soft_relu": lambda x, a, b: jnp.maximum(x, 0) + lax.log1p(lax.exp(-lax.abs(x))),
    "elu": lambda x, a, b: jnp.where(x > 0, x, a * lax.expm1(x)),
    "logistic": lambda x, a, b: lax.logistic(x),
    "tanh": lambda x, a, b: a * lax.tanh(b * x),
    "abs": lambda x, a, b: lax.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: lax.sqrt(x),
    "hard_swish": lambda x, a, b: x * (jnp.clip(x + 3, 0, 6) / 6),
    "swish": lambda x, a, b: x * lax.logistic(a * x),
    "gelu": lambda x, a, b: x * (0.5 * _erfc(x * -math.sqrt(0.5))),
    "gelu_tanh": lambda x, a, b: jax.nn.gelu(x, approximate=True),
}


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    """In the dtype of `x`."""
    name, a, b = resolve_activation(activation)
    return _ACTIVATIONS[name](x, a, b)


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

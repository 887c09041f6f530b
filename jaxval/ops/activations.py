"""The fused activations, in the dtype of their argument."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.activations import Activation, resolve_activation


def _erfc(x: jax.Array) -> jax.Array:
    # JAX 0.12 lowers erfc after `with_64_bits` has ended. In float64, 1 - erf is ample for codes.
    return 1 - lax.erf(x) if x.dtype == np.float64 else lax.erfc(x)


_FUNCTIONS: dict[str, Callable[[jax.Array, float, float], jax.Array]] = {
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
    name, a, b = resolve_activation(activation)
    return _FUNCTIONS[name](x, a, b)

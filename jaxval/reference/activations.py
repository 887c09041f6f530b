"""The fused activations, in float64.

Each follows its formula under IEEE rules, as PyTorch's do: NaN propagates, and gelu, swish and
hard_swish of -inf are -inf * 0, which is NaN.
"""

from collections.abc import Callable

import numpy as np

from jaxval.core.activations import Activation, resolve_activation
from jaxval.reference.arrays import quietly
from jaxval.reference.error_function import normal_cdf


def _logistic(x: np.ndarray) -> np.ndarray:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1.0) / (1 + decay)


_FORMULAS: dict[str, Callable[[np.ndarray, float, float], np.ndarray]] = {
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
    "gelu": lambda x, a, b: x * normal_cdf(x),
    # (1 + tanh(t)) / 2 is logistic(2t), which does not cancel for negative t.
    "gelu_tanh": lambda x, a, b: x * _logistic(np.sqrt(8 / np.pi) * x * (1 + 0.044715 * x * x)),
}


@quietly
def activate(y: np.ndarray, activation: Activation) -> np.ndarray:
    name, a, b = resolve_activation(activation)
    return np.asarray(_FORMULAS[name](np.asarray(y, np.float64), a, b))

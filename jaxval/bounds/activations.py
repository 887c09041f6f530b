"""Activations: the image of an enclosure, plus the error of each usual formula."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.elementary import budget
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.dtypes import FloatFormat
from jaxval.reference.activations import activate

# One ULP is at most 2u of the value. Four more u pay for the steps around the function.
_EXP, _TANH, _ERF = (2 * budget(name) + 4 for name in ("exp", "tanh", "erf"))


def _gated(x: Array, y: Array, reach: float) -> Array:
    """|x|, for as long as the gate that multiplies it has not closed."""
    return np.minimum(np.abs(x), np.maximum(2 * np.abs(y), reach))


# The error of y = f(x), in units of u.
_ERRORS: dict[str, Callable[[Array, Array, float, float], Array]] = {
    "linear": lambda x, y, a, b: 3 * (np.abs(a * x) + abs(b)),
    "bounded_relu": lambda x, y, a, b: abs(a) * (y == a),
    "lu_bounded_relu": lambda x, y, a, b: np.abs(y) * ((y == a) | (y == b)),
    "leaky_relu": lambda x, y, a, b: 3 * np.abs(y) * (x < 0),
    "soft_relu": lambda x, y, a, b: _EXP * (1 + y),
    "elu": lambda x, y, a, b: _EXP * abs(a) * (x <= 0),
    "logistic": lambda x, y, a, b: _EXP + 0 * y,
    "tanh": lambda x, y, a, b: _TANH * np.abs(y),
    "square": lambda x, y, a, b: 2 * y,
    "sqrt": lambda x, y, a, b: 2 * budget("sqrt") * y,
    "hard_swish": lambda x, y, a, b: 6 * _gated(x, y, 3),
    "swish": lambda x, y, a, b: (_EXP + 2) * _gated(x, y, 20 / abs(a) if a else 0),
    "gelu": lambda x, y, a, b: _ERF / 2 * _gated(x, y, 6),
    # As tanh or as a logistic. The gate's slope shrinks the argument's six roundings to under 2u.
    "gelu_tanh": lambda x, y, a, b: (_TANH + 2) * _gated(x, y, 6),
}
_TURNING_POINTS: dict[str, Callable[[float], float]] = {
    "abs": lambda a: 0.0,
    "square": lambda a: 0.0,
    "leaky_relu": lambda a: 0.0,
    "elu": lambda a: 0.0,
    "hard_swish": lambda a: -1.5,
    "swish": lambda a: -1.2784645427610738 / (a or 1),
    "gelu": lambda a: -0.7517915246935645,
    "gelu_tanh": lambda a: -0.7524614220710163,
}
_GATED = ("hard_swish", "swish", "gelu", "gelu_tanh")


def enclose_activation(
    x: Enclosure, activation: Activation, format: FloatFormat, model: Model
) -> Enclosure:
    """`activation` of the values in `x`, evaluated in `format`."""
    name, a, b = resolve_activation(activation)
    if name == "identity":
        return x

    def error(x: Array, y: Array) -> Array:
        underflow = model.underflow(format) * max(abs(a), 1)
        return format.unit * np.nan_to_num(_ERRORS[name](x, y, a, b)) + underflow * (x != 0)

    result = x.image(
        lambda y: activate(np.asarray(y, np.float64), activation),
        error if name in _ERRORS else None,
        [_TURNING_POINTS[name](a)] if name in _TURNING_POINTS else (),
        0.0 if name == "sqrt" else None,
    )
    if name in _GATED:
        # Where the gate closes on an infinity, the formula gives NaN and the limit is zero.
        closing = np.inf if name == "swish" and a < 0 else -np.inf
        for span in x.spans:
            closed = span.where & ((span.low == closing) | (span.high == closing))
            result = result.also_nan(closed).also(0.0, 0.0, closed)
    if name == "hard_swish":
        result = result.also(np.inf, np.inf, 6 * x.high >= format.max)
    if name == "linear":
        for end in (x.low, x.high):
            result = result.also(a * end * np.inf, a * end * np.inf, np.abs(a * end) >= format.max)
    return replace(result, multiplier=x.multiplier)

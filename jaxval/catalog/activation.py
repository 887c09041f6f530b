"""The activations as graphs: an operator of their own, or a step after a sum of products."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Span
from jaxval.bounds.model import Model
from jaxval.bounds.operands import operand
from jaxval.cases.generate import filled_over
from jaxval.cases.space import each
from jaxval.catalog import unary
from jaxval.catalog.common import MIXED_PRECISION
from jaxval.catalog.formulas import formula_value, stored_dtype
from jaxval.catalog.record import FillsByType, Invalid
from jaxval.core import activations
from jaxval.core.activations import CLAMPS, Activation, resolve_activation
from jaxval.core.call import Call
from jaxval.core.quantized import QArray
from jaxval.graph.context import Context
from jaxval.graph.evaluate import enclosure
from jaxval.graph.formula import Symbol
from jaxval.graph.values import Value, between
from jaxval.reference.unary import activation as reference

# Below this the gate of gelu_tanh is under 1e-37, so x no longer magnifies the error of the tanh.
_GELU_CLOSED = -10.0
# The last of each are past the usual ranges, which shortcuts such as max(x, a * x) get wrong.
_STRAIGHT = (
    *("identity", "abs", "linear", "bounded_relu", "lu_bounded_relu", "leaky_relu"),
    *(("linear", -0.7, 0.3), ("bounded_relu", 2.3, 0.0), ("lu_bounded_relu", 1.7, -0.4)),
    *(("leaky_relu", 0.3, 0.0), ("bounded_relu", 0.3, 0.0), ("lu_bounded_relu", 5.0, 1.0)),
    *(("leaky_relu", 1.5, 0.0), ("leaky_relu", -0.25, 0.0)),
)
_CURVED = (
    *("gelu", "swish", "hard_swish", "logistic", "tanh", "soft_relu", "elu", "square"),
    *("sqrt", ("elu", 0.6, 0.0), ("tanh", 1.7159, 2 / 3), ("swish", 1.702, 0.0), ("elu", 2.0, 0.0)),
)
OF_ACL = ("relu", "relu6", each("straight pieces", *_STRAIGHT), each("a curve", *_CURVED))
CLASSES = (*OF_ACL, "gelu_tanh")
_FLOAT_FILLS = ("span", "moderate", "special", "binades", "normal", "landmarks", "limits")
_CODE_FILLS = ("uniform", "ties", "same", "saturating", "shifted", "coarse", "outside", "customary")


def _clamped(x: Symbol, low: float, high: float) -> Symbol:
    return x.apply("max", low).apply("min", high)


def _gelu_tanh(x: Symbol) -> Symbol:
    gate = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1
    return x.apply("max", _GELU_CLOSED) * (gate * 0.5)


def _soft_relu(x: Symbol) -> Symbol:
    return x.apply("max", 0) + (x.apply("abs").apply("neg").apply("exp") + 1).apply("log")


# elu and soft_relu add and subtract 1 as Arm Compute Library does, so their errors are absolute.
_FORMULAS: dict[str, Callable[[Symbol, float, float], Symbol]] = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: x * a + b,
    "relu": lambda x, a, b: x.apply("max", 0),
    "bounded_relu": lambda x, a, b: _clamped(x, 0, a),
    "lu_bounded_relu": lambda x, a, b: _clamped(x, b, a),
    "leaky_relu": lambda x, a, b: (x > 0).where(x, x * a),
    "soft_relu": lambda x, a, b: _soft_relu(x),
    "elu": lambda x, a, b: (x > 0).where(x, (x.apply("min", 0).apply("exp") - 1) * a),
    "logistic": lambda x, a, b: x.apply("logistic"),
    "tanh": lambda x, a, b: (x * b).apply("tanh") * a,
    "abs": lambda x, a, b: x.apply("abs"),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: x.apply("sqrt"),
    "hard_swish": lambda x, a, b: x * _clamped(x + 3, 0, 6) / 6,
    "swish": lambda x, a, b: x * (x * a).apply("logistic"),
    "gelu": lambda x, a, b: x * 0.5 * (x * -math.sqrt(0.5)).apply("erfc"),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
}
_GATED = ("hard_swish", "swish", "gelu", "gelu_tanh")
_CLAMPS = (*CLAMPS, "abs")


def activate(x: Symbol, *, activation: Activation, stored: np.dtype) -> Symbol:
    name, a, b = resolve_activation(activation)
    return _FORMULAS[name](x, a, b)


def activated(x: Enclosure, call: Call, model: Model) -> Enclosure:
    """The activation that `call` asks for, if any, of the values in `x`."""
    activation = call.attrs.get("activation")
    name, a, _ = resolve_activation(activation)
    if name == "identity":
        return x

    def image(value: np.ndarray, span: Span) -> Enclosure:
        known = Value(value) if span.low is span.high else between(value, span.low, span.high)
        result = formula_value(activate, [known], call, model, activation=activation)
        return enclosure(result, stored_dtype(call), Context(model))

    result = image(np.asarray(x.value), x.spans[0])
    for span in x.others:
        middle = np.asarray(np.clip(x.value, span.low, span.high))
        low, high = (np.broadcast_to(end, middle.shape) for end in span[:2])
        for part in image(middle, Span(low, high)).spans:
            result = result.also(part.low, part.high, span.where & part.where)
    if name in _GATED:
        # Where the gate closes on an infinity, the formula gives NaN and the limit is zero.
        closing = np.inf if name == "swish" and a < 0 else -np.inf
        for span in x.spans:
            is_closed = span.where & ((span.low == closing) | (span.high == closing))
            result = result.also_nan(is_closed).also(0.0, 0.0, is_closed)
    return replace(result, multiplier=x.multiplier)


def _bound(call: Call, model: Model) -> Enclosure:
    (x,), (name, a, _) = call.inputs, resolve_activation(call.attrs["activation"])
    argument = operand(x, model).enclosure()
    result = activated(argument, call, model)
    # A fixed-point kernel rescales the codes on each straight piece.
    if isinstance(x, QArray) and name in _CLAMPS:
        return replace(result, multiplier=x.qinfo.scale)
    if isinstance(x, QArray) and name == "leaky_relu":
        return replace(result, multiplier=x.qinfo.scale * np.where(argument.value < 0, abs(a), 1))
    return result


OPERATORS = [
    unary.record(
        reference=reference,
        bound=_bound,
        attributes={"activation": activations.parse_activation},
        invalid=(
            Invalid("Did you mean 'gelu'", ((3,),), {"activation": "GELU"}),
            Invalid("upper limit a first", ((3,),), {"activation": ("lu_bounded_relu", 0, 6)}),
            Invalid("x has dtype int32", ((3,),), {"activation": "relu"}, "int32"),
        ),
        space=unary.space(activation=CLASSES, **MIXED_PRECISION),
        fills=FillsByType(_FLOAT_FILLS, _CODE_FILLS),
        inputs=filled_over((-12.0, 12.0)),
    )
]

"""The activations, as an operator of their own."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import numpy as np

from jaxval.bounds.activations import enclose_activation
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.cases.generate import filled_alike
from jaxval.catalog import common, unary
from jaxval.catalog.record import Invalid, Sketch
from jaxval.core.activations import DEFAULT_PARAMETERS, parse_activation, resolve_activation
from jaxval.core.attributes import parse_flag
from jaxval.core.call import Call
from jaxval.core.quantized import QArray
from jaxval.reference.unary import activation

_ACTIVATIONS = (
    *DEFAULT_PARAMETERS,
    "relu6",
    ("linear", -0.7, 0.3),
    ("bounded_relu", 2.3, 0.0),
    ("lu_bounded_relu", 1.7, -0.4),
    ("leaky_relu", 0.3, 0.0),
    ("leaky_relu", 1.5, 0.0),
    ("elu", 0.6, 0.0),
    ("tanh", 1.7159, 2 / 3),
    ("swish", 1.702, 0.0),
)
_FLOAT_FILLS = ("span", "moderate", "special", "binades", "normal", "landmarks", "limits")
_CODE_FILLS = ("uniform", "ties", "same", "saturating", "shifted", "coarse", "outside")
_CLAMPS = ("identity", "relu", "bounded_relu", "lu_bounded_relu", "abs")


def _bound(call: Call, model: Model) -> Enclosure:
    (x,), chosen = call.inputs, call.attrs["activation"]
    argument = operand(x, model).enclosure()
    format = accumulator(call.dtype, call.attrs["mixed_precision"])
    result = enclose_activation(argument, chosen, format, model)
    name, a, _ = resolve_activation(chosen)
    # A fixed-point kernel rescales the codes on each straight piece.
    if isinstance(x, QArray) and name in _CLAMPS:
        return replace(result, multiplier=x.qinfo.scale)
    if isinstance(x, QArray) and name == "leaky_relu":
        return replace(result, multiplier=x.qinfo.scale * np.where(argument.value < 0, abs(a), 1))
    return result


def _sketches() -> Iterator[Sketch]:
    # One shape for all, so that a kernel of one pinned activation meets it once.
    yield from (Sketch(((3, 261),), {"activation": each}) for each in _ACTIVATIONS)
    yield from (sketch._replace(attrs={"activation": "relu6"}) for sketch in unary.sketches())
    yield Sketch(((3, 261),), {"activation": "swish", "mixed_precision": False})


def _variations(random: Random) -> Iterator[Sketch]:
    for sketch in unary.variations(random):
        yield sketch._replace(attrs={"activation": random.choice(_ACTIVATIONS)})


OPERATORS = [
    unary.record(
        "activation",
        activation,
        bound=_bound,
        attributes={"activation": parse_activation, "mixed_precision": parse_flag},
        invalid=(
            Invalid("Did you mean 'gelu'", ((3,),), {"activation": "GELU"}),
            Invalid("upper limit a first", ((3,),), {"activation": ("lu_bounded_relu", 0, 6)}),
            Invalid("x has dtype int32", ((3,),), {"activation": "relu"}, "int32"),
        ),
        sketches=_sketches,
        variations=_variations,
        fills=common.by_dtype(_FLOAT_FILLS, _CODE_FILLS),
        inputs=filled_alike(span=(-12.0, 12.0)),
    )
]

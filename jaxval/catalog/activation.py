"""The activations, as an operator of their own."""

from collections.abc import Iterator
from random import Random

from jaxval.cases.generate import filled_over
from jaxval.catalog import unary
from jaxval.catalog.activation_formulas import activation_bound
from jaxval.catalog.record import FillsByType, Invalid, Sketch
from jaxval.core.activations import DEFAULT_PARAMETERS, parse_activation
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


def _sketches() -> Iterator[Sketch]:
    # One shape for all, so that a kernel of one pinned activation meets it once.
    yield from (Sketch(((3, 261),), {"activation": each}) for each in _ACTIVATIONS)
    yield from (sketch.with_attrs(activation="relu6") for sketch in unary.sketches())
    yield Sketch(((3, 261),), {"activation": "swish", "mixed_precision": False})


def _variations(random: Random) -> Iterator[Sketch]:
    for sketch in unary.variations(random):
        yield sketch.with_attrs(activation=random.choice(_ACTIVATIONS))


OPERATORS = [
    unary.record(
        reference=activation,
        bound=activation_bound,
        attributes={"activation": parse_activation},
        invalid=(
            Invalid("Did you mean 'gelu'", ((3,),), {"activation": "GELU"}),
            Invalid("upper limit a first", ((3,),), {"activation": ("lu_bounded_relu", 0, 6)}),
            Invalid("x has dtype int32", ((3,),), {"activation": "relu"}, "int32"),
        ),
        sketches=_sketches,
        variations=_variations,
        fills=FillsByType(_FLOAT_FILLS, _CODE_FILLS),
        inputs=filled_over((-12.0, 12.0)),
    )
]

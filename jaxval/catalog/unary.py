"""Elementwise functions of one tensor."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from jaxval.bounds.elementary import enclose_function, evaluation_error
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.selection import enclose_moved
from jaxval.cases.generate import filled_alike
from jaxval.catalog import blocks, common
from jaxval.catalog.record import ACL_ARITHMETICS, Invalid, Operator, Sketch
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.quantized import QArray
from jaxval.reference import unary

_FLOAT_FILLS = (
    *("normal", "binades", "span", "special", "moderate", "ties", "landmarks", "near_one"),
    *("subnormal", "limits"),
)
_CODE_FILLS = (
    *("uniform", "high", "ties", "saturating", "same", "outside", "shifted", "coarse", "low"),
    "narrow",
)


def _sketches() -> Iterator[Sketch]:
    yield Sketch(((2, 3, 5, 7),))
    for shape in (
        (4099,),
        (70001,),
        (259, 263),
        (1,),
        (3, 261, 5),
        (2, 8, 16, 32),
        (2, 1, 3, 2, 3),
    ):
        yield Sketch((shape,))
    yield Sketch(((0, 3),), needs="empty")
    yield Sketch(((),), needs="empty")


def _variations(random: Random) -> Iterator[Sketch]:
    for rank, choices in itertools.product((1, 2, 3, 4), (common.PAST_A_TILE, common.AROUND_TILES)):
        for axis in range(rank):
            sizes = [
                random.choice(choices) if i == axis else random.randint(1, 3) for i in range(rank)
            ]
            yield Sketch((tuple(sizes),))
    for size in (*range(2, 18), 256, 1024, 1279, 4096):
        yield Sketch(((size,),))


def _operator(
    name: str,
    span: tuple[float, float] = (-100.0, 100.0),
    *,
    exact: bool = False,
    linear: bool = False,
    domain_start: float | None = None,
    slope: float | None = None,
) -> Operator:
    """`linear` marks a function that keeps magnitudes, and so suits integers and fixed point."""
    reference = getattr(unary, name)
    error = None if exact else functools.partial(evaluation_error, name)

    def bound(call: Call, model: Model) -> Enclosure:
        (x,) = call.inputs
        if call.dtype == "int32":
            return enclose_moved(reference(x))
        result = enclose_function(unary.FUNCTIONS[name], x, model, error, domain_start, slope)
        return (
            replace(result, multiplier=x.qinfo.scale)
            if linear and isinstance(x, QArray)
            else result
        )

    return Operator(
        name=name,
        reference=reference,
        bound=bound,
        dtypes=(*FLOATS, *["int32"] * linear, *QUANTIZED),
        arithmetics=ACL_ARITHMETICS,
        invalid=(
            Invalid("x has dtype int8", ((3,),), dtype="int8"),
            Invalid("Did you mean 'acl'", ((3,),), {"arithmetic": "ACL"}, "qasymm8"),
        ),
        sketches=_sketches,
        variations=_variations,
        fills=common.by_dtype(_FLOAT_FILLS, _CODE_FILLS),
        inputs=filled_alike(span=span),
        growth=lambda shapes, attrs: ((1,) * len(shapes[0]),),
        split=blocks.elementwise,
    )


OPERATORS = [
    _operator("exp", (-20.0, 20.0)),
    _operator("log", (0.0, 16.0), domain_start=0.0),
    _operator("rsqrt", (0.0, 16.0), domain_start=0.0),
    _operator("neg", exact=True, linear=True),
    _operator("abs", exact=True, linear=True),
    _operator("sin", slope=1.0),
    _operator("round", exact=True),
]

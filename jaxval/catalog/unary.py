"""Elementwise functions of one tensor."""

import functools
from dataclasses import replace

from jaxval.bounds.elementwise import enclose_function, function_error
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.bounds.selection import enclose_moved
from jaxval.cases import sizes
from jaxval.cases.generate import filled_over
from jaxval.cases.space import Space
from jaxval.catalog import axes, blocks, common
from jaxval.catalog.arithmetics import ACL_ARITHMETICS
from jaxval.catalog.record import FillsByType, Invalid, Operator
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOATS, QUANTIZED, element_type
from jaxval.core.quantized import QArray
from jaxval.reference import unary

_FLOAT_FILLS = (
    *("normal", "binades", "span", "special", "moderate", "ties", "landmarks", "near_one"),
    *("subnormal", "limits"),
)
_CODE_FILLS = (
    *("uniform", "high", "ties", "saturating", "same", "outside", "shifted", "coarse", "low"),
    *("narrow", "overflowing", "customary"),
)


def space(**factors: tuple[object, ...]) -> Space:
    return Space(lambda point: (sizes.shape_around(point),), sizes.ELEMENTWISE | factors)


record = functools.partial(
    Operator,
    fills=FillsByType(_FLOAT_FILLS, _CODE_FILLS),
    growth=axes.grow_all,
    split=blocks.elementwise,
)
"""The record of an operator that takes one tensor, element by element."""


def _operator(
    name: str,
    span: tuple[float, float] = (-100.0, 100.0),
    *,
    exact: bool = False,
    linear: bool = False,
    domain_start: float | None = None,
    slope: float | None = None,
    arithmetics: tuple[str, ...] = (),
) -> Operator:
    """`linear` marks a function that keeps magnitudes, and so suits integers and fixed point."""
    reference = getattr(unary, name)

    def bound(call: Call, model: Model) -> Enclosure:
        (x,) = call.inputs
        if element_type(call.dtype).is_integer:
            return enclose_moved(reference(x))
        error = None if exact else functools.partial(function_error, name, model)
        result = enclose_function(unary.FUNCTIONS[name], x, model, error, domain_start, slope)
        is_rescaled = linear and isinstance(x, QArray)
        return replace(result, multiplier=x.qinfo.scale) if is_rescaled else result

    refused = "bool" if linear else "int8"
    invalid = [Invalid(f"x has dtype {refused}", ((3,),), dtype=refused)]
    if arithmetics:
        invalid.append(Invalid("Did you mean 'acl'", ((3,),), {"arithmetic": "ACL"}, "qasymm8"))
    return record(
        reference=reference,
        bound=bound,
        dtypes=common.NUMBERS if linear else (*FLOATS, *QUANTIZED),
        arithmetics=arithmetics,
        invalid=tuple(invalid),
        inputs=filled_over(span),
    )


_of_acl = functools.partial(_operator, arithmetics=ACL_ARITHMETICS)

OPERATORS = [
    _of_acl("exp", (-20.0, 20.0)),
    _of_acl("log", (0.0, 16.0), domain_start=0.0),
    _of_acl("rsqrt", (0.0, 16.0), domain_start=0.0),
    _of_acl("neg", exact=True, linear=True),
    _of_acl("abs", exact=True, linear=True),
    _of_acl("sin", slope=1.0),
    _of_acl("round", exact=True),
    _operator("cos", slope=1.0),
    _operator("sqrt", (0.0, 16.0), domain_start=0.0),
    _operator("erf", (-4.5, 4.5)),
    _operator("log1p", (-1.0, 4.0), domain_start=-1.0),
    _operator("expm1", (-18.0, 18.0)),
    _operator("reciprocal", (-4.0, 4.0)),
    _operator("floor", exact=True),
    _operator("ceil", exact=True),
    _operator("tanh", (-10.0, 10.0)),
    _operator("logistic", (-20.0, 20.0)),
]

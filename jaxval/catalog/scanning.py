"""Operators that walk along one axis."""

import functools
import itertools
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.bounds.operands import flushable
from jaxval.catalog import axes, common, summing
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.attributes import parse_flag, parse_int
from jaxval.core.call import Call
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.reference import scanning


def _check_index(shapes: Shapes, attrs: Attrs) -> None:
    axes.check_axis(shapes, attrs)
    (shape,), axis = shapes, attrs["axis"]
    require(shape[axis] != 0, f"axis {axis} of shape {shape} holds nothing")


def _index_bound(reference: Reference, call: Call, model: Model) -> Enclosure:
    (x,) = call.inputs
    index = exactly(reference(x, **call.attrs))
    flushed = (
        flushable(np.asarray(x, np.float64), model) if element_type(call.dtype).is_float else None
    )
    if flushed is None:
        return index
    other = reference(np.where(flushed, np.zeros_like(x), x), **call.attrs)
    return index.also(other, other, other != index.value)


def _cumsum_bound(call: Call, model: Model) -> Enclosure:
    walk = {name: call.attrs[name] for name in ("axis", "exclusive", "reverse")}
    return summing.enclose_total(call, model, functools.partial(scanning.cumsum, **walk))


def _operator(
    reference: Reference, flags: tuple[str, ...], *more: Attrs, **fields: Any
) -> Operator:
    """Its sketches take every setting of the `flags`, and `more` attributes."""
    settings = itertools.product((False, True), repeat=len(flags))
    options = [*(dict(zip(flags, setting)) for setting in settings), *more]
    return axes.along_rows(Operator, options, options)(
        reference=reference,
        dtypes=common.NUMBERS,
        attributes={"axis": parse_int()} | dict.fromkeys(flags, parse_flag),
        **fields,
    )


def _index_operator(reference: Reference, largest: bool) -> Operator:
    return _operator(
        reference,
        ("keepdims", "select_last_index"),
        {},
        bound=functools.partial(_index_bound, reference),
        output_shape=scanning.index_shape,
        output_dtype=lambda dtype, attrs: "int32",
        gives_indices=True,
        check=_check_index,
        invalid=(*axes.INVALID_AXIS, Invalid("holds nothing", ((2, 0),), {"axis": 1})),
        fills=common.FOR_EXTREMES_OF_ROWS,
        inputs=functools.partial(axes.extreme_inputs, largest),
    )


OPERATORS = [
    _index_operator(scanning.argmin, largest=False),
    _index_operator(scanning.argmax, largest=True),
    _operator(
        scanning.cumsum,
        ("exclusive", "reverse"),
        {"mixed_precision": False},
        bound=_cumsum_bound,
        fills=common.FOR_SUMS,
        # Some backends scan by halves, which takes a known length.
        growth=axes.grow_others,
    ),
]

"""Operators that walk along one axis."""

import functools
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Picks, exactly
from jaxval.bounds.model import Model
from jaxval.bounds.operands import flushable
from jaxval.cases.space import FLAG
from jaxval.catalog import axes, common, summing
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.attributes import parse_flag, parse_int
from jaxval.core.call import Call
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import values_of
from jaxval.reference import scanning

_TIES_TOLD_APART = 8


def _check_index(shapes: Shapes, attrs: Attrs) -> None:
    axes.check_axis(shapes, attrs)
    (shape,), axis = shapes, attrs["axis"]
    require(shape[axis] != 0, f"axis {axis} of shape {shape} holds nothing")


def _index_bound(reference: Reference, call: Call, model: Model) -> Enclosure:
    (x,), is_float = call.inputs, element_type(call.dtype).is_float
    index = exactly(reference(x, **call.attrs))
    if "any-ties" in model.allow:
        index = _with_ties(index, values_of(x), call.attrs["axis"] % x.ndim)
    flushed = flushable(np.asarray(x, np.float64), model) if is_float else None
    if flushed is None:
        return index
    other = reference(np.where(flushed, np.zeros_like(x), x), **call.attrs)
    return replace(index.also(other, other, other != index.value), picks=None)


def _with_ties(index: Enclosure, x: np.ndarray, axis: int) -> Enclosure:
    """`index`, and the others at which `x` is the same. Past a few, only its picks tell."""
    rows = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    chosen = np.take_along_axis(rows, index.value.astype(np.intp).reshape(*rows.shape[:-1], 1), -1)
    ties = (rows == chosen) | (np.isnan(rows) & np.isnan(chosen))
    last = (ties.shape[-1] - 1 - ties[..., ::-1].argmax(-1)).reshape(index.value.shape)
    for turn in range(1, _TIES_TOLD_APART + 1):
        first = ties.argmax(-1, keepdims=True)
        low, where = (each.reshape(last.shape) for each in (first, ties.any(-1)))
        index = index.also(low, last if turn == _TIES_TOLD_APART else low, where)
        np.put_along_axis(ties, first, False, -1)
    return replace(index, picks=Picks(np.asarray(x, np.float64), axis))


def _cumsum_bound(call: Call, model: Model) -> Enclosure:
    walk = {name: call.attrs[name] for name in ("axis", "exclusive", "reverse")}
    return summing.enclose_total(call, model, functools.partial(scanning.cumsum, **walk))


def _grow_others(shapes: Shapes, attrs: Attrs) -> Shapes:
    """Some backends scan by halves, which takes a known length."""
    rank = len(shapes[0])
    return (tuple(int(axis != attrs["axis"] % rank) for axis in range(rank)),)


def _record(flags: tuple[str, ...], more: Attrs) -> functools.partial[Operator]:
    """Its space has the `flags`, and `more` factors."""
    parsers = {"axis": parse_int()} | dict.fromkeys(flags, parse_flag)
    space = axes.along_an_axis(dict.fromkeys(flags, FLAG) | more, paths=flags)
    return functools.partial(
        axes.along_rows, space=space, dtypes=common.NUMBERS, attributes=parsers
    )


def _index_operator(reference: Reference, largest: bool) -> Operator:
    return _record(("keepdims", "select_last_index"), {})(
        reference=reference,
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
    _record(("exclusive", "reverse"), common.MIXED_PRECISION)(
        reference=scanning.cumsum,
        bound=_cumsum_bound,
        fills=common.FOR_SUMS,
        growth=_grow_others,
    ),
]

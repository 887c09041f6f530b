"""From a case to the call that it stands for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxval.cases.code_fills import codes, fitted_qinfo, integers
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.core.call import Call, Shape, storage_of
from jaxval.core.case import FITTED, Case
from jaxval.core.dtypes import QUANTIZED, is_float
from jaxval.core.quantized import QArray, QuantInfo

if TYPE_CHECKING:
    from jaxval.catalog.record import Operator

GIVEN = "given"
"""The fill of a case whose inputs are the user's own."""
ORDINARY_FILLS = (
    *(GIVEN, "normal", "positive", "span", "uniform", "centered"),
    *("same", "level", "small"),
)
"""Dense random values with nothing planted among them, the plainest first."""


@dataclass(frozen=True)
class Request:
    """What an operator's record is asked for: inputs of `shapes`, filled as `fill` says."""

    fill: str
    shapes: tuple[Shape, ...]
    attrs: dict[str, Any]
    per_channel: bool
    draw: Draw
    """For the first input. `dataclasses.replace` adapts it to the others."""


def tensor(fill: str, draw: Draw) -> Any:
    """One input of any dtype."""
    if draw.dtype in QUANTIZED:
        return codes(fill, draw)
    if draw.dtype == "bool":
        return np.asarray(draw.signs() > 0)
    return (floats if is_float(storage_of(draw.dtype)) else integers)(fill, draw)


def filled_alike(**hints: Any) -> Callable[[Request], tuple[Any, ...]]:
    """Gives every input the requested fill. `hints` are fields of `Draw`."""
    return lambda request: tuple(
        tensor(request.fill, replace(request.draw, shape=shape, **hints))
        for shape in request.shapes
    )


def is_ordinary(case: Case) -> bool:
    return bool(case.fill.recipe) or case.fill.name in ORDINARY_FILLS


def make_call(operator: "Operator", case: Case) -> Call:
    program = case.program
    attrs = operator.defaults | dict(program.attrs)
    terms = max(operator.terms(program.shapes, attrs), 1)
    draw = Draw(case.generator(), program.shapes[0], program.dtype, terms)
    if case.fill.recipe:
        return _follow_recipe(dict(case.fill.recipe), program.shapes, attrs, draw)
    request = Request(case.fill.name, program.shapes, attrs, program.per_channel, draw)
    call = Call(operator.inputs(request), attrs)
    if attrs.get("out_qinfo") != FITTED:
        return call
    given = call.lead.qinfo if isinstance(call.lead, QArray) else QuantInfo(1.0)
    draw = replace(draw, dtype=operator.output_dtype(program.dtype, attrs))
    real = operator.real_result(call)
    if not (program.per_channel and operator.per_axis):
        return call.with_attrs(out_qinfo=fitted_qinfo(case.fill.name, real, given, draw))
    channels = np.moveaxis(real, attrs["axis"], 0)
    fitted = [fitted_qinfo(case.fill.name, np.ravel(each), given, draw) for each in channels]
    return call.with_attrs(out_qinfo=stacked(fitted))


def stacked(qinfos: list[QuantInfo]) -> QuantInfo:
    return QuantInfo([each.scale for each in qinfos], [each.zero_point for each in qinfos])


def _follow_recipe(
    recipe: dict[str, Any], shapes: tuple[Shape, ...], attrs: dict[str, Any], draw: Draw
) -> Call:
    """Uniform values in a given `range`, under given `qinfos`. An input past those is a bias."""
    storage, qinfos = storage_of(draw.dtype), recipe.get("qinfos", ())
    low, high = recipe["range"]

    def uniform(shape: Shape) -> np.ndarray:
        if is_float(storage):
            return draw.rng.uniform(low, high, shape).astype(storage)
        return draw.rng.integers(low, high, shape, storage, endpoint=True)

    if not qinfos:
        return Call(tuple(map(uniform, shapes)), attrs)
    inputs: list[Any] = [QArray(uniform(shape), qinfo) for shape, qinfo in zip(shapes, qinfos)]
    if len(shapes) > len(qinfos):
        steps = [max(abs(end - qinfo.zero_point) for end in (low, high)) for qinfo in qinfos]
        room = 2**31 - 1 - draw.terms * int(np.prod(steps))
        lowest, highest = recipe["bias_range"]
        bias = draw.rng.integers(lowest, highest, shapes[-1], endpoint=True)
        inputs.append(np.clip(bias, -room, room).astype(np.int32))
    fitted = {"out_qinfo": recipe["out_qinfo"]} if attrs.get("out_qinfo") == FITTED else {}
    return Call(tuple(inputs), attrs | fitted)

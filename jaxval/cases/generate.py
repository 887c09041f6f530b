"""From a case to the call that it stands for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from jaxval.cases.code_fills import codes, integers
from jaxval.cases.draw import Draw, Fit, Request
from jaxval.cases.float_fills import floats
from jaxval.cases.recoding import recoded
from jaxval.cases.registry import FILLS, FillRule, declare, find
from jaxval.core.attributes import Attrs
from jaxval.core.call import Call, Shape, Shapes
from jaxval.core.case import FINITE, FITTED, Case
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, dtype_of, values_of, with_values

GIVEN, BALANCED = "given", "balanced"
DENSE_FILLS = (GIVEN, "normal", BALANCED)
"""Those whose roundings do not line up, as the second judge requires."""
ORDINARY_FILLS = (
    *(*DENSE_FILLS, "factors", "positive", "positive_factors", "span", "uniform", "centered"),
    *("same", "level", "small", "slight"),
)
"""Dense random values with nothing planted among them, the plainest first."""

# These have no form: their values come from the user, or from the recipe in the case.
declare(
    FillRule(GIVEN, "your own arrays"),
    FillRule("acl", "uniform values in Arm Compute Library's range"),
    FillRule("acl-2", "uniform values, under Arm Compute Library's second quantization"),
)


class Fillable(Protocol):
    """What `make_call` needs of an operator's record."""

    @property
    def defaults(self) -> Attrs: ...
    @property
    def per_axis(self) -> bool: ...
    @property
    def terms(self) -> Callable[[Shapes, Attrs], int]: ...
    @property
    def inputs(self) -> Callable[[Request], tuple[HostTensor, ...]]: ...
    @property
    def output_dtype(self) -> Callable[[str, Attrs], str]: ...
    def real_result(self, call: Call) -> np.ndarray: ...


def tensor(fill: str, draw: Draw) -> HostTensor:
    """One input of any dtype."""
    if draw.type.is_quantized:
        return codes(fill, draw)
    if draw.type.storage == np.bool_:
        return np.asarray(draw.signs() > 0)
    return floats(fill, draw) if draw.type.is_float else integers(fill, draw)


def tensors(
    fill: str, draws: Sequence[Draw], each: Callable[[str, Draw], HostTensor] = tensor
) -> tuple[HostTensor, ...]:
    """Inputs that play the same part, as those of a sum or a concatenation do."""
    pair = find(fill).pair
    if pair and len(draws) == 2 and not draws[0].type.is_quantized:
        return pair(*draws)
    first, *others = (each(fill, draw) for draw in draws)
    if fill == "same" and isinstance(first, QArray):
        others = [with_values(first, values_of(other)) for other in others]
    return first, *others


def filled_alike(request: Request) -> tuple[HostTensor, ...]:
    """A record's `inputs`, if every input gets the requested fill."""
    return tensors(request.fill, request.draws)


def filled_over(span: tuple[float, float]) -> Callable[[Request], tuple[HostTensor, ...]]:
    """As `filled_alike`, for an operator that does something of interest over `span`."""
    return lambda request: tensors(request.fill, [replace(d, span=span) for d in request.draws])


def is_ordinary(case: Case) -> bool:
    return _has_range(case) or case.fill.name in ORDINARY_FILLS or is_dense(case)


def _has_range(case: Case) -> bool:
    return "range" in dict(case.fill.recipe)


def is_dense(case: Case) -> bool:
    return case.fill.name.partition(".")[0] in DENSE_FILLS


def make_call(operator: Fillable, case: Case) -> Call:
    program, fill = case.program, case.fill.name
    attrs = operator.defaults | dict(program.attrs)
    terms = max(operator.terms(program.shapes, attrs), 1)
    draw = Draw(case.generator(), program.shapes[0], program.dtype, terms)
    request = Request(fill, program.shapes, attrs, program.per_channel, draw, program.variants)
    if _has_range(case):
        return _follow_recipe(dict(case.fill.recipe), request)
    inputs = operator.inputs(request)
    inputs = recoded(inputs, dict(case.fill.recipe), terms) if case.fill.recipe else inputs
    call = Call(tuple(map(_finite, inputs)) if FINITE in program.variants else inputs, attrs)
    if attrs.get("out_qinfo") != FITTED:
        return call
    given = call.lead.qinfo if isinstance(call.lead, QArray) else QuantInfo(1.0)
    draw = replace(draw, dtype=operator.output_dtype(program.dtype, attrs))
    real = operator.real_result(call)
    if not (program.per_channel and operator.per_axis):
        return call.with_attrs(out_qinfo=_fitted(fill, real, given, draw))
    channels = np.moveaxis(real, attrs["axis"], 0)
    fitted = [_fitted(fill, np.ravel(channel), given, draw) for channel in channels]
    return call.with_attrs(out_qinfo=stacked(fitted))


def _finite(x: HostTensor) -> HostTensor:
    """NaN becomes 1, and an infinity the largest number of its sign."""
    format = element_type(dtype_of(x)).format
    if isinstance(x, QArray) or format is None or np.isfinite(x).all():
        return x
    wide = np.nan_to_num(x.astype(np.float64), nan=1, posinf=format.max, neginf=-format.max)
    return np.asarray(wide).astype(x.dtype)


def stacked(qinfos: list[QuantInfo]) -> QuantInfo:
    return QuantInfo([each.scale for each in qinfos], [each.zero_point for each in qinfos])


def _fitted(fill: str, real: np.ndarray, given: QuantInfo, draw: Draw) -> QuantInfo:
    """An operator with `inputs` of its own may have fills that the registry lacks."""
    finite = real[np.isfinite(real)]
    output = FILLS[fill].output if fill in FILLS else Fit.spanning
    qinfo = output(Fit(finite, given, draw)) if finite.any() else given
    return QuantInfo(qinfo.scale) if draw.type.is_symmetric else qinfo


def _follow_recipe(recipe: Attrs, request: Request) -> Call:
    """Uniform values in a given `range`, under given `qinfos`. An input past those is a bias."""
    draw, shapes, attrs = request.draw, request.shapes, request.attrs
    storage, qinfos = draw.type.storage, recipe.get("qinfos", ())
    low, high = recipe["range"]

    def uniform(shape: Shape) -> np.ndarray:
        if draw.type.is_float:
            return draw.rng.uniform(low, high, shape).astype(storage)
        return draw.rng.integers(low, high, shape, storage, endpoint=True)

    if not qinfos:
        return Call(tuple(map(uniform, shapes)), attrs)
    inputs: list[HostTensor] = [
        QArray(uniform(shape), qinfo) for shape, qinfo in zip(shapes, qinfos)
    ]
    if len(shapes) > len(qinfos):
        # The bias must leave room in an int32 for the largest sum.
        steps = [max(abs(end - qinfo.zero_point) for end in (low, high)) for qinfo in qinfos]
        room = np.iinfo(np.int32).max - draw.terms * int(np.prod(steps))
        lowest, highest = recipe["bias_range"]
        bias = draw.rng.integers(lowest, highest, shapes[-1], endpoint=True)
        inputs.append(np.clip(bias, -room, room).astype(np.int32))
    fitted = {"out_qinfo": recipe["out_qinfo"]} if attrs.get("out_qinfo") == FITTED else {}
    return Call(tuple(inputs), attrs | fitted)

"""Conversions between dtypes, and between real values and 8-bit codes."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.conversion import (
    enclose_cast,
    enclose_dequantized,
    enclose_quantized,
    enclose_requantized,
)
from jaxval.bounds.grid import ulp
from jaxval.cases.draw import Draw
from jaxval.cases.generate import Request, stacked, tensor
from jaxval.catalog import blocks, common, unary
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import Choice, optional, parse_int
from jaxval.core.call import Call, storage_of
from jaxval.core.dtypes import FLOATS, FORMATS, QUANTIZED
from jaxval.core.errors import require
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import conversion
from jaxval.reference.quantization import real_values

_PLAIN = (*FLOATS, "int32", "bool")
_QINFO = {"out_qinfo": QuantInfo(0.5, 3)}
_CHANNELS = (((6, 6, 6), 0), ((2, 5, 7, 3), 1), ((3, 261), -1), ((9, 9, 9), -2))
# `fitted_qinfo` gives a meaning to the names that are no fills of floats.
_QUANTIZE_FILLS = {
    "normal": "normal",
    "ties": "ties",
    "saturating": "span",
    "special": "special",
    "positive": "positive",
    "moderate": "moderate",
    "negative": "negative",
    "binades": "binades",
    "coarse": "span",
}


def _sketches(targets: tuple[str, ...]) -> Iterator[Sketch]:
    """Each target gets every fill, and the shapes take turns."""
    yield from (Sketch(((3, 5, 67 + i),), {"to": to}) for i, to in enumerate(targets))
    for sketch, to in zip(unary.sketches(), itertools.cycle(targets)):
        yield sketch._replace(attrs={"to": to})


def _variations(targets: tuple[str, ...], random: Random) -> Iterator[Sketch]:
    for sketch in unary.variations(random):
        yield sketch._replace(attrs={"to": random.choice(targets)})


def _record(name: str, targets: tuple[str, ...], **changes: Any) -> Operator:
    fields: dict[str, Any] = {
        "output_dtype": lambda dtype, attrs: attrs["to"] or dtype,
        "attributes": {"to": Choice(*targets)},
        "sketches": functools.partial(_sketches, targets),
        "variations": functools.partial(_variations, targets),
        "fills": common.by_dtype((), unary.CODE_FILLS),
        "real_reference": lambda x, **attrs: x.astype(np.float64),
    }
    return unary.record(name, getattr(conversion, name), **fields | changes)


def _per_axis_record(name: str, targets: tuple[str, ...], **changes: Any) -> Operator:
    def sketches() -> Iterator[Sketch]:
        yield from _sketches(targets)
        for (shape, axis), to in zip(_CHANNELS, itertools.cycle(targets)):
            yield Sketch((shape,), {"to": to, "axis": axis}, needs="per_channel")

    def split(call: Call, pieces: int) -> Iterator[blocks.Block]:
        return iter(()) if _qinfo(call).per_channel else blocks.elementwise(call, pieces)

    parsers = {"to": Choice(*targets), "axis": parse_int(), "out_qinfo": _parse_any_qinfo}
    return _record(
        name,
        targets,
        attributes=parsers,
        extras=("axis",),
        per_axis=True,
        check=_check_axis,
        check_values=_check_channels,
        sketches=sketches,
        split=split,
        **changes,
    )


def _parse_any_qinfo(argument: str, value: Any) -> QuantInfo:
    require(isinstance(value, QuantInfo), f"{argument} must be a QuantInfo, got {value!r}")
    return value


def _qinfo(call: Call) -> QuantInfo:
    return call.attrs.get("out_qinfo") or call.lead.qinfo


def _check_axis(shapes: Shapes, attrs: Attrs) -> None:
    if attrs["axis"] != -1:
        common.require_axes("axis", [attrs["axis"]], shapes[0])


def _check_channels(call: Call) -> None:
    qinfo, (shape,), axis = _qinfo(call), call.shapes, call.attrs["axis"]
    if qinfo.per_channel:
        require(
            shape and shape[axis] == len(qinfo.scale),
            f"the scale has {len(qinfo.scale)} entries, not one for each index of axis {axis} "
            f"of shape {shape}",
        )


def _dequantize_inputs(request: Request) -> tuple[Any]:
    draw, axis = request.draw, request.attrs["axis"]
    if not request.per_channel:
        return (tensor(request.fill, draw),)
    *others, count = np.moveaxis(np.empty(draw.shape, bool), axis, -1).shape
    channels = [tensor(request.fill, replace(draw, shape=tuple(others))) for _ in range(count)]
    values = np.stack([each.values for each in channels], axis)
    return (QArray(values, stacked([each.qinfo for each in channels])),)


def _quantize_inputs(request: Request) -> tuple[Any]:
    draw = request.draw
    if request.fill == "ties":
        # Eighths of the scale that is fitted to them, which is a power of two.
        eighths = draw.rng.integers(-800, 801, draw.shape) * 2.0 ** draw.rng.integers(-12, 3)
        return (np.asarray(eighths).astype(storage_of(draw.dtype)),)
    return (tensor(_QUANTIZE_FILLS[request.fill], draw),)


def _cast_inputs(request: Request) -> tuple[Any]:
    draw, to = request.draw, request.attrs["to"]
    if request.fill == "midpoints":
        return (_midpoints(draw, to),)
    return (tensor(request.fill, replace(draw, span=(-(2.0**31), 2.0**31))),)


@np.errstate(all="ignore")
def _midpoints(draw: Draw, to: str) -> np.ndarray:
    """Values halfway between two of dtype `to`, and their neighbours. Some are zero."""
    wide = draw.rng.choice([-1, 0, 1], draw.shape, p=[0.45, 0.1, 0.45]) * np.exp2(
        draw.rng.uniform(0 if draw.dtype == "int32" else -27, 30, draw.shape)
    )
    spacing = ulp(wide, FORMATS[to]) if to in FORMATS else 1.0
    step = ulp(wide, FORMATS[draw.dtype]) if draw.dtype in FORMATS else 1.0
    middle = (np.floor(wide / spacing) + 0.5) * spacing + step * draw.rng.integers(
        -1, 2, draw.shape
    )
    return np.where(wide == 0, 0.0, middle).astype(storage_of(draw.dtype))


def _cast_fills(dtype: str, attrs: dict[str, Any]) -> tuple[str, ...]:
    if dtype == "bool":
        return ("uniform",)
    if dtype == "int32":
        return ("uniform", "midpoints", "limits", "small")
    return ("normal", "midpoints", "binades", "special", "ties", "span", "subnormal", "limits")


OPERATORS = [
    _per_axis_record(
        "quantize",
        QUANTIZED,
        bound=lambda call, model: enclose_quantized(
            call.inputs[0], call.attrs["out_qinfo"], call.attrs["axis"], model
        ),
        dtypes=FLOATS,
        invalid=(
            Invalid("out_qinfo", ((3,),)),
            Invalid("unknown to 'int8'", ((3,),), _QINFO | {"to": "int8"}),
            Invalid("x has dtype int32", ((3,),), _QINFO, "int32"),
            Invalid("scale has 2 entries", ((2, 3),), {"out_qinfo": QuantInfo([1, 2], [0, 5])}),
            Invalid("axis has 2", ((2, 3),), _QINFO | {"axis": 2}),
        ),
        fills=common.by_dtype(tuple(_QUANTIZE_FILLS)),
        inputs=_quantize_inputs,
    ),
    _per_axis_record(
        "dequantize",
        FLOATS,
        bound=lambda call, model: enclose_dequantized(call.lead, call.attrs["axis"]),
        dequantized=lambda call: (real_values(call.lead, call.attrs["axis"]),),
        inputs=_dequantize_inputs,
        dtypes=QUANTIZED,
        invalid=(
            Invalid("x has dtype float32", ((3,),)),
            Invalid("unknown to 'int32'", ((3,),), {"to": "int32"}, "qasymm8"),
        ),
        fills=common.by_dtype((), ("uniform", "high", "low", "outside", "narrow")),
    ),
    _record(
        "requantize",
        QUANTIZED,
        bound=lambda call, model: enclose_requantized(*call.inputs),
        dtypes=QUANTIZED,
        attributes={"to": optional(Choice(*QUANTIZED))},
        invalid=(
            Invalid("out_qinfo", ((3,),), dtype="qasymm8"),
            Invalid("x has dtype float32", ((3,),), _QINFO),
        ),
    ),
    _record(
        "cast",
        _PLAIN,
        bound=lambda call, model: enclose_cast(call.inputs[0], call.attrs["to"], model),
        dtypes=_PLAIN,
        invalid=(
            Invalid("unknown to 'qasymm8'", ((3,),), {"to": "qasymm8"}),
            Invalid("x has dtype qasymm8", ((3,),), {"to": "float32"}, "qasymm8"),
        ),
        fills=_cast_fills,
        inputs=_cast_inputs,
    ),
]

"""Conversions between dtypes, and between real values and codes."""

import functools
from dataclasses import replace

import numpy as np

from jaxval.bounds import conversion as bounds
from jaxval.bounds.block_codes import enclose_codes
from jaxval.bounds.block_products import enclose_block_values
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.code_fills import codes
from jaxval.cases.generate import Request, stacked, tensor
from jaxval.cases.sizes import ELEMENTWISE, shape_around
from jaxval.cases.space import Point, Space, one
from jaxval.catalog import axes, blocks, common, dynamic, unary
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.catalog.record.contract import NARROWING
from jaxval.core.attributes import AttrValue, Choice, DtypeChoice, optional, parse_flag, parse_int
from jaxval.core.call import Call
from jaxval.core.dtypes import (
    BLOCK_CODES,
    BLOCKED,
    BLOCKED_TYPES,
    CODE_TYPES,
    E8M0,
    FLOAT4,
    FLOAT8,
    FLOATS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    QUANTIZED,
    RARE_CODES,
    element_type,
)
from jaxval.core.errors import require
from jaxval.core.quantized import BlockInfo, HostTensor, QArray, QuantInfo, has_blocks
from jaxval.reference import conversion

_PLAIN = (*FLOATS, "int32", "bool")
_NARROW = (*NARROW_FLOATS, E8M0, *NARROW_INTEGERS)
_ONLY_BY_BLOCK = tuple(name for name in BLOCK_CODES if name not in CODE_TYPES.values())
# The inputs of each channel are drawn on their own, which is slow.
_MOST_CHANNELS = 300
_QINFO = {"out_qinfo": QuantInfo(0.5, 3)}
_QUANTIZE_FILLS = (
    *("normal", "ties", "saturating", "special", "positive", "moderate", "negative", "binades"),
    "coarse",
)
_CAST_FILLS = FillsByType(
    floats=("normal", "midpoints", "binades", "special", "ties", "span", "subnormal", "limits"),
    integers=("uniform", "midpoints", "limits", "small"),
)


def _channel_axis(point: Point) -> int:
    """Without a scale for each channel, the axis stays at its default."""
    if point["scales"] == "per tensor":
        return -1
    return point.turn("scales") % max(2 * point["rank"], 1) - point["rank"]


def _record(targets: tuple[str, ...]) -> functools.partial[Operator]:
    """Makes the record of a conversion whose attribute `to` is one of `targets`."""
    return functools.partial(
        unary.record,
        output_dtype=lambda dtype, attrs: attrs["to"] or dtype,
        attributes={"to": DtypeChoice(*targets)},
        space=unary.space(to=targets),
        real_reference=lambda x, **attrs: x.astype(np.float64),
    )


def _per_axis_record(
    targets: tuple[str, ...], rare: tuple[str, ...] = ()
) -> functools.partial[Operator]:
    def shapes(point: Point) -> Shapes:
        if point["scales"] == "per tensor" and point["axis"] == -1:
            return (shape_around(point),)
        require(point["rank"] and point["length"] <= _MOST_CHANNELS, "too many channels")
        return (shape_around(point, (point["axis"],)),)

    axis = one(_channel_axis, "each in turn")
    return functools.partial(
        _record(targets),
        attributes={
            "to": DtypeChoice(*targets, *rare),
            "axis": parse_int(),
            "out_qinfo": _parse_any_qinfo,
        },
        extras=("axis",),
        per_axis=True,
        check=_check_axis,
        check_values=_check_channels,
        space=Space(shapes, ELEMENTWISE | common.SCALES | {"to": targets, "axis": (axis,)}),
        split=lambda call, n: [] if np.ndim(_qinfo(call).scale) else blocks.elementwise(call, n),
    )


def _parse_any_qinfo(argument: str, value: AttrValue) -> QuantInfo:
    require(isinstance(value, QuantInfo), f"{argument} must be a QuantInfo, got {value!r}")
    return value


def _qinfo(call: Call) -> QuantInfo:
    return call.attrs.get("out_qinfo") or call.lead.qinfo


def _check_axis(shapes: Shapes, attrs: Attrs) -> None:
    if attrs["axis"] != -1:
        axes.check_axis(shapes, attrs)
    if isinstance(qinfo := attrs.get("out_qinfo"), BlockInfo):
        qinfo.check(shapes[0])
    else:
        require(attrs["to"] not in _ONLY_BY_BLOCK, f"{attrs['to']} codes need a BlockInfo")


def _code_dtype(dtype: str, attrs: Attrs) -> str:
    is_by_block = isinstance(attrs.get("out_qinfo"), BlockInfo) or attrs["to"] in _ONLY_BY_BLOCK
    return BLOCKED + element_type(attrs["to"]).storage.name if is_by_block else attrs["to"]


def _quantize_bound(call: Call, model: Model) -> Enclosure:
    x, qinfo = call.lead, call.attrs["out_qinfo"]
    if isinstance(qinfo, BlockInfo):
        return enclose_codes(x, conversion.quantize(x, **call.attrs), model)
    return bounds.enclose_quantized(x, qinfo, call.attrs["axis"], model)


def _dequantize_bound(call: Call, model: Model) -> Enclosure:
    if has_blocks(call.lead):
        return enclose_block_values(call.lead, call.attrs["to"], model)
    return bounds.enclose_dequantized(call.lead, call.attrs["axis"])


def _check_channels(call: Call) -> None:
    qinfo, (shape,), axis = _qinfo(call), call.shapes, call.attrs["axis"]
    if qinfo.per_channel:
        require(
            shape and shape[axis] == len(qinfo.scale),
            f"the scale has {len(qinfo.scale)} entries, not one for each index of axis {axis} "
            f"of shape {shape}",
        )


def _dequantize_inputs(request: Request) -> tuple[HostTensor]:
    draw, axis = request.draw, request.attrs["axis"]
    if not request.per_channel:
        return (tensor(request.fill, draw),)
    *others, count = np.moveaxis(np.empty(draw.shape, bool), axis, -1).shape
    channels = [codes(request.fill, replace(draw, shape=tuple(others))) for _ in range(count)]
    values = np.stack([each.values for each in channels], axis)
    return (QArray(values, stacked([each.qinfo for each in channels])),)


def _converted_inputs(request: Request) -> tuple[HostTensor]:
    draw = replace(request.draw, converted_to=request.attrs["to"])
    if not element_type(draw.converted_to).is_quantized:
        draw = replace(draw, span=(-(2.0**31), 2.0**31))
    return (tensor(request.fill, draw),)


OPERATORS = [
    _per_axis_record(QUANTIZED, RARE_CODES + _ONLY_BY_BLOCK)(
        reference=conversion.quantize,
        bound=_quantize_bound,
        output_dtype=_code_dtype,
        dtypes=FLOATS,
        invalid=(
            Invalid("out_qinfo", ((3,),)),
            Invalid("unknown to 'int32'", ((3,),), _QINFO | {"to": "int32"}),
            Invalid("x has dtype int32", ((3,),), _QINFO, "int32"),
            Invalid("scale has 2 entries", ((2, 3),), {"out_qinfo": QuantInfo([1, 2], [0, 5])}),
            Invalid("int4 codes need a BlockInfo", ((3,),), _QINFO | {"to": "int4"}),
            Invalid("axis has 2", ((2, 3),), _QINFO | {"axis": 2}),
        ),
        fills=FillsByType(_QUANTIZE_FILLS),
        inputs=_converted_inputs,
    ),
    _per_axis_record(FLOATS)(
        reference=conversion.dequantize,
        bound=_dequantize_bound,
        call_only_dtypes=BLOCKED_TYPES,
        inputs=_dequantize_inputs,
        dtypes=QUANTIZED,
        invalid=(
            Invalid("x has dtype float32", ((3,),)),
            Invalid("unknown to 'int32'", ((3,),), {"to": "int32"}, "qasymm8"),
        ),
        fills=FillsByType(codes=("uniform", "high", "low", "outside", "narrow")),
    ),
    _record(QUANTIZED)(
        reference=conversion.requantize,
        bound=lambda call, model: bounds.enclose_requantized(*call.inputs),
        dtypes=QUANTIZED,
        attributes={"to": optional(DtypeChoice(*CODE_TYPES))},
        invalid=(
            Invalid("out_qinfo", ((3,),), dtype="qasymm8"),
            Invalid("x has dtype float32", ((3,),), _QINFO),
        ),
    ),
    dynamic.QUANTIZE,
    _record(_PLAIN)(
        reference=conversion.cast,
        bound=lambda call, model: bounds.enclose_cast(call.inputs[0], model=model, **call.attrs),
        dtypes=_PLAIN,
        rare_dtypes=(*FLOAT8, FLOAT4),
        call_only_dtypes=_NARROW,
        attributes={
            "to": DtypeChoice(*_PLAIN, *_NARROW),
            "saturate": parse_flag,
            "round_mode": Choice("up", "down", "nearest"),
        },
        extras=tuple(NARROWING),
        invalid=(
            Invalid("unknown to 'qasymm8'", ((3,),), {"to": "qasymm8"}),
            Invalid("x has dtype qasymm8", ((3,),), {"to": "float32"}, "qasymm8"),
        ),
        fills=lambda dtype, attrs: ("uniform",) if dtype == "bool" else _CAST_FILLS(dtype, attrs),
        inputs=_converted_inputs,
    ),
]

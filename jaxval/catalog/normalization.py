"""Operators that divide a tensor by its spread."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.cases.generate import Request, tensor
from jaxval.cases.sizes import ONE
from jaxval.cases.space import OPTIONAL, Point, Space, among, each
from jaxval.catalog import axes, blocks, common, formulas, windows
from jaxval.catalog.common import Reference
from jaxval.catalog.formulas import Formula
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import Choice, parse_int, parse_real
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, values_of, with_values
from jaxval.reference import normalization
from jaxval.reference.normalization import channel_axis, grouped, trailing_axes
from jaxval.reference.quantization import real

LAYOUTS = common.LAYOUTS[2]
_AFFINE = ("scale", "bias")
_ATTRIBUTES = {"axis": parse_int(), "groups": parse_int(1), "epsilon": parse_real(0)}
_FLOAT_FILLS = (
    *("normal", "offset_rows", "faint", "sparse", "positive", "large_squares", "rows", "nan"),
    "zeros",
)


def _factors(names: tuple[str, ...], epsilon: float = 1e-5) -> dict[str, tuple[object, ...]]:
    epsilons = (epsilon, each("another", 1e-6, 1e-3, 0.25))
    return {**dict.fromkeys(names, OPTIONAL), "epsilon": epsilons, **common.MIXED_PRECISION}


def _parameters(point: Point, names: tuple[str, ...], shape: Shape) -> list[Shape]:
    return [shape for _ in itertools.takewhile(point.__getitem__, names)]


def _parameter_dtype(dtype: str) -> str:
    return "float32" if element_type(dtype).is_quantized else dtype


def _norm(record: Callable[..., Operator], formula: Formula) -> functools.partial[Operator]:
    return functools.partial(
        record,
        bound=functools.partial(formulas.formula_bound, formula),
        input_dtypes=lambda dtype: dict.fromkeys(range(1, 5), _parameter_dtype(dtype)),
        other_dtypes=lambda dtype: dict.fromkeys(range(1, 5), "float32"),
        attributes=_ATTRIBUTES,
        fills=FillsByType(_FLOAT_FILLS, axes.ROW_CODE_FILLS),
    )


def _inputs(request: Request, shape: Shape, over: Shape) -> tuple[HostTensor, ...]:
    """For statistics `over` these axes of the first input, when that is seen as `shape`."""
    level, dtype = math.sqrt(request.attrs["epsilon"]), _parameter_dtype(request.draw.dtype)
    x = tensor(request.fill, replace(request.draw, shape=shape, axes=over, epsilon_level=level))
    parameters = [tensor("normal", replace(draw, dtype=dtype)) for draw in request.draws[1:]]
    return with_values(x, values_of(x).reshape(request.shapes[0])), *parameters


def _require_shapes(names: tuple[str, ...], shapes: Shapes, expected: Shape) -> None:
    for name, shape in zip(names, shapes[1:]):
        require(shape == expected, f"{name} must have shape {expected}, got {shape}")


def _trailing_operator(reference: Reference, formula: Formula, names: tuple[str, ...]) -> Operator:
    def over(shapes: Shapes, attrs: Attrs) -> Shape:
        return trailing_axes(attrs["axis"], len(shapes[0]))

    def check(shapes: Shapes, attrs: Attrs) -> None:
        axes.check_axis(shapes, attrs)
        _require_shapes(names, shapes, shapes[0][attrs["axis"] :])

    def shapes(point: Point) -> Shapes:
        shape = axes.shape_at_axis(point)
        return shape, *_parameters(point, names, shape[point["axis"] :])

    return _norm(axes.along_rows, formula)(
        reference=reference,
        check=check,
        invalid=(
            *axes.INVALID_AXIS,
            Invalid("scale", ((2, 3), (2,))),
            Invalid("epsilon", ((2, 3),), {"epsilon": -1e-5}),
        ),
        space=axes.along_an_axis(_factors(names), shapes),
        inputs=lambda r: _inputs(r, r.shapes[0], over(r.shapes, r.attrs)),
        terms=lambda shapes, attrs: math.prod(shapes[0][attrs["axis"] :]),
        split=lambda call, n: blocks.along_any(call, n, range(over(call.shapes, call.attrs)[0])),
    )


def _image_operator(reference: Reference, formula: Formula, *statistics: str) -> Operator:
    """For an operator with a parameter for each channel, after the `statistics` if it takes any."""
    has_groups = reference is normalization.group_norm
    groups = {"groups": 2} if has_groups else {}

    def check(shapes: Shapes, attrs: Attrs) -> None:
        shape = shapes[0]
        require(len(shape) >= 2, f"x must have a batch and channels, got shape {shape}")
        channels = shape[channel_axis(attrs["layout"], len(shape))]
        count = attrs.get("groups", 1)
        common.require_divisible(f"groups {count}", count, "the channels", channels)
        _require_shapes((*statistics, *_AFFINE), shapes, (channels,))

    factors = windows.image() | _factors(_AFFINE)
    if has_groups:
        factors["groups"] = (among("2 to 4", 2, 3, 4), ONE, among("8 or 32", 32, 8), 37)

    def shapes(point: Point) -> Shapes:
        """The channels are those of one group."""
        channels = point["channels"] * (point["groups"] if has_groups else 1)
        parameters = [(channels,)] * len(statistics) + _parameters(point, _AFFINE, (channels,))
        return windows.image_shape(point, channels), *parameters

    def growth(shapes: Shapes, attrs: Attrs) -> Shapes:
        return windows.growth(attrs, (1, 1), channels=0), *[(0,)] * (len(shapes) - 1)

    def split(call: Call, pieces: int) -> list[blocks.Block]:
        free = _batch_axes(call.shapes[0], call.attrs) if statistics else [0]
        return blocks.along_any(call, pieces, free)

    return _norm(Operator, formula)(
        reference=reference,
        attributes=_ATTRIBUTES | {"layout": Choice(*LAYOUTS)},
        check=check,
        invalid=(
            Invalid("must have shape (4,)", ((1, 2, 2, 4), (2,), (2,)), groups),
            Invalid("channels", ((4,), (4,), (4,)), groups),
            *([Invalid("groups", ((1, 2, 2, 3),), groups)] if has_groups else []),
        ),
        space=Space(shapes, factors, ("layout", "channels", "groups", "batch")),
        inputs=_batch_inputs if statistics else _group_inputs,
        terms=lambda shapes, attrs: 1 if statistics else _group_terms(shapes, attrs),
        growth=growth,
        split=split,
    )


def _group_terms(shapes: Shapes, attrs: Attrs) -> int:
    shape, over = grouped(shapes[0], attrs.get("groups"), attrs["layout"])
    return math.prod(shape[axis] for axis in over)


def _group_inputs(request: Request) -> tuple[HostTensor, ...]:
    attrs = request.attrs
    return _inputs(request, *grouped(request.shapes[0], attrs.get("groups"), attrs["layout"]))


def _batch_axes(shape: Shape, attrs: Attrs) -> Shape:
    return tuple(axes.others(shape, [channel_axis(attrs["layout"], len(shape))]))


def _batch_inputs(request: Request) -> tuple[HostTensor, ...]:
    """The statistics are near those of `x`, but far enough off to tell which are used."""
    shape, rng = request.shapes[0], request.draw.rng
    over = _batch_axes(shape, request.attrs)
    x, _, _, *parameters = _inputs(request, shape, over)
    values = np.nan_to_num(real(x)) if 0 not in shape else np.ones([size or 1 for size in shape])
    deviation = values.std(over)
    mean = values.mean(over) + deviation * rng.uniform(-1, 1, deviation.shape)
    type = element_type(_parameter_dtype(request.draw.dtype))
    variance = np.minimum(deviation**2 * rng.uniform(0.3, 3, deviation.shape), type.highest)
    return x, mean.astype(type.storage), variance.astype(type.storage), *parameters


def _length_inputs(request: Request) -> tuple[HostTensor, ...]:
    draw, axis = request.draw, request.attrs["axis"] % len(request.shapes[0])
    level = request.attrs["epsilon"] / math.sqrt(draw.terms)
    return (tensor(request.fill, replace(draw, axes=(axis,), epsilon_level=level)),)


OPERATORS = [
    _trailing_operator(normalization.layer_norm, formulas.layer_norm, _AFFINE),
    _trailing_operator(normalization.rms_norm, formulas.rms_norm, _AFFINE[:1]),
    _image_operator(normalization.batch_norm, formulas.batch_norm, "mean", "variance"),
    _image_operator(normalization.instance_norm, formulas.group_norm),
    _image_operator(normalization.group_norm, formulas.group_norm),
    _norm(axes.along_rows, formulas.l2_normalize)(
        reference=normalization.l2_normalize,
        space=axes.along_an_axis(_factors((), 1e-12)),
        inputs=_length_inputs,
    ),
]

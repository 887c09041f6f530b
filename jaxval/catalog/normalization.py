"""Operators that divide a tensor by its spread."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.cases import row_fills
from jaxval.cases.generate import Request, tensor
from jaxval.catalog import axes, blocks, common
from jaxval.catalog.formulas import formula_operator
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import Choice, parse_flag, parse_int, parse_real
from jaxval.core.call import Call, Shape, storage_of
from jaxval.core.dtypes import QUANTIZED, float_format
from jaxval.core.errors import require
from jaxval.core.quantized import values_of, with_values
from jaxval.reference import normalization
from jaxval.reference.normalization import channel_axis, grouped, trailing_axes
from jaxval.reference.quantization import real

LAYOUTS = ("NHWC", "NCHW")
_AFFINE = ("scale", "bias")
_OPTIONS: list[Attrs] = [
    {},
    {"mixed_precision": False},
    {"epsilon": 0.25},
    {"epsilon": 1e-3},
    *[{}] * 4,
]
# N, H, W, the channels in a group, and the groups.
_IMAGES = (
    *((2, 2, 3, 2, 3), (2, 3, 2, 3, 2), (3, 4, 5, 1, 4), (1, 3, 3, 4, 1), (2, 1, 2, 2, 2)),
    *((1, 8, 8, 2, 16), (2, 3, 3, 3, 3), (1, 259, 17, 1, 2), (1, 2, 263, 3, 2), (259, 2, 2, 1, 2)),
    *((1, 2, 2, 7, 37), (1, 257, 261, 1, 1), (0, 2, 2, 2, 2)),
)


def _parameter_dtype(dtype: str) -> str:
    return "float32" if dtype in QUANTIZED else dtype


def _operator(reference: Any, **fields: Any) -> Operator:
    shared = {
        "input_dtypes": lambda dtype: dict.fromkeys(range(1, 5), _parameter_dtype(dtype)),
        "other_dtypes": lambda dtype: dict.fromkeys(range(1, 5), "float32"),
        "attributes": {
            "axis": parse_int(),
            "groups": parse_int(1),
            "epsilon": parse_real(0),
            "mixed_precision": parse_flag,
        }
        | fields.pop("attributes", {}),
        "fills": common.by_dtype(row_fills.SPREAD_FILLS, row_fills.CODE_FILLS),
    }
    return formula_operator(reference, **shared | fields)


def _parameters(request: Request, shapes: Shapes) -> list[Any]:
    draw = replace(request.draw, dtype=_parameter_dtype(request.draw.dtype))
    return [tensor("normal", replace(draw, shape=shape)) for shape in shapes]


def _inputs(request: Request, shape: Shape, over: Shape) -> tuple[Any, ...]:
    """For statistics `over` these axes of the first input, when that is seen as `shape`."""
    draw = replace(request.draw, shape=shape, axes=over)
    x = row_fills.spread(request.fill, draw, math.sqrt(request.attrs["epsilon"]))
    x = with_values(x, values_of(x).reshape(request.shapes[0]))
    return x, *_parameters(request, request.shapes[1:])


def _require_shapes(names: tuple[str, ...], shapes: Shapes, expected: Shape) -> None:
    for name, shape in zip(names, shapes[1:]):
        require(shape == expected, f"{name} must have shape {expected}, got {shape}")


def _affine_count(shape: Any, names: tuple[str, ...], fixed: frozenset[str]) -> int:
    """Most programs get every parameter, and all get those that the kernel cannot do without."""
    wanted = (len(names), 0, len(names), 1, len(names))[sum(shape) % 5]
    return max(wanted, len(fixed & {*names}))


def _trailing_operator(reference: Any, names: tuple[str, ...]) -> Operator:
    def over(shape: Shape, attrs: Attrs) -> Shape:
        return trailing_axes(attrs["axis"], len(shape))

    def check(shapes: Shapes, attrs: Attrs) -> None:
        axes.check_axis(shapes, attrs)
        _require_shapes(names, shapes, shapes[0][attrs["axis"] :])

    def arrange(sizes: Any, attrs: Attrs, fixed: frozenset[str]) -> tuple[Shapes, Attrs]:
        (shape,), _ = axes.arrange(sizes, attrs, fixed)
        return (shape, *[shape[attrs["axis"] :]] * _affine_count(shape, names, fixed)), attrs

    def split(call: Call, pieces: int) -> Iterator[blocks.Block]:
        leading = range(over(call.shapes[0], call.attrs)[0])
        return blocks.along_any(call, pieces, {axis: axis for axis in leading})

    return _operator(
        reference,
        check=check,
        invalid=(
            *axes.INVALID_AXIS,
            Invalid("scale", ((2, 3), (2,))),
            Invalid("epsilon", ((2, 3),), {"epsilon": -1e-5}),
        ),
        sketches=functools.partial(axes.row_sketches, _OPTIONS),
        variations=functools.partial(axes.row_variations, [{}, {"epsilon": 1e-6}]),
        arrange=arrange,
        inputs=lambda r: _inputs(r, r.shapes[0], over(r.shapes[0], r.attrs)),
        terms=lambda shapes, attrs: math.prod(shapes[0][attrs["axis"] :]),
        growth=axes.grow_all,
        split=split,
    )


def _image_sketch(sizes: Shape, has_groups: bool, **attrs: Any) -> Sketch:
    attrs |= {"groups": sizes[4]} if has_groups else {}
    return Sketch(sizes, attrs, "" if all(sizes) else "empty")


def _image_sketches(has_groups: bool) -> Iterator[Sketch]:
    for sizes, attrs, layout in zip(_IMAGES, itertools.cycle(_OPTIONS), itertools.cycle(LAYOUTS)):
        yield _image_sketch(sizes, has_groups, layout=layout, **attrs)


def _image_variations(has_groups: bool, random: Random) -> Iterator[Sketch]:
    for layout in LAYOUTS:
        small = [tuple(random.randint(2, 4) for _ in range(5)) for _ in range(4)]
        for sizes in (*small, *(shape for shape, _ in common.long_shapes(random, (5,)))):
            yield _image_sketch(
                sizes, has_groups, layout=layout, epsilon=random.choice((1e-5, 1e-3))
            )


def _image_operator(reference: Any, statistics: tuple[str, ...] = (), **fields: Any) -> Operator:
    """For an operator with a parameter for each channel, after any `statistics`."""
    has_groups = reference is normalization.group_norm
    groups = {"groups": 2} if has_groups else {}

    def check(shapes: Shapes, attrs: Attrs) -> None:
        shape = shapes[0]
        require(len(shape) >= 2, f"x must have a batch and channels, got shape {shape}")
        channels = shape[channel_axis(attrs["layout"], len(shape))]
        common.require_divisible(
            f"groups {attrs.get('groups')}", attrs.get("groups", 1), "the channels", channels
        )
        _require_shapes((*statistics, *_AFFINE), shapes, (channels,))

    def arrange(sizes: Shape, attrs: Attrs, fixed: frozenset[str]) -> tuple[Shapes, Attrs]:
        channels = sizes[3] * attrs.get("groups", sizes[4])
        shape = common.shape_in(attrs["layout"], dict(zip("NHWC", (*sizes[:3], channels))))
        count = len(statistics) + _affine_count(sizes, _AFFINE, fixed)
        return (shape, *[(channels,)] * count), attrs

    def growth(shapes: Shapes, attrs: Attrs) -> Shapes:
        return tuple(int(axis != "C") for axis in attrs["layout"]), *[(0,)] * (len(shapes) - 1)

    return _operator(
        reference,
        attributes={"layout": Choice(*LAYOUTS)},
        check=check,
        invalid=(
            Invalid("must have shape (4,)", ((1, 2, 2, 4), (2,), (2,)), groups),
            Invalid("channels", ((4,), (4,), (4,)), groups),
            *[Invalid("groups", ((1, 2, 2, 3),), groups)] * has_groups,
        ),
        sketches=functools.partial(_image_sketches, has_groups),
        variations=functools.partial(_image_variations, has_groups),
        arrange=arrange,
        growth=growth,
        **fields,
    )


def _groups(shape: Shape, attrs: Attrs) -> tuple[Shape, Shape]:
    return grouped(shape, attrs.get("groups"), attrs["layout"])


def _group_terms(shapes: Shapes, attrs: Attrs) -> int:
    shape, over = _groups(shapes[0], attrs)
    return math.prod(shape[axis] for axis in over)


def _group_operator(reference: Any) -> Operator:
    return _image_operator(
        reference,
        inputs=lambda request: _inputs(request, *_groups(request.shapes[0], request.attrs)),
        terms=_group_terms,
        split=lambda call, pieces: blocks.along_any(call, pieces, {0: 0}),
    )


def _batch_inputs(request: Request) -> tuple[Any, ...]:
    """The statistics are near those of `x`, but far enough off to tell which are used."""
    shape, rng = request.shapes[0], request.draw.rng
    over = tuple(
        i for i in range(len(shape)) if i != channel_axis(request.attrs["layout"], len(shape))
    )
    x, _, _, *parameters = _inputs(request, shape, over)
    values = np.nan_to_num(real(x)) if 0 not in shape else np.ones([size or 1 for size in shape])
    deviation = values.std(over)
    mean = values.mean(over) + deviation * rng.uniform(-1, 1, deviation.shape)
    storage = storage_of(_parameter_dtype(request.draw.dtype))
    variance = np.minimum(
        deviation**2 * rng.uniform(0.3, 3, deviation.shape), float_format(storage).max
    )
    return x, mean.astype(storage), variance.astype(storage), *parameters


def _split_batch(call: Call, pieces: int) -> Iterator[blocks.Block]:
    rank = len(call.shapes[0])
    others = (axis for axis in range(rank) if axis != channel_axis(call.attrs["layout"], rank))
    return blocks.along_any(call, pieces, {axis: axis for axis in others})


def _length_inputs(request: Request) -> tuple[Any, ...]:
    draw = replace(request.draw, axes=(request.attrs["axis"] % len(request.shapes[0]),))
    return (row_fills.spread(request.fill, draw, request.attrs["epsilon"] / math.sqrt(draw.terms)),)


OPERATORS = [
    _trailing_operator(normalization.layer_norm, _AFFINE),
    _trailing_operator(normalization.rms_norm, _AFFINE[:1]),
    _image_operator(
        normalization.batch_norm,
        ("mean", "variance"),
        inputs=_batch_inputs,
        split=_split_batch,
    ),
    _group_operator(normalization.instance_norm),
    _group_operator(normalization.group_norm),
    _operator(
        normalization.l2_normalize,
        check=axes.check_axis,
        invalid=axes.INVALID_AXIS,
        sketches=functools.partial(axes.row_sketches, _OPTIONS),
        variations=functools.partial(axes.row_variations, [{}, {"epsilon": 1e-6}]),
        arrange=axes.arrange,
        inputs=_length_inputs,
        terms=axes.terms,
        growth=axes.grow_all,
        split=axes.split,
    ),
]

"""What the records of operators that work along whole axes share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from jaxval.cases import sizes
from jaxval.cases.generate import Request, tensor
from jaxval.cases.space import Class, Point, Space, each, one
from jaxval.catalog import blocks, common
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.call import Call, Shape
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, values_of, with_values

INVALID_AXIS = (
    Invalid("axis", ((2, 3),), {"axis": 2}),
    Invalid("axis", ((2, 3),), {"axis": -3}),
    Invalid("axis", ((2, 3),), {"axis": (0, 1)}),
)
INVALID_AXES = (
    Invalid("axes", ((2, 3),), {"axes": (1, -1)}),
    Invalid("axes", ((2, 3),), {"axes": (2,)}),
    Invalid("Did you mean 'axes'", ((2, 3),), {"axis": 0}),
)
ROW_CODE_FILLS = (
    "uniform",
    "sparse",
    "centered",
    "narrow",
    "high",
    "saturating",
    "ties",
    "customary",
)
# Narrower columns are slow to read.
_NARROWEST_COLUMN = 1024
_PATHS = ("axis", "length", "rows")


def _inner_axis(point: Point) -> int:
    require(point["rank"] > 2, "there is no inner axis")
    return 1 + point.turn("rank") % (point["rank"] - 2)


def _several(label: str, fits: Callable[[Shape, int], bool]) -> Class:
    """Sets of axes that `fits` accepts: in order, or backwards with every other one negative."""

    def in_order(point: Point) -> Shape:
        rank = point["rank"]
        subsets = (s for n in range(2, rank + 1) for s in itertools.combinations(range(rank), n))
        fitting = [subset for subset in subsets if fits(subset, rank)]
        require(fitting, f"rank {rank} has no {label}")
        return fitting[point.turn("axes") // 2 % len(fitting)]

    def scrambled(point: Point) -> Shape:
        return tuple(a - point["rank"] * (i % 2) for i, a in enumerate(reversed(in_order(point))))

    return each(label, in_order, scrambled)


def _are_adjacent(axes: Shape) -> bool:
    return axes[-1] - axes[0] + 1 == len(axes)


def _alone(axis: Class) -> Class:
    rules = (value if callable(value) else lambda point, v=value: v for value in axis.values)
    return replace(axis, values=tuple(lambda point, r=rule: (r(point),) for rule in rules))


AXIS = (
    one(-1),
    one(lambda point: point["rank"] - 1, "the last"),
    each("the first", 0, lambda point: -point["rank"]),
    each("an inner one", _inner_axis, lambda point: _inner_axis(point) - point["rank"]),
)
AXES = (
    *map(_alone, AXIS),
    _several("all", lambda axes, rank: len(axes) == rank),
    _several("trailing ones", lambda s, rank: _are_adjacent(s) and s[0] > 0 and s[-1] == rank - 1),
    _several("leading ones", lambda s, rank: _are_adjacent(s) and s[0] == 0 and s[-1] < rank - 1),
    _several("inner ones", lambda s, rank: _are_adjacent(s) and s[0] > 0 and s[-1] < rank - 1),
    _several("ones that are apart", lambda axes, rank: not _are_adjacent(axes)),
)


def shape_at_axis(point: Point) -> Shape:
    return sizes.shape_around(point, (point["axis"],))


def along_an_axis(
    factors: Mapping[str, tuple[object, ...]],
    shapes: Callable[[Point], Shapes] = lambda point: (shape_at_axis(point),),
    paths: tuple[str, ...] = (),
) -> Space:
    """The space of an operator that works along one `axis`, and has these other `factors`."""
    return Space(shapes, {**sizes.AROUND_AN_AXIS, "axis": AXIS, **factors}, (*_PATHS, *paths))


def along_axes(factors: Mapping[str, tuple[object, ...]]) -> Space:
    return Space(
        lambda point: (sizes.shape_around(point, point["axes"]),),
        {**sizes.AROUND_AN_AXIS, "axes": AXES, **factors},
        ("axes", "length", "rows"),
    )


def axes_of(attrs: Attrs) -> Shape:
    return attrs["axes"] if "axes" in attrs else (attrs["axis"],)


def others(shape: Shape, axes: Iterable[int]) -> list[int]:
    """The axes of `shape` that are not among `axes`."""
    named = {axis % len(shape) for axis in axes}
    return [axis for axis in range(len(shape)) if axis not in named]


def check_axis(shapes: Shapes, attrs: Attrs) -> None:
    common.require_axes("axis", (attrs["axis"],), shapes[0])


def check_axes(shapes: Shapes, attrs: Attrs) -> None:
    common.require_axes("axes", attrs["axes"], shapes[0])


def terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(shapes[0][axis] for axis in axes_of(attrs))


def inputs(request: Request) -> tuple[HostTensor, ...]:
    return (tensor(request.fill, replace(request.draw, axes=axes_of(request.attrs))),)


def extreme_inputs(largest: bool, request: Request) -> tuple[HostTensor]:
    """Fills are made for the maximum, and mirrored for the minimum."""
    (x,) = inputs(request)
    if largest:
        return (x,)
    mirrored = -values_of(x) if request.draw.type.is_float else ~values_of(x)
    return (with_values(x, np.asarray(mirrored)),)


def split(call: Call, pieces: int) -> list[blocks.Block]:
    """Cuts one of the other axes. An operator with no `keepdims` keeps every axis."""
    shape, attrs = call.shapes[0], call.attrs
    for place, axis in enumerate(others(shape, axes_of(attrs))):
        if shape[axis] > 1:
            if place < axis:
                # It lies within a reduced axis. `reduced_parts` cuts the rows instead.
                pieces = min(pieces, math.prod(shape[axis:]) // _NARROWEST_COLUMN)
            position = axis if attrs.get("keepdims", True) else place
            return blocks.along(call, pieces, {0: axis}, position)
    return []


def split_together(call: Call, pieces: int) -> list[blocks.Block]:
    """Cuts one of the other axes on which all the inputs, and so the output, have one size."""
    free = others(call.shapes[0], axes_of(call.attrs))
    shared = (axis for axis in free if len({shape[axis] for shape in call.shapes}) == 1)
    return blocks.along_any(call, pieces, shared, len(call.inputs))


def grow_all(shapes: Shapes, attrs: Attrs) -> Shapes:
    return tuple((1,) * len(shape) for shape in shapes)


record = functools.partial(Operator, inputs=inputs, terms=terms, growth=grow_all, split=split)
"""Makes the record of an operator that works along whole axes."""
along_rows = functools.partial(record, check=check_axis, invalid=INVALID_AXIS)
"""The same along one `axis`."""

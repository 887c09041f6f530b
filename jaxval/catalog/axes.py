"""What the records of operators that work along whole axes share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.cases.generate import Request, tensor
from jaxval.catalog import blocks, common
from jaxval.catalog.record import Attrs, Invalid, Shapes, Sketch
from jaxval.core.call import Call, Shape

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
_ROWS = (
    ((5, 7), -1),
    ((6, 5), 0),
    ((3, 4, 5), 1),
    ((2, 3, 4, 8), 3),
    ((4, 4, 4), -3),
    ((3, 1), 1),
    ((16, 256), -1),
    ((263, 259), -1),
    ((3, 261, 5), -2),
    ((3, 4099), 1),
    ((70001,), 0),
    ((33001, 2), -1),
)


def axes_of(attrs: Attrs) -> Shape:
    return attrs["axes"] if "axes" in attrs else (attrs["axis"],)


def check_axis(shapes: Shapes, attrs: Attrs) -> None:
    common.require_axes("axis", (attrs["axis"],), shapes[0])


def check_axes(shapes: Shapes, attrs: Attrs) -> None:
    common.require_axes("axes", attrs["axes"], shapes[0])


def terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(shapes[0][axis] for axis in axes_of(attrs))


def inputs(request: Request) -> tuple[Any, ...]:
    return (tensor(request.fill, replace(request.draw, axes=axes_of(request.attrs))),)


def arrange(
    sizes: tuple[Shape, Shape], attrs: Attrs, fixed: frozenset[str]
) -> tuple[Shapes, Attrs]:
    """`sizes` is a shape and the axes that it was meant for. Pinned axes take over their sizes."""
    (shape, meant), axes = sizes, axes_of(attrs)
    if axes == meant or not axes:
        return (shape,), attrs
    rank = max(len(shape), *(-axis if axis < 0 else axis + 1 for axis in axes))
    reduced = {axis % len(shape) for axis in meant}
    pools = [
        sorted((size for i, size in enumerate(shape) if (i in reduced) == flag), reverse=True)
        for flag in (False, True)
    ]
    pinned = {axis % rank for axis in axes}
    # Turning the order by the sketch's size puts the long axis in each place, sooner or later.
    order = np.roll(np.arange(rank), sum(shape)).tolist()
    placed = {i: pools[i in pinned].pop(0) if pools[i in pinned] else 2 for i in order}
    return (tuple(placed[i] for i in range(rank)),), attrs


def split(call: Call, pieces: int) -> Iterator[blocks.Block]:
    """Cuts one of the other axes. An operator with no `keepdims` keeps every axis."""
    shape, attrs = call.shapes[0], call.attrs
    reduced = {axis % len(shape) for axis in axes_of(attrs)}
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    for axis in kept:
        if shape[axis] > 1:
            position = axis if attrs.get("keepdims", True) else kept.index(axis)
            # Narrow columns of an inner axis are slow to read; `reduced_parts` cuts the rows.
            inner = math.prod(shape[axis:]) if axis > min(reduced, default=axis) else math.inf
            return blocks.along(call, int(min(pieces, inner / 1024)), {0: axis}, position)
    return iter(())


def grow_all(shapes: Shapes, attrs: Attrs) -> Shapes:
    return tuple((1,) * len(shape) for shape in shapes)


def grow_others(shapes: Shapes, attrs: Attrs) -> Shapes:
    """Every axis of the only input grows, but for those that the operator works along."""
    (shape,) = shapes
    held = {axis % len(shape) for axis in axes_of(attrs)}
    return (tuple(int(axis not in held) for axis in range(len(shape))),)


def row_sketch(shape: Shape, axis: int, **attrs: Any) -> Sketch:
    return Sketch((shape, (axis,)), {"axis": axis, **attrs}, "empty" if 0 in shape else "")


def row_sketches(options: Sequence[Attrs]) -> Iterator[Sketch]:
    """Programs along one `axis`, which take the other attributes from `options` in turn."""
    for (shape, axis), attrs in zip(_ROWS, itertools.cycle(options)):
        yield row_sketch(shape, axis, **attrs)
    yield row_sketch((0, 4), 1)


def row_variations(options: Sequence[Attrs], random: Random) -> Iterator[Sketch]:
    for attrs in options:
        for rank in (1, 2, 4):
            shape = tuple(random.randint(2, 7) for _ in range(rank))
            yield row_sketch(shape, random.randrange(-rank, rank), **attrs)
        yield row_sketch((3, random.choice((1031, 2053, 513))), -1, **attrs)
    for shape, long in common.long_shapes(random, (2, 3)):
        for axis in (long, (long + 1) % len(shape)):
            yield row_sketch(
                shape, axis - len(shape) * random.randrange(2), **random.choice(options)
            )

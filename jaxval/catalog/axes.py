"""What the records of operators that work along whole axes share."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from jaxval.cases.generate import Request, tensor
from jaxval.catalog import blocks, common
from jaxval.catalog.record import Arranged, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import AttrValue
from jaxval.core.call import Call, Shape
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
ROW_CODE_FILLS = ("uniform", "sparse", "centered", "narrow", "high", "saturating", "ties")
# Narrower columns are slow to read.
_NARROWEST_COLUMN = 1024
_ROWS = (
    *(((5, 7), -1), ((6, 5), 0), ((3, 4, 5), 1), ((2, 3, 4, 8), 3), ((4, 4, 4), -3), ((3, 1), 1)),
    *(((16, 256), -1), ((263, 259), -1), ((3, 261, 5), -2), ((3, 4099), 1), ((70001,), 0)),
    ((33001, 2), -1),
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


def arrange(sizes: tuple[Shape, Shape], attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    """`sizes` is a shape and the axes that it was meant for. Pinned axes take over their sizes."""
    (shape, meant), axes = sizes, axes_of(attrs)
    if axes == meant or not axes:
        return (shape,), attrs
    rank = max(len(shape), *(-axis if axis < 0 else axis + 1 for axis in axes))
    kept = others(shape, meant)
    kept_sizes = sorted(shape[i] for i in kept)
    reduced_sizes = sorted(shape[i] for i in others(shape, kept))
    pinned, placed = {axis % rank for axis in axes}, [2] * rank
    # Turning the order by the sketch's size puts the long axis in each place, sooner or later.
    for axis in np.roll(np.arange(rank), sum(shape)):
        if left := reduced_sizes if axis in pinned else kept_sizes:
            placed[axis] = left.pop()
    return (tuple(placed),), attrs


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


def _row_sketch(shape: Shape, axis: int, **attrs: AttrValue) -> Sketch:
    return Sketch((shape, (axis,)), {"axis": axis, **attrs}, "empty" if 0 in shape else "")


def among_defaults(*options: Attrs) -> list[Attrs]:
    """`options` for sketches to take in turn, with the defaults before them and often after."""
    return [{}, *options, {}, {}, {}, {}]


def along_rows(options: Sequence[Attrs], varied: Sequence[Attrs]) -> functools.partial[Operator]:
    """Makes the record of an operator along one `axis`.

    Its sketches take the other attributes from `options` in turn, and its variations from `varied`.
    """

    def sketches() -> Iterator[Sketch]:
        for (shape, axis), attrs in zip(_ROWS, itertools.cycle(options)):
            yield _row_sketch(shape, axis, **attrs)
        yield _row_sketch((0, 4), 1)

    def variations(random: Random) -> Iterator[Sketch]:
        for attrs in varied:
            for rank in (1, 2, 4):
                shape = tuple(random.randint(2, 7) for _ in range(rank))
                yield _row_sketch(shape, random.randrange(-rank, rank), **attrs)
            yield _row_sketch((3, random.choice((1031, 2053, 513))), -1, **attrs)
        for shape, long in common.long_shapes(random, (2, 3)):
            for axis in (long, (long + 1) % len(shape)):
                signed = axis - len(shape) * random.randrange(2)
                yield _row_sketch(shape, signed, **random.choice(varied))

    return functools.partial(
        record, check=check_axis, invalid=INVALID_AXIS, sketches=sketches, variations=variations
    )


record = functools.partial(
    Operator, arrange=arrange, inputs=inputs, terms=terms, growth=grow_all, split=split
)
"""Makes the record of an operator that works along whole axes."""

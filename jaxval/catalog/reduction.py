"""Reductions over whole axes."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.generate import Request, tensor
from jaxval.catalog import blocks, common
from jaxval.catalog.record import ACL_ARITHMETICS, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import parse_flag, parse_ints
from jaxval.core.call import Call, Shape
from jaxval.core.errors import require
from jaxval.reference import reduction


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), axes = shapes, attrs["axes"]
    require(axes, "axes must name at least one axis")
    common.require_axes("axes", axes, shape)
    require(all(shape[axis] != 0 for axis in axes), f"axes {axes} of shape {shape} hold nothing")


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(shapes[0][axis] for axis in attrs["axes"])


def _mean_bound(call: Call, model: Model) -> Enclosure:
    axes, keepdims = call.attrs["axes"], call.attrs["keepdims"]
    mean = functools.partial(reduction.reduce_mean, axes=axes, keepdims=keepdims)
    add_up = functools.partial(np.sum, axis=axes, keepdims=keepdims)
    return common.enclose_average(call, model, mean, add_up, _terms(call.shapes, call.attrs), axes)


def _inputs(request: Request) -> tuple[Any, ...]:
    return (tensor(request.fill, replace(request.draw, axes=request.attrs["axes"])),)


def _arrange(
    sizes: tuple[Shape, Shape], attrs: Attrs, fixed: frozenset[str]
) -> tuple[Shapes, Attrs]:
    """`sizes` is a shape and the axes that it was meant for. Pinned axes take over their sizes."""
    (shape, meant), axes = sizes, attrs["axes"]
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


def _split(call: Call, pieces: int) -> Iterator[blocks.Block]:
    (shape,), attrs = call.shapes, call.attrs
    reduced = {axis % len(shape) for axis in attrs["axes"]}
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    for axis in kept:
        if shape[axis] > 1:
            position = axis if attrs["keepdims"] else kept.index(axis)
            # Narrow columns of an inner axis are slow to read; `reduced_parts` cuts the rows.
            inner = math.prod(shape[axis:]) if axis > min(reduced) else math.inf
            return blocks.along(call, int(min(pieces, inner / 1024)), {0: axis}, position)
    return iter(())


def _sketch(shape: Shape, axes: Shape, keepdims: bool = False, **attrs: Any) -> Sketch:
    needs = "empty" if 0 in shape else ""
    return Sketch((shape, axes), {"axes": axes, "keepdims": keepdims, **attrs}, needs)


def _sketches() -> Iterator[Sketch]:
    yield _sketch((5, 7), (1,))
    yield _sketch((6, 5), (0,), True)
    yield _sketch((9,), (0,))
    yield _sketch((3, 1, 4), (1,), True)
    yield _sketch((3, 4, 5), (-1,), True)
    yield _sketch((4, 4, 4), (-2,))
    yield _sketch((1, 6, 1, 5), (1,))
    yield _sketch((2, 5, 6, 3), (1, 2))
    yield _sketch((2, 3, 4, 8), (2, 3), True)
    yield _sketch((3, 4, 5, 6), (3, 1))
    yield _sketch((4, 3, 5, 2), (2, 0), True)
    yield _sketch((3, 3, 3, 3), (0, 2))
    yield _sketch((2, 3, 4, 5), (-1, 0, -3), True)
    yield _sketch((5, 2, 4, 3), (-4, -2))
    yield _sketch((3, 2, 4, 5), (3, 2, 1, 0))
    yield _sketch((4, 5), (0, 1), True)
    yield _sketch((2, 3, 2, 4, 3), (4, 0, 2))
    yield _sketch((263, 259), (1,))
    yield _sketch((261, 263), (0,))
    yield _sketch((3, 259, 5), (1,), True)
    yield _sketch((16, 256), (-1,))
    yield _sketch((32, 8, 8, 16), (1, 2), True)
    yield _sketch((3, 4099), (1,))
    yield _sketch((4101, 3), (0,))
    yield _sketch((70001,), (0,), True)
    yield _sketch((259, 2, 263), (0, 2))
    yield _sketch((66001, 2), (1,))
    yield _sketch((7, 6), (0,), mixed_precision=False)
    yield _sketch((3, 5, 4), (1, 2), mixed_precision=False)
    yield _sketch((0, 4), (1,))


def _variations(random: Random) -> Iterator[Sketch]:
    def sketch(shape: list[int], chosen: list[int]) -> Sketch:
        axes = [axis - len(shape) * (random.random() < 0.3) for axis in chosen]
        return _sketch(tuple(shape), tuple(random.sample(axes, len(axes))), random.random() < 0.5)

    for rank in range(1, 5):
        for count in range(1, rank + 1):
            for axes in itertools.combinations(range(rank), count):
                yield sketch([random.randint(1, 7) for _ in range(rank)], list(axes))
    sizes = (common.PAST_A_TILE, common.AROUND_TILES)
    for rank, choices, is_reduced in itertools.product((2, 3, 4), sizes, (True, False)):
        for axis in range(rank):
            shape = [
                random.choice(choices) if i == axis else random.randint(2, 3) for i in range(rank)
            ]
            others = [i for i in range(rank) if i != axis]
            chosen = random.sample(others, random.randint(not is_reduced, len(others)))
            yield sketch(shape, chosen + [axis] * is_reduced)
    for length in (1024, 1031, 2053, 4096, 8195):
        yield sketch([4, length], [1])
        yield sketch([length, 3], [0])


OPERATORS = [
    Operator(
        name="reduce_mean",
        reference=reduction.reduce_mean,
        bound=_mean_bound,
        output_shape=reduction.output_shape,
        attributes={"axes": parse_ints(), "keepdims": parse_flag, "mixed_precision": parse_flag},
        arithmetics=ACL_ARITHMETICS,
        check=_check,
        invalid=(
            Invalid("axes", ((2, 3),), {"axes": (1, -1)}),
            Invalid("axes", ((2, 3),), {"axes": (2,)}),
            Invalid("axes", ((2, 3),), {"axes": ()}),
            Invalid("Did you mean 'axes'", ((2, 3),), {"axis": 0}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=common.by_dtype(common.SUM_FILLS, common.SUM_CODE_FILLS),
        inputs=_inputs,
        terms=_terms,
        growth=lambda shapes, attrs: ((1,) * len(shapes[0]),),
        split=_split,
    )
]

"""Operators that move elements without computing on them."""

import itertools
import math
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.selection import enclose_moved
from jaxval.catalog import blocks, common
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import Choice, parse_ints, parse_padding, spatial_axes
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.errors import require
from jaxval.reference import movement

LAYOUTS = ("NHWC", "NCHW")


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), block, padding = shapes, attrs["block"], attrs["padding"]
    common.require_rank("x", shape, attrs["layout"])
    padded = tuple(shape[i] + sum(pair) for i, pair in zip(spatial_axes(attrs["layout"]), padding))
    require(
        not any(common.is_known(size) and size % step for size, step in zip(padded, block)),
        f"block {block} must divide the padded height and width, {padded}",
    )


def _arrange(sizes: dict[str, Any], attrs: Attrs, fixed: frozenset[str]) -> tuple[Shapes, Attrs]:
    """`sizes` counts blocks along the spatial axes."""
    inputs = {
        axis: common.input_size(sizes[axis], step, step, pair, 0)
        for axis, step, pair in zip("HW", attrs["block"], attrs["padding"])
    }
    return (common.shape_in(attrs["layout"], sizes | inputs),), attrs


def _split(call: Call, pieces: int) -> Iterator[blocks.Block]:
    (shape,), block = call.shapes, call.attrs["block"]
    output = movement.output_shape(shape, **call.attrs)
    parts = list(blocks.across_windows(call, pieces, output, block, block))
    channels = call.attrs["layout"].index("C")
    if parts or shape[channels] >= shape[0]:
        yield from parts or blocks.along(call, pieces, {0: channels}, channels)
        return
    firsts = np.arange(math.prod(block)) * shape[0]
    for part in blocks.along(call, pieces, {0: 0}, 0):
        images = np.arange(part.positions.start, part.positions.stop)
        yield part._replace(positions=np.add.outer(firsts, images).ravel())


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    steps = dict(zip("HW", attrs["block"]))
    return (tuple(steps.get(axis, 1) for axis in attrs["layout"]),)


def _sketches() -> Iterator[Sketch]:
    small = {"N": 2, "H": 3, "W": 4, "C": 3}
    for layout in LAYOUTS:
        uneven = {"block": (2, 3), "padding": ((1, 2), (3, 0)), "layout": layout}
        yield Sketch(small, uneven)
        yield Sketch(small, {"block": (3, 2), "layout": layout})
        yield Sketch({"N": 1, "H": 4, "W": 4, "C": 16}, {"block": (2, 2), "layout": layout})
        yield Sketch(small, {"block": (1, 1), "layout": layout})
        yield Sketch(small, {"block": (1, 4), "padding": ((0, 2), (5, 6)), "layout": layout})
        yield Sketch({"N": 259, "H": 1, "W": 263, "C": 1}, {"block": (1, 2), "layout": layout})
        yield Sketch({"N": 1, "H": 263, "W": 1, "C": 261}, uneven | {"block": (2, 1)})
    yield Sketch({"N": 3, "H": 1, "W": 1, "C": 2}, {"block": (17, 19), "padding": ((1, 1), (1, 1))})
    yield Sketch({"N": 1, "H": 1, "W": 33001, "C": 1}, {"block": (1, 2)})
    yield Sketch(small | {"N": 0}, {"block": (2, 2)}, needs="empty")


def _variations(random: Random) -> Iterator[Sketch]:
    def attrs(layout: str) -> Attrs:
        sides = tuple((random.randrange(5), random.randrange(5)) for _ in range(2))
        block = random.choice([(2, 2), *[(random.randint(1, 5), random.randint(1, 5))] * 3])
        return {
            "block": block,
            "padding": random.choice([((0, 0),) * 2, sides, sides]),
            "layout": layout,
        }

    for layout in LAYOUTS:
        for axis, choices in itertools.product("NHWC", (common.PAST_A_TILE, common.AROUND_TILES)):
            sizes = common.small_sizes(random, "NHWC", 3) | {axis: random.choice(choices)}
            yield Sketch(sizes, attrs(layout))
        for _ in range(16):
            yield Sketch(common.small_sizes(random, "NHWC"), attrs(layout))


OPERATORS = [
    Operator(
        name="space_to_batch",
        reference=movement.space_to_batch,
        bound=lambda call, model: enclose_moved(
            movement.space_to_batch(*call.inputs, **call.attrs)
        ),
        output_shape=movement.output_shape,
        dtypes=(*FLOATS, "int32", *QUANTIZED),
        attributes={
            "block": parse_ints(2, minimum=1),
            "padding": parse_padding(2),
            "layout": Choice(*LAYOUTS),
        },
        check=_check,
        invalid=(
            Invalid("block", ((1, 4, 5, 1),), {"block": (2, 2)}),
            Invalid("block", ((1, 4, 4, 1),), {"block": (0, 2)}),
            Invalid("padding", ((1, 4, 4, 1),), {"block": (2, 2), "padding": ((-2, 0), (0, 0))}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=common.by_dtype(
            ("normal", "special", "binades", "subnormal"), ("uniform", "low", "high")
        ),
        growth=_growth,
        runtime=("block", "padding"),
        split=_split,
    )
]

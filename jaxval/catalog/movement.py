"""Operators that move elements without computing on them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.selection import enclose_moved
from jaxval.catalog import axes, blocks, common, windows
from jaxval.catalog.common import Dimensions, Reference
from jaxval.catalog.record import Arranged, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import Choice, parse_int, parse_ints, parse_padding
from jaxval.core.call import Call, Shape
from jaxval.core.errors import require
from jaxval.reference import movement

LAYOUTS = common.LAYOUTS[2]
_MODES = ("DCR", "CRD")
_BLOCK = {"block": parse_ints(2, minimum=1), "layout": Choice(*LAYOUTS)}
# How many times N, H, W and C hold what they must be a multiple of, and the block or the groups.
_CHANNEL_SIZES = (
    *(((2, 3, 4, 5), 2), ((2, 3, 4, 5), 3), ((2, 2, 3, 2), 3), ((3, 4, 2, 3), 2)),
    *(((1, 4, 4, 16), 2), ((2, 3, 2, 3), 1), ((1, 1, 2, 2), 17), ((1, 2, 2, 1), 4)),
    *(((259, 1, 67, 1), 2), ((1, 263, 1, 67), 2), ((1, 3, 261, 2), 3), ((2, 2, 1, 259), 2)),
    *(((1, 1, 33001, 1), 2), ((0, 2, 2, 2), 2)),
)


def moving_operator(reference: Reference, **fields: Any) -> Operator:
    """The record of an operator whose output is its reference's, to the bit."""
    moving = functools.partial(
        Operator,
        bound=lambda call, model: enclose_moved(reference(*call.inputs, **call.attrs)),
        dtypes=common.NUMBERS,
        fills=common.FOR_MOVES,
        growth=axes.grow_all,
    )
    return moving(reference=reference, **fields)


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), block = shapes, attrs["block"]
    common.require_rank("x", shape, attrs["layout"])
    padded = windows.padded(shape, attrs)
    does_divide = not any(
        common.is_known(size) and size % step for size, step in zip(padded, block)
    )
    require(does_divide, f"block {block} must divide the padded height and width, {padded}")


def _arrange(sizes: Dimensions, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    """`sizes` counts blocks along the spatial axes."""
    block = attrs["block"]
    return (windows.input_shape(sizes | {"spare": 0}, attrs, block, block),), attrs


def _split(call: Call, pieces: int) -> list[blocks.Block]:
    (shape,), block = call.shapes, call.attrs["block"]
    output = movement.output_shape(shape, **call.attrs)
    parts = blocks.across_windows(call, pieces, output, block, block)
    channels = call.attrs["layout"].index("C")
    if parts or shape[channels] >= shape[0]:
        return parts or blocks.along(call, pieces, {0: channels}, channels)
    # The output holds the whole batch once for each cell of a block.
    batches = np.arange(math.prod(block) * shape[0]).reshape(-1, shape[0])
    images = blocks.along(call, pieces, {0: 0}, 0)
    return [part._replace(positions=batches[:, part.positions].ravel()) for part in images]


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
        padding = random.choice([((0, 0),) * 2, sides, sides])
        return {"block": block, "padding": padding, "layout": layout}

    for layout in LAYOUTS:
        for sizes in common.long_sizes(random, "NHWC", 3):
            yield Sketch(sizes, attrs(layout))
        for axis in "NHWC":
            whole_tiles = dict.fromkeys("NHWC", 2) | {axis: common.WHOLE_TILES}
            yield Sketch(whole_tiles, {"block": (2, 2), "layout": layout})
        for _ in range(16):
            yield Sketch(common.small_sizes(random, "NHWC"), attrs(layout))


def _cropped(sketches: Iterable[Sketch]) -> Iterator[Sketch]:
    """Programs that undo these of `space_to_batch`."""
    for sketch in sketches:
        attrs = {"crops" if name == "padding" else name: v for name, v in sketch.attrs.items()}
        yield sketch._replace(attrs=attrs)


def _arrange_batches(sizes: Dimensions, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    forward = attrs | {"padding": attrs["crops"]}
    (shape,), _ = _arrange(sizes, forward, fixed)
    return (movement.output_shape(shape, **forward),), attrs


def _check_batches(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), block = shapes, attrs["block"]
    common.require_rank("x", shape, attrs["layout"])
    common.require_divisible(f"the size of block {block}", math.prod(block), "the batch", shape[0])
    output = movement.batch_to_space_shape(shape, **attrs)
    is_enough = not any(common.is_known(size) and size < 0 for size in output)
    require(is_enough, f"crops {attrs['crops']} take more than there is of shape {shape}")


def _split_along(names: str) -> Callable[[Call, int], list[blocks.Block]]:
    """A `split` along one of the named axes, which the operator leaves as they are."""
    return lambda call, n: blocks.along_any(call, n, map(call.attrs["layout"].index, names))


def _channel_operator(
    reference: Reference, factor: str, multiples: Callable[[int], dict[str, int]], **fields: Any
) -> Operator:
    """For an operator whose axes must be the `multiples` that its attribute `factor` gives."""
    modes = [{"mode": mode} for mode in _MODES] if factor == "block" else [{}]
    options = [{"layout": layout} | mode for mode in modes for layout in LAYOUTS]

    def steps(attrs: Attrs) -> Shape:
        return tuple(multiples(attrs[factor]).get(axis, 1) for axis in attrs["layout"])

    def check(shapes: Shapes, attrs: Attrs) -> None:
        common.require_rank("x", shapes[0], attrs["layout"])
        for axis, size, step in zip(attrs["layout"], shapes[0], steps(attrs)):
            what = f"{step}, for {factor} {attrs[factor]},"
            common.require_divisible(what, step, f"axis {axis}", size)

    def arrange(sizes: Dimensions, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
        counts = common.shape_in(attrs["layout"], sizes)
        return (tuple(count * step for count, step in zip(counts, steps(attrs))),), attrs

    def sketches() -> Iterator[Sketch]:
        for (counts, value), attrs in zip(_CHANNEL_SIZES, itertools.cycle(options)):
            needs = "" if all(counts) else "empty"
            yield Sketch(dict(zip("NHWC", counts)), attrs | {factor: value}, needs)

    def variations(random: Random) -> Iterator[Sketch]:
        for attrs in options:
            small = [tuple(common.small_sizes(random, "NHWC", 5).values()) for _ in range(4)]
            for counts in (*small, *(shape for shape, _ in common.long_shapes(random, (4,)))):
                value = random.randint(2, 3 if max(counts) > 8 else 5)
                yield Sketch(dict(zip("NHWC", counts)), attrs | {factor: value})

    return moving_operator(
        reference,
        attributes={factor: parse_int(1), "mode": Choice(*_MODES), "layout": Choice(*LAYOUTS)},
        check=check,
        invalid=(
            Invalid(factor, ((1, 4, 4, 4),), {factor: 3}),
            Invalid(factor, ((1, 4, 4, 4),), {factor: 0}),
            Invalid("NHWC", ((4, 4, 4),), {factor: 2}),
        ),
        sketches=sketches,
        variations=variations,
        arrange=arrange,
        growth=lambda shapes, attrs: (steps(attrs),),
        **fields,
    )


OPERATORS = [
    moving_operator(
        movement.space_to_batch,
        output_shape=movement.output_shape,
        attributes=_BLOCK | {"padding": parse_padding(2)},
        check=_check,
        invalid=(
            Invalid("block", ((1, 4, 5, 1),), {"block": (2, 2)}),
            Invalid("block", ((1, 4, 4, 1),), {"block": (0, 2)}),
            Invalid("padding", ((1, 4, 4, 1),), {"block": (2, 2), "padding": ((-2, 0), (0, 0))}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        growth=lambda shapes, attrs: (windows.growth(attrs, attrs["block"]),),
        runtime=("block", "padding"),
        split=_split,
    ),
    moving_operator(
        movement.batch_to_space,
        output_shape=movement.batch_to_space_shape,
        attributes=_BLOCK | {"crops": parse_padding(2)},
        check=_check_batches,
        invalid=(
            Invalid("block", ((6, 2, 2, 1),), {"block": (2, 2)}),
            Invalid("crops", ((4, 2, 2, 1),), {"block": (2, 2), "crops": ((3, 2), (0, 0))}),
        ),
        sketches=lambda: _cropped(_sketches()),
        variations=lambda random: _cropped(_variations(random)),
        arrange=_arrange_batches,
        growth=lambda shapes, attrs: ((math.prod(attrs["block"]), 1, 1, 1),),
        split=_split_along("C"),
    ),
    _channel_operator(
        movement.space_to_depth,
        "block",
        lambda block: {"H": block, "W": block},
        output_shape=movement.space_to_depth_shape,
        split=_split_along("N"),
    ),
    _channel_operator(
        movement.depth_to_space,
        "block",
        lambda block: {"C": block**2},
        output_shape=movement.depth_to_space_shape,
        split=_split_along("N"),
    ),
    _channel_operator(
        movement.channel_shuffle, "groups", lambda groups: {"C": groups}, split=_split_along("NHW")
    ),
]

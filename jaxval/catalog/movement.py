"""Operators that move elements without computing on them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.bounds.selection import enclose_moved
from jaxval.cases.space import Point, Space, among, each, one
from jaxval.catalog import axes, blocks, common, windows
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.attributes import Choice, parse_int, parse_ints, parse_padding
from jaxval.core.call import Call, Shape
from jaxval.core.errors import require
from jaxval.reference import movement

LAYOUTS = common.LAYOUTS[2]
_MODES = ("DCR", "CRD")
_BLOCK = {"block": parse_ints(2, minimum=1), "layout": Choice(*LAYOUTS)}
_BLOCKS = (
    (2, 2),
    each("uneven", (2, 3), (3, 2), (1, 4), (2, 1)),
    one((1, 2), is_least=True),
    one((1, 1), is_apart=True),
    (3, 3),
    (4, 4),
    (17, 19),
)
_MARGINS = (
    one(((0, 0), (0, 0)), "none"),
    each("uneven", ((1, 2), (3, 0)), ((0, 2), (5, 6)), ((2, 0), (0, 1))),
    among("even", ((1, 1), (1, 1)), ((2, 2), (1, 1))),
    among("at the end", ((0, 1), (0, 1)), ((0, 2), (0, 3))),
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


def _blocked_shape(point: Point, margins: str) -> Shape:
    """The sides count blocks."""
    block = point["block"]
    return windows.input_shape(point, point["channels"], block, block, point[margins])


def _batched_shape(point: Point) -> Shape:
    attrs = {"block": point["block"], "padding": point["crops"], "layout": point["layout"]}
    return movement.output_shape(_blocked_shape(point, "crops"), **attrs)


def _block_space(shape: Callable[[Point], Shape], margins: str) -> Space:
    factors = {**windows.image(), "block": _BLOCKS, margins: _MARGINS}
    return Space(lambda point: (shape(point),), factors, ("block", margins, "layout", "batch"))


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
    modes = {"mode": _MODES} if factor == "block" else {}
    factors = {**windows.image(), factor: (2, 3, 4, 1, among("5 to 17", 8, 5, 17)), **modes}

    def steps(attrs: Attrs) -> Shape:
        return tuple(multiples(attrs[factor]).get(axis, 1) for axis in attrs["layout"])

    def check(shapes: Shapes, attrs: Attrs) -> None:
        common.require_rank("x", shapes[0], attrs["layout"])
        for axis, size, step in zip(attrs["layout"], shapes[0], steps(attrs)):
            what = f"{step}, for {factor} {attrs[factor]},"
            common.require_divisible(what, step, f"axis {axis}", size)

    def shapes(point: Point) -> Shapes:
        """The sizes count how many times each axis holds what it must be a multiple of."""
        return (
            tuple(map(operator.mul, windows.image_shape(point, point["channels"]), steps(point))),
        )

    return moving_operator(
        reference,
        attributes={factor: parse_int(1), "mode": Choice(*_MODES), "layout": Choice(*LAYOUTS)},
        check=check,
        invalid=(
            Invalid(factor, ((1, 4, 4, 4),), {factor: 3}),
            Invalid(factor, ((1, 4, 4, 4),), {factor: 0}),
            Invalid("NHWC", ((4, 4, 4),), {factor: 2}),
        ),
        space=Space(shapes, factors, (factor, "mode", "layout", "channels")),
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
        space=_block_space(lambda point: _blocked_shape(point, "padding"), "padding"),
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
        space=_block_space(_batched_shape, "crops"),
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

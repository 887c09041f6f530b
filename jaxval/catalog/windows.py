"""What the records of operators that slide a window over an image share."""

import math
from collections.abc import Callable, Iterable

from jaxval.cases.sizes import (
    BATCHES,
    BESIDE,
    FEW,
    FOURS,
    HUGE,
    LONG,
    ONE,
    PAST_A_TILE,
    SMALL,
    TILES,
    VECTORS,
    WIDTHS,
)
from jaxval.cases.space import Class, Point, Rule, among, each, equal_to, one
from jaxval.catalog.common import LAYOUTS, shape_in
from jaxval.core.attributes import (
    Attrs,
    Choice,
    Padding,
    Parser,
    parse_ints,
    parse_padding,
    spatial_axes,
)
from jaxval.core.call import Shape

CHANNELS = (SMALL, VECTORS, ONE, BESIDE, one(3), TILES, FOURS, PAST_A_TILE, WIDTHS)
_SQUARE = equal_to("width")
TYPICAL = {"channels": VECTORS, "filters": VECTORS, "height": _SQUARE, "batch": ONE}
"""As in the layers of real models, which most fast paths are for."""
_SIDES = among("a model's image", 14, 28, 56, 112, 224)
# A pass over a tensor costs as much as so many elements, however small that is.
_PASS = 20
_FACTORS = {"N": "batch", "D": "depth", "H": "height", "W": "width"}


def attributes(rank: int) -> dict[str, Parser]:
    steps = dict.fromkeys(("stride", "dilation"), parse_ints(rank, minimum=1))
    return steps | {"padding": parse_padding(rank), "layout": Choice(*LAYOUTS[rank])}


def _per_axis(label: str, rank: int, *values: Shape) -> Class:
    """Each of the `values` has an entry for depth, height and width."""
    return each(label, *dict.fromkeys(value[-rank:] for value in values))


def _alike(rank: int, *numbers: int) -> Class:
    return each(" or ".join(map(str, numbers)), *((number,) * rank for number in numbers))


def image(rank: int = 2) -> dict[str, tuple[object, ...]]:
    """The factors of an image's size and layout. The first take a large class first."""
    lower = (FEW, ONE, BESIDE, PAST_A_TILE)
    small = SMALL if rank == 2 else FEW
    sides = {
        "width": (small, ONE, VECTORS, TILES, _SIDES, BESIDE, PAST_A_TILE, LONG, HUGE),
        "height": (small, ONE, _SQUARE, VECTORS, BESIDE, PAST_A_TILE),
    }
    volume = {"depth": lower} if rank == 3 else {}
    return {"channels": CHANNELS, **sides, **volume, "batch": BATCHES, "layout": LAYOUTS[rank]}


def window_sizes(rank: int) -> tuple[Class, ...]:
    return (
        _alike(rank, 3),
        one((1,) * rank, "1", is_least=True),
        *(_alike(rank, size) for size in (2, 5, 7)),
        _per_axis("uneven", rank, (2, 3, 4), (3, 4, 2), (2, 5, 3)),
        _per_axis("a line", rank, (1, 1, 3), (1, 7, 1), (1, 1, 7), (1, 3, 1), (3, 1, 1)),
        among("4 to 16", *((size,) * rank for size in ((4, 11, 16) if rank == 2 else (4,)))),
    )


def long_window(rank: int) -> Class:
    lines = (tuple(259 if i == axis else 1 for i in range(rank)) for axis in range(rank))
    return Class("past 256", tuple(lines), programs=rank, is_apart=True)


def sliding(rank: int, window: str) -> dict[str, tuple[object, ...]]:
    """The factors of how a window slides. `window` names the factor that has its size."""

    def padding(pair: Callable[[int, int], Shape]) -> Rule:
        """`pair` takes the number of an axis, and the most padding that leaves a cell in reach."""
        return lambda point: tuple(
            pair(axis, extent - 1)
            for axis, extent in enumerate(extents(point[window] or (1,) * rank, point))
        )

    ones = (1,) * rank
    uneven = padding(lambda axis, most: (min(2, most), most // 3)[:: 1 if axis % 2 else -1])
    return {
        "stride": (
            *(_alike(rank, step) for step in (1, 2)),
            _per_axis("uneven", rank, (1, 3, 2), (2, 1, 2), (3, 2, 1), (1, 2, 3)),
            one(lambda point: point[window] or ones, "as the window"),
            among("3 or 4", (3,) * rank, (4,) * rank),
        ),
        "padding": (
            one(padding(lambda axis, most: (most // 2, most - most // 2)), "same"),
            one(((0, 0),) * rank, "none"),
            one(uneven, "uneven"),
            one(padding(lambda axis, most: (0, min(most, 1 + axis // 2))), "at the end"),
            among(
                "even",
                padding(lambda axis, most: (most, most)),
                padding(lambda axis, most: (min(most, 1),) * 2),
                padding(lambda axis, most: (min(most, axis),) * 2),
            ),
        ),
        "dilation": (
            _alike(rank, 1),
            _alike(rank, 2),
            _per_axis("uneven", rank, (2, 1, 3), (1, 3, 2), (3, 2, 1)),
        ),
        "spare": (0, among("1 or 2", 1, 2)),
    }


def sizes_by_axis(point: Point) -> dict[str, int]:
    """By the letters of the layout, but for the channels."""
    return {axis: point[_FACTORS[axis]] for axis in point["layout"] if axis != "C"}


def image_shape(point: Point, channels: int) -> Shape:
    return shape_in(point["layout"], sizes_by_axis(point) | {"C": channels})


def extents(taps: Iterable[int], attrs: Attrs) -> Shape:
    """How far a dilated window of so many `taps` reaches along each axis."""
    return tuple((count - 1) * step + 1 for count, step in zip(taps, attrs["dilation"]))


def cells(shape: Shape, attrs: Attrs) -> Shape:
    """The size of each spatial axis."""
    return tuple(shape[axis] for axis in spatial_axes(attrs["layout"]))


def padded(shape: Shape, attrs: Attrs) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(cells(shape, attrs), attrs["padding"]))


def input_shape(
    point: Point, channels: int, reach: Shape, strides: Shape, padding: Padding, spare: int = 0
) -> Shape:
    """The shape in which about as many windows fit along each spatial axis as `point` says.

    Up to `spare` cells at the end are in no window.
    """
    layout, found = point["layout"], sizes_by_axis(point) | {"C": channels}
    for axis, extent, stride, pair in zip(spatial_axes(layout), reach, strides, padding):
        size = (found[layout[axis]] - 1) * stride + extent - sum(pair) + min(spare, stride - 1)
        found[layout[axis]] = size if size >= 1 else size + stride * math.ceil((1 - size) / stride)
    return shape_in(layout, found)


def more_work(shape: Shape, attrs: Attrs, taps: Iterable[int]) -> float:
    """The reference pads the input, and makes a pass over it for each tap."""
    cells_each = math.prod(shape) / max(math.prod(cells(shape, attrs)), 1)
    passes = math.prod(taps)
    return cells_each * math.prod(padded(shape, attrs)) / 4 + passes * (
        _PASS + math.prod(shape) / 32
    )


def growth(attrs: Attrs, strides: Shape, channels: int = 1) -> Shape:
    """The steps by which an input may grow, so that only the number of windows changes."""
    layout = attrs["layout"]
    steps = dict(zip(spatial_axes(layout), strides)) | {layout.index("C"): channels}
    return tuple(steps.get(axis, 1) for axis in range(len(layout)))

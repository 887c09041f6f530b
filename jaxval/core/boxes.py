"""Rectangular parts of a tensor."""

import itertools
from collections.abc import Iterator

from jaxval.core.call import Shape

Box = tuple[range, ...]
"""For each axis, the indices that it covers."""


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def contains(box: Box, position: Shape) -> bool:
    return all(at in line for at, line in zip(position, box))


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop) for each in box)


def hull(a: Box, b: Box) -> Box:
    if a == b:
        return a
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a, b))


def relative(inner: Box, outer: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return tuple(range(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer))


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    """They cover `shape` in row-major order. The last along an axis may be shorter."""
    lines = (
        [range(start, min(start + step, size)) for start in range(0, size, step)]
        if size
        else [range(0)]
        for size, step in zip(shape, tile)
    )
    return itertools.product(*lines)


def around(position: Shape, shape: Shape, within: Box) -> Box:
    """A box of at most `shape` that holds `position`. Such boxes tile `within`."""
    starts = (
        at - (at - line.start) % max(size, 1) for at, size, line in zip(position, shape, within)
    )
    return tuple(
        range(start, min(start + size, line.stop))
        for start, size, line in zip(starts, shape, within)
    )


def spot_around(position: Shape, within: Box) -> Box:
    """A few hundred elements, which NumPy can bound again at little cost."""
    return around(position, _sheet(len(position), 4, 64), within)


def patch_around(position: Shape, shape: Shape) -> Box:
    """Enough elements for the second judge, and for a diagnosis."""
    return around(position, _sheet(len(position), 32, 2048), whole(shape))


def _sheet(rank: int, rows: int, columns: int) -> Shape:
    return (*[1] * (rank - 2), rows, columns) if rank > 1 else (rows * columns,) * rank

"""The ways in which one call's inputs can lie in memory, or come after another call's."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxval.core.call import Shape

NAN = 0xFF
POISONS = (NAN, 0x7B, 0x43)
"""Bytes that make NaN, a huge number that a maximum takes, and a small one that a sum changes."""
GROUPS = 4
"""Inputs are made views all at once, and then in so many groups."""

GIVEN, CONTIGUOUS = "as given", "contiguous"
POISONED, GUARDS_CLEARED, CLEARED = "poisoned", "guards cleared", "cleared"
REUSED, DONATED = "reused", "donated"
TRANSPOSED, BROADCAST, REVERSED, FAR = "transposed", "broadcast", "reversed", "far"
MEDIUM, LARGE, GIANT = "medium", "large", "giant"
REPEATS = {MEDIUM: (2**18,), LARGE: (2**21,), GIANT: (2**24, 2**31, 2**32)}
"""These repeat the rows of a case, until a tensor has more than so many elements."""

FAR_REACH = 2**32 + 2**26
"""The offset of the last row of a `far` view, in elements."""
# From so many rows on, the stride itself fits in 32 bits, and only its multiples do not.
_FAR_ROWS = 4
_ALIGNED = 64


class Layout(NamedTuple):
    """Counted in elements."""

    strides: Shape
    offset: int = 0


class Handover(NamedTuple):
    """One way to hand a kernel the inputs of a case."""

    kind: str = GIVEN
    """One of the `VIEWS`, or of the other names above."""
    group: int | None = None
    """For a view, which inputs it applies to. None is all."""
    poison: int = NAN

    def applies_to(self, position: int) -> bool:
        return self.group in (None, position % GROUPS)


PLAIN = Handover()


class View(NamedTuple):
    words: str
    layout: Callable[[Shape, list[int]], Layout | None]
    """Takes a shape and its axes that are longer than 1. None if it would be no other layout."""


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes from the outermost in memory to the innermost."""
    order = list(range(len(shape)) if order is None else order)
    inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(math.prod(max(shape[axis], 1) for axis in axes) for axes in inner)


def layout_of(view: str, shape: Shape) -> Layout | None:
    long = [axis for axis, size in enumerate(shape) if size > 1]
    return VIEWS[view].layout(shape, long) if long and 0 not in shape else None


def _moved(shape: Shape, axis: int, after: int) -> Layout:
    """With `axis` just inside the axis `after`."""
    order = [other for other in range(len(shape)) if other != axis]
    order.insert(order.index(after) + 1, axis)
    return Layout(dense_strides(shape, order))


def _transposed(shape: Shape, long: list[int]) -> Layout | None:
    return _moved(shape, long[-2], long[-1]) if len(long) > 1 else None


def _channels_last(shape: Shape, long: list[int]) -> Layout | None:
    return _moved(shape, 1, long[-1]) if len(shape) > 3 and 1 in long[:-1] else None


def _permuted(shape: Shape, long: list[int]) -> Layout | None:
    return _moved(shape, long[-3], long[-2]) if len(long) > 2 else None


def _cut(shape: Shape, axis: int) -> Layout:
    """The first half of a tensor that is twice as long along `axis`."""
    return Layout(dense_strides((*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])))


def _with_stride(shape: Shape, axis: int, stride: int) -> Layout:
    strides = dense_strides(shape)
    return Layout((*strides[:axis], stride, *strides[axis + 1 :]))


def _far(shape: Shape, long: list[int]) -> Layout:
    axis = next((axis for axis in long if shape[axis] >= _FAR_ROWS), long[0])
    stride = _ALIGNED * math.ceil(FAR_REACH / (shape[axis] - 1) / _ALIGNED)
    others = dense_strides((*shape[:axis], 1, *shape[axis + 1 :]))
    stride = max(stride, math.prod(shape) // shape[axis])
    return Layout((*others[:axis], stride, *others[axis + 1 :]))


VIEWS = {
    TRANSPOSED: View("a transposed view", _transposed),
    "sliced": View(
        "a slice with a gap after each row",
        lambda shape, long: _cut(shape, long[-1]) if len(long) > 1 else None,
    ),
    "offset": View(
        "a view that starts one element into its buffer",
        lambda shape, long: Layout(dense_strides(shape), 1),
    ),
    BROADCAST: View("a broadcast view", lambda shape, long: _with_stride(shape, long[0], 0)),
    "channels_last": View("a channels-last view", _channels_last),
    "permuted": View("a view with two outer axes swapped", _permuted),
    "split": View(
        "a slice with a gap after each block of rows",
        lambda shape, long: _cut(shape, long[1]) if len(long) > 2 else None,
    ),
    "stepped": View(
        "a view of every other element",
        lambda shape, long: Layout(tuple(2 * stride for stride in dense_strides(shape))),
    ),
    REVERSED: View(
        "a view with a negative stride",
        lambda shape, long: _with_stride(shape, long[-1], -1),
    ),
    FAR: View("a view whose offsets pass 2^31 and 2^32", _far),
}

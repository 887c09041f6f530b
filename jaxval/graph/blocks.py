"""Applies a rule a block at a time, so that its many temporaries stay in the CPU's cache."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxval.bounds.grid import as_array, is_on_host
from jaxval.core.call import Shape
from jaxval.graph.values import Ends, Value, ends

BLOCK = 2**17
"""A smaller one would gain nothing from the cache, and threads would wait more for each other."""
Index = tuple[slice, ...]

# glibc hands freed memory back to the system, block after block, until it has seen a larger
# allocation come and go. The page faults would cost more than the arithmetic.
np.empty(30 * BLOCK)


class Assembly:
    """A tensor that is put together from its blocks."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._whole = shape, Value(None)
        self._intervals: list[tuple[Index, Ends]] = []

    def put(self, at: Index, piece: Value) -> None:
        value, radius, pending, _ = self._whole
        like = as_array(piece.value)
        value = np.empty(self._shape, like.dtype, like=like) if value is None else value
        value[at] = piece.value
        if radius is None and piece.radius is not None:
            radius = np.zeros(self._shape, like=like)
        if radius is not None:
            radius[at] = 0.0 if piece.radius is None else piece.radius
        if piece.limits is not None:
            self._intervals.append((at, piece.limits))
        self._whole = Value(value, radius, pending or piece.pending)

    def whole(self) -> Value:
        if not self._intervals:
            return self._whole
        low, high = ends(self._whole)
        for at, limits in self._intervals:
            low[at], high[at] = limits
        return self._whole._replace(limits=(low, high))


def blockwise(
    rule: Callable[..., Value],
    operands: Sequence[Value],
    shape: Shape,
    weight: int = 1,
    whole_axes: Shape = (),
) -> Value:
    """`rule` of operands whose leading axes broadcast to `shape`, or that are scalars.

    Each element of the result is made from `weight` elements of an operand. No block cuts
    the `whole_axes`.
    """
    size = max(BLOCK // max(weight, 1), math.prod(shape[min(whole_axes, default=len(shape)) :]))
    if math.prod(shape) <= size or not are_on_host(operands):
        return rule(*operands)
    assembly = Assembly(shape)
    for at in indices(shape, size):
        assembly.put(at, rule(*(part(x, at) for x in operands)))
    return assembly.whole()


def are_on_host(operands: Sequence[Value]) -> bool:
    return all(is_on_host(x.value) for x in operands)


def indices(shape: Shape, size: int = BLOCK) -> Iterator[Index]:
    """Slices of the leading axes, for blocks of at most `size` elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))


def part(x: Value, at: Index) -> Value:
    shape = np.shape(x.value)
    if not shape:
        return x
    index = tuple(each if size > 1 else slice(None) for each, size in zip(at, shape))
    return x.map(lambda array: array[index])

"""Applies a rule a block at a time, so that its many temporaries stay in cache."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxval.core.call import Shape
from jaxval.interpret.values import Value, ends

BLOCK = 2**15
Index = tuple[Any, ...]


def blockwise(
    rule: Callable[..., Value], operands: Sequence[Value], shape: Shape, weight: int = 1
) -> Value:
    """`rule` of operands whose leading axes broadcast to `shape`, or that are scalars.

    Each element of the result is made from `weight` elements of an operand.
    """
    size = max(BLOCK // max(weight, 1), 1)
    if math.prod(shape) <= 2 * size:
        return rule(*operands)
    pieces = ((at, rule(*(_part(x, at) for x in operands))) for at in _indices(shape, size))
    return assembled(shape, pieces)


def assembled(shape: Shape, pieces: Iterable[tuple[Index, Value]]) -> Value:
    value = radius = pending = None
    intervals = []
    for at, piece in pieces:
        value = np.empty(shape, piece.value.dtype) if value is None else value
        value[at], pending = piece.value, pending or piece.pending
        if piece.radius is not None:
            radius = np.zeros(shape) if radius is None else radius
            radius[at] = piece.radius
        if piece.limits is not None:
            intervals.append((at, piece.limits))
    whole = Value(value, radius, pending)
    if not intervals:
        return whole
    low, high = ends(whole)
    for at, limits in intervals:
        low[at], high[at] = limits
    return whole._replace(limits=(low, high))


def _indices(shape: Shape, size: int) -> Iterator[Index]:
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))


def _part(x: Value, at: Index) -> Value:
    shape = np.shape(x.value)
    if not shape:
        return x
    index = tuple(part if size > 1 else slice(None) for part, size in zip(at, shape))
    return x.map(lambda array: array[index])

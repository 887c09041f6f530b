"""Steps that pick a view's elements out of a storage, whichever operators made the view."""

import math
from typing import NamedTuple

import numpy as np

from jaxval.core.call import Shape
from jaxval.graph.building import Builder
from jaxval.graph.program import Slot


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: np.dtype

    @property
    def axes(self) -> list[int]:
        """Those along which the address changes, with the longest stride first."""
        moving = (i for i, size in enumerate(self.shape) if size > 1 and self.strides[i])
        return sorted(moving, key=lambda i: -self.strides[i])

    def extent(self, axes: list[int]) -> int:
        return 1 + sum((self.shape[i] - 1) * self.strides[i] for i in axes)

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all that the later ones reach, as in any slice."""
        axes = self.axes
        return all(self.strides[a] >= self.extent(axes[i + 1 :]) for i, a in enumerate(axes))

    def fills(self, length: int) -> bool:
        """Whether it has each element of such a storage once."""
        return self.is_nested and math.prod(self.shape) == self.extent(self.axes) == length

    def addresses(self) -> np.ndarray:
        along = (x * step for x, step in zip(np.indices(self.shape, sparse=True), self.strides))
        return np.broadcast_to(sum(along, start=np.int64(self.offset)), self.shape)


def in_memory_order(builder: Builder, x: Slot, layout: Layout) -> Slot:
    """The storage that `x` fills."""
    order = (*layout.axes, *(i for i in range(len(x.shape)) if i not in layout.axes))
    return _reshaped(builder, _transposed(builder, x, order), (math.prod(x.shape),))


def viewed(builder: Builder, storage: Slot, layout: Layout) -> Slot:
    """For a nested layout. Each axis in turn cuts what is left into rows as long as its stride."""
    x, offset, axes = storage, layout.offset, layout.axes
    for i, axis in enumerate(axes):
        size, stride = layout.shape[axis], layout.strides[axis]
        within = offset % stride if offset % stride + layout.extent(axes[i + 1 :]) <= stride else 0
        rows = _cut(builder, x, offset - within, size * stride)
        x, offset = _reshaped(builder, rows, (*x.shape[:-1], size, stride)), within
    x = _reshaped(builder, _cut(builder, x, offset, 1), x.shape[:-1])
    x = _transposed(builder, x, tuple(map(axes.index, sorted(axes))))
    x = _reshaped(builder, x, tuple(n if i in axes else 1 for i, n in enumerate(layout.shape)))
    if x.shape == layout.shape:
        return x
    return builder.move("broadcast", [x], layout.shape, axes=tuple(range(len(x.shape))))


def _cut(builder: Builder, x: Slot, start: int, length: int) -> Slot:
    """Along the last axis. The last row may be short, and what it is padded with is never read."""
    *rows, size = x.shape
    if (missing := start + length - size) > 0:
        padding = (*[(0, 0, 0)] * len(rows), (0, missing, 0))
        operands = [x, builder.constant(np.zeros((), x.dtype))]
        x = builder.move("pad", operands, (*rows, start + length), padding=padding)
    if x.shape[-1] == length:
        return x
    ends = {"starts": (*[0] * len(rows), start), "stops": (*rows, start + length)}
    return builder.move("slice", [x], (*rows, length), strides=(1,) * len(x.shape), **ends)


def _reshaped(builder: Builder, x: Slot, shape: Shape) -> Slot:
    maker = builder.maker(x)
    if maker and maker.name == "reshape" and maker.params["order"] is None:
        (x,) = maker.inputs
    return x if x.shape == shape else builder.move("reshape", [x], shape, order=None)


def _transposed(builder: Builder, x: Slot, order: Shape) -> Slot:
    moved = [i for i in order if x.shape[i] > 1]
    shape = tuple(x.shape[i] for i in order)
    if moved == sorted(moved):
        return _reshaped(builder, x, shape)
    return builder.move("transpose", [x], shape, permutation=order)

"""Sliding windows over the spatial axes of a tensor, whose sizes may be symbolic."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import Padding, Sizes, spatial_axes
from jaxval.core.dtypes import element_type
from jaxval.ops.values import Function


class _Axis(NamedTuple):
    """How the windows fall on one axis. `before` and `after` are its padding."""

    size: int
    window: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0
    """Padding past `after` that lets ceil mode's last window fit."""
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.window - 1) * self.dilation + 1

    def taps_before(self, cell: int, starts: jax.Array) -> jax.Array:
        """For windows at `starts`, how many taps lie before `cell` of the padded axis."""
        distance = lax.sub(lax.convert_element_type(cell + self.dilation - 1, np.int32), starts)
        taps = lax.div(distance, np.int32(self.dilation))
        return lax.clamp(np.int32(0), taps, np.int32(self.window))

    @property
    def outputs(self) -> int:
        padded = self.size + self.before + self.after + self.overhang
        fitting = (padded - self.extent) // self.stride
        if not self.overhang:
            return fitting + 1
        # A window may not start past the input.
        return jax.core.min_dim(fitting, (self.size + self.before - 1) // self.stride) + 1


class Windows:
    """The windows of a pooling operator. `window=None` is one window over everything."""

    def __init__(
        self,
        shape: Sizes,
        layout: str,
        window: Sizes | None,
        stride: Sizes,
        padding: Padding,
        dilation: Sizes,
        ceil_mode: bool,
        exclude_padding: bool = True,
    ) -> None:
        self.exclude_padding = exclude_padding
        self._spatial = spatial_axes(layout)
        self._global = window is None
        self._axes = [_Axis(size) for size in shape]
        for i, axis in enumerate(self._spatial):
            overhang = stride[i] - 1 if ceil_mode else 0
            self._axes[axis] = (
                _Axis(shape[axis], shape[axis])
                if window is None
                else _Axis(shape[axis], window[i], stride[i], *padding[i], overhang, dilation[i])
            )
        self.output_shape = tuple(axis.outputs for axis in self._axes)
        self.cells = math.prod(axis.window for axis in self._axes)

    def reduce(self, x: jax.Array, identity: float, combine: Function) -> jax.Array:
        start = np.array(identity, x.dtype)
        if self._global:
            return lax.reshape(lax.reduce(x, start, combine, self._spatial), self.output_shape)
        reduced = lax.reduce_window(
            x,
            start,
            combine,
            [axis.window for axis in self._axes],
            [axis.stride for axis in self._axes],
            [(axis.before, axis.after + axis.overhang) for axis in self._axes],
            window_dilation=[axis.dilation for axis in self._axes],
        )
        return lax.slice(reduced, (0,) * x.ndim, self.output_shape)

    def sum(self, x: jax.Array) -> jax.Array:
        return self.reduce(x, 0, lax.add)

    def max(self, x: jax.Array) -> jax.Array:
        return self.reduce(x, element_type(x.dtype).extremes[0], lax.max)

    @property
    def is_whole_image(self) -> bool:
        spatial = (self._axes[axis] for axis in self._spatial)
        return all(a.window == a.size and not (a.before or a.after) for a in spatial)

    def inside(self, dtype: DTypeLike) -> jax.Array:
        """How many cells of each window lie in the input."""
        return self._count(True, dtype)

    def divisor(self, dtype: DTypeLike) -> jax.Array:
        """How many cells of each window a mean counts. It never counts the overhang."""
        return self._count(self.exclude_padding, dtype)

    def _count(self, exclude_padding: bool, dtype: DTypeLike) -> jax.Array:
        # Axes on which every window is whole give a constant, and the others an array.
        total = None
        whole = 1
        for index, axis in enumerate(self._axes):
            low, high = (0, 0) if exclude_padding else (axis.before, axis.after)
            if not axis.overhang and (low, high) == (axis.before, axis.after):
                whole *= axis.window
                continue
            starts = lax.mul(
                lax.broadcasted_iota(np.int32, self.output_shape, index), np.int32(axis.stride)
            )
            cells = lax.sub(
                axis.taps_before(axis.before + axis.size + high, starts),
                axis.taps_before(axis.before - low, starts),
            )
            total = cells if total is None else lax.mul(total, cells)
        constant = lax.convert_element_type(whole, dtype)
        return constant if total is None else lax.mul(total.astype(dtype), constant)

    def taps(self, x: jax.Array) -> Function:
        """A function from i to the i-th cell of every window, row by row. Padding reads as zero."""
        pads = [(axis.before, axis.after + axis.overhang, 0) for axis in self._axes]
        padded = lax.pad(x, np.zeros((), x.dtype), pads)
        strides = [axis.stride for axis in self._axes]
        spans = [(n - 1) * stride + 1 for n, stride in zip(self.output_shape, strides)]

        def tap(index: jax.Array) -> jax.Array:
            starts: list[ArrayLike] = [np.zeros((), index.dtype)] * x.ndim
            for axis in reversed(self._spatial):
                window = lax.convert_element_type(self._axes[axis].window, index.dtype)
                starts[axis] = lax.rem(index, window) * self._axes[axis].dilation
                index = lax.div(index, window)
            shifted = lax.dynamic_slice(padded, starts, spans, allow_negative_indices=False)
            return lax.slice(shifted, (0,) * x.ndim, spans, strides)

        return tap

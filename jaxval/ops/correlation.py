"""The sums of a convolution, over any number of spatial axes: in floats, or exactly in integers."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxval.core.attributes import Padding, Sizes, spatial_axes, weight_layout
from jaxval.core.quantized import QArray
from jaxval.ops.products import EXACT_SUM, LARGEST_CODE, full_precision, signed_codes, sum_type
from jaxval.quant.affine import spread


@dataclass(frozen=True)
class Correlation:
    """The geometry of a convolution. Its private methods work around what XLA gets wrong."""

    layout: str
    stride: Sizes
    padding: Padding
    dilation: Sizes
    groups: int = 1
    input_dilation: Sizes | None = None
    """The spacing of the input cells, with zeros between them."""

    @property
    def channel_axis(self) -> int:
        return self.layout.index("C")

    def of_floats(self, x: jax.Array, w: jax.Array, accumulator: DTypeLike) -> jax.Array:
        """Σ x * w over the taps inside the input, in the dtype `accumulator`."""
        for i, axis in enumerate(spatial_axes(self._weight_layout)):
            if self.dilation[i] > 1 and w.shape[axis] > 1:
                return self._in_phases(x, w, accumulator, i, w.shape[axis])
        axes = zip(spatial_axes(self.layout), spatial_axes(self._weight_layout))
        if any(isinstance(x.shape[i], int) and w.shape[j] > x.shape[i] for i, j in axes):
            return self._padded_first(x, w, accumulator)
        return self._convolve(x, w, full_precision(x.dtype), accumulator)

    def of_codes(self, x: QArray, w: QArray) -> jax.Array:
        """Σ (x - zx)(w - zw) over the taps inside the input, in integers.

        The terms of the expansion may wrap, but they cancel whenever the result fits.
        """
        (x_codes, x_zero), (w_codes, w_zero) = signed_codes(x), signed_codes(w)
        products = self._int8_products(x_codes, w_codes)
        filters = self._weight_layout.index("O")
        weights = w_codes.astype(np.int32) - spread(w_zero, w.shape, filters)
        w_zero = spread(w_zero, products.shape, self.channel_axis)
        return (
            products
            - w_zero * self._input_sums(x_codes, w_codes.shape).astype(products.dtype)
            - x_zero * self._weight_sums(weights, x.shape, products.shape).astype(products.dtype)
        )

    @property
    def _weight_layout(self) -> str:
        return weight_layout(self.layout)

    def _spacing(self, i: int) -> int:
        return self.input_dilation[i] if self.input_dilation else 1

    def _convolve(
        self, x: jax.Array, w: jax.Array, precision: lax.Precision, accumulator: DTypeLike
    ) -> jax.Array:
        def direct(layout: str, x: jax.Array, w: jax.Array) -> jax.Array:
            ones = (1,) * (len(layout) - len(self.layout))
            return lax.conv_general_dilated(
                x,
                w,
                (*ones, *self.stride),
                [(0, 0)] * len(ones) + list(self.padding),
                lhs_dilation=self.input_dilation and (*ones, *self.input_dilation),
                rhs_dilation=(*ones, *self.dilation),
                feature_group_count=self.groups,
                dimension_numbers=(layout, weight_layout(layout), layout),
                precision=precision,
                preferred_element_type=accumulator,
            )

        def as_volume(x: jax.Array, w: jax.Array) -> jax.Array:
            depth = self.layout.index("H")
            x, w = jnp.expand_dims(x, depth), jnp.expand_dims(w, self._weight_layout.index("H"))
            return direct(self.layout.replace("H", "DH"), x, w).squeeze(depth)

        as_given = functools.partial(direct, self.layout)
        is_depthwise = self.groups > 1 and w.shape[self._weight_layout.index("I")] == 1
        if "D" in self.layout or x.dtype != np.float32 or is_depthwise:
            return as_given(x, w)
        # In two dimensions the autotuner may pick cuDNN's FFT or Winograd, which are less exact.
        return lax.platform_dependent(x, w, cuda=as_volume, default=as_given)

    def _padded_first(self, x: jax.Array, w: jax.Array, accumulator: DTypeLike) -> jax.Array:
        """Pads `x` beforehand, so that it is no smaller than the filter.

        On the GPU, XLA would swap the two, and then multiply a NaN of the input by padding.
        """
        widths = [(0, 0, 0)] * x.ndim
        for i, axis in enumerate(spatial_axes(self.layout)):
            widths[axis] = (*self.padding[i], self._spacing(i) - 1)
        x = lax.optimization_barrier(lax.pad(x, np.zeros((), x.dtype), widths))
        plain = replace(self, padding=((0, 0),) * len(self.stride), input_dilation=None)
        return plain._convolve(x, w, full_precision(x.dtype), accumulator)

    def _in_phases(
        self, x: jax.Array, w: jax.Array, accumulator: DTypeLike, i: int, taps: int
    ) -> jax.Array:
        """Undoes the dilation of spatial axis `i`, by moving its interleaved phases to the batch.

        On the GPU, XLA dilates a filter by putting zeros in it, which spread an input's NaN to
        outputs that do not depend on it.
        """
        axis, stride, step = spatial_axes(self.layout)[i], self.stride[i], self.dilation[i]
        spacing, (before, after) = self._spacing(i), self.padding[i]
        cells = (x.shape[axis] - 1) * spacing + 1 + before
        outputs = (cells + after - (taps - 1) * step - 1) // stride + 1
        common = math.gcd(stride, step)
        # Outputs that lie `phases` apart read cells that lie a multiple of `step` apart.
        phases = step // common
        span = ((outputs - 1) // phases * (stride // common) + taps - 1) * step + 1
        widths = before, (phases - 1) * stride + span - cells, spacing - 1
        x = lax.pad(x, np.zeros((), x.dtype), _with([(0, 0, 0)] * x.ndim, axis, widths))
        parts = [
            lax.slice_in_dim(x, r * stride, r * stride + span, step, axis) for r in range(phases)
        ]
        plain = replace(
            self,
            stride=_with(self.stride, i, stride // common),
            padding=_with(self.padding, i, (0, 0)),
            dilation=_with(self.dilation, i, 1),
            input_dilation=self.input_dilation and _with(self.input_dilation, i, 1),
        )
        y = plain.of_floats(lax.concatenate(parts, 0), w, accumulator)
        y = jnp.moveaxis(y.reshape(phases, x.shape[0], *y.shape[1:]), 0, axis + 1)
        return lax.slice_in_dim(lax.collapse(y, axis, axis + 2), 0, outputs, axis=axis)

    def _grouped(self, x: jax.Array) -> jax.Array:
        """`x` with two axes for its channels: the group, and the place in it."""
        axis = self.channel_axis
        sizes = self.groups, x.shape[axis] // self.groups
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def _int8_products(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """XLA has no integer convolution on the GPU, but float32 holds short sums exactly."""
        filters = self._weight_layout.index("O")
        if w.size // w.shape[filters] <= EXACT_SUM // LARGEST_CODE**2:
            return self._in_pieces(x, w, LARGEST_CODE)
        # w = 16 * high + low, with digits of magnitude 8 at most. They allow longer sums, and one
        # convolution with twice the filters is faster than many short ones.
        low = (w << 4) >> 4
        high = (w >> 4) + (low < 0)
        digits = lax.collapse(jnp.stack([high, low], filters + 1), filters, filters + 2)
        both = self._in_pieces(x, digits, largest_weight=8)
        of_high, of_low = (lax.slice_in_dim(both, i, None, 2, self.channel_axis) for i in range(2))
        return 16 * of_high + of_low

    def _in_pieces(self, x: jax.Array, w: jax.Array, largest_weight: int) -> jax.Array:
        """The integer sum of float32 convolutions, each short enough to be exact."""
        axes = [*spatial_axes(self._weight_layout), self._weight_layout.index("I")]
        room = EXACT_SUM // (LARGEST_CODE * largest_weight)
        sizes = [w.shape[axis] for axis in axes]
        accumulator = sum_type(math.prod(sizes))
        sums = (self._of_piece(x, w, axes, p).astype(accumulator) for p in _pieces(sizes, room))
        return functools.reduce(operator.add, sums)

    def _of_piece(
        self, x: jax.Array, w: jax.Array, axes: list[int], piece: tuple[range, ...]
    ) -> jax.Array:
        """`piece` has a range on each of the `axes` of `w`: its taps, then its input channels."""
        # Taps left out at either end take their share of the padding with them.
        padding = tuple(
            (before - taps.start * step, after - (w.shape[axis] - taps.stop) * step)
            for (before, after), taps, step, axis in zip(self.padding, piece, self.dilation, axes)
        )
        for axis, part in zip(axes, piece):
            w = lax.slice_in_dim(w, part.start, part.stop, axis=axis)
        group, channels = self.channel_axis, piece[-1]
        x = lax.slice_in_dim(self._grouped(x), channels.start, channels.stop, axis=group + 1)
        x, w = lax.collapse(x, group, group + 2).astype(np.float32), w.astype(np.float32)
        if self.groups > 1:
            # XLA would make this an int8 convolution, and those it gets wrong when grouped.
            x, w = lax.optimization_barrier((x, w))
        sums = replace(self, padding=padding)._convolve(x, w, lax.Precision.DEFAULT, np.float32)
        return sums.astype(np.int32)

    def _input_sums(self, x: jax.Array, w_shape: Sizes) -> jax.Array:
        """The sum of the input codes of its group under each position of the kernel."""

        def per_axis[T](spatial: Sequence[T], other: T) -> list[T]:
            values = dict(zip(spatial_axes(self.layout), spatial))
            return [values.get(axis, other) for axis in range(x.ndim)]

        sums = lax.reduce_window(
            jnp.sum(self._grouped(x), self.channel_axis + 1, np.int32),
            np.int32(0),
            lax.add,
            per_axis([w_shape[axis] for axis in spatial_axes(self._weight_layout)], 1),
            per_axis(self.stride, 1),
            per_axis(self.padding, (0, 0)),
            base_dilation=per_axis(self.input_dilation or (), 1),
            window_dilation=per_axis(self.dilation, 1),
        )
        if self.groups == 1:
            return sums
        filters = w_shape[self._weight_layout.index("O")]
        return jnp.repeat(sums, filters // self.groups, self.channel_axis)

    def _weight_sums(self, w: jax.Array, x_shape: Sizes, y_shape: Sizes) -> jax.Array:
        """The sum of the weights that fall inside the input, at each output position."""
        order = self.layout.replace("N", "I").replace("C", "O")
        sums = jnp.transpose(w, [self._weight_layout.index(axis) for axis in order])
        sums = jnp.sum(sums, 0, np.int32, keepdims=True)
        for i, axis in enumerate(spatial_axes(self.layout)):
            spacing = self._spacing(i)
            if max(self.padding[i]) <= 0 and spacing == 1:
                sums = jnp.sum(sums, axis, np.int32, keepdims=True)
                continue
            grid = (*sums.shape[: axis + 1], y_shape[axis], *sums.shape[axis + 1 :])
            tap, output = (lax.broadcasted_iota(np.int32, grid, at) for at in (axis, axis + 1))
            cell = output * self.stride[i] + tap * self.dilation[i] - self.padding[i][0]
            inside = (cell >= 0) & (cell < x_shape[axis] * spacing) & (cell % spacing == 0)
            sums = jnp.sum(jnp.where(inside, jnp.expand_dims(sums, axis + 1), 0), axis, np.int32)
        return sums


def _with[T](items: Sequence[T], index: int, value: T) -> tuple[T, ...]:
    return *items[:index], value, *items[index + 1 :]


def _pieces(sizes: list[int], room: int) -> Iterator[tuple[range, ...]]:
    """Cuts a box of terms into boxes of at most `room`, keeping early axes whole."""
    cuts = []
    for size in sizes:
        # Tensor cores want channel counts that are powers of two.
        step = size if size <= room else 1 << (room.bit_length() - 1)
        cuts.append([range(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
    return itertools.product(*cuts)

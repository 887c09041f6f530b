"""Pooling, over spatial axes whose sizes may be symbolic."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import AttrValue, Padding, Sizes, spatial_axes
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.accumulate import code_accumulator, float32_sum, keeping_nan
from jaxval.ops.jitted import jitted
from jaxval.ops.values import Function, stored_like, working_values
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import centered, float32_codes, float32_values, real_values
from jaxval.quant.wide import round32, widen

# Unrolled taps fuse into one pass over the input, but each adds to the compile time.
_MOST_UNROLLED_TAPS = 9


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

    def taps_before(self, cell: int, starts: jax.Array) -> jax.Array:
        """For windows at `starts`, how many taps lie before `cell` of the padded axis."""
        distance = lax.sub(lax.convert_element_type(cell + self.dilation - 1, np.int32), starts)
        taps = lax.div(distance, np.int32(self.dilation))
        return lax.clamp(np.int32(0), taps, np.int32(self.window))

    @property
    def outputs(self) -> int:
        padded = self.size + self.before + self.after + self.overhang
        extent = (self.window - 1) * self.dilation + 1
        fitting = (padded - extent) // self.stride
        if not self.overhang:
            return fitting + 1
        # A window may not start past the input.
        return jax.core.min_dim(fitting, (self.size + self.before - 1) // self.stride) + 1


class _Windows:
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
        pads = [(axis.before, axis.after + axis.overhang) for axis in self._axes]
        # On the CPU, JAX 0.10.0 can abort if the padding is as long as the axis.
        if any(isinstance(size, int) and 0 < size <= max(pad) for size, pad in zip(x.shape, pads)):
            x = lax.optimization_barrier(lax.pad(x, start, [(*pad, 0) for pad in pads]))
            pads = [(0, 0)] * x.ndim
        reduced = lax.reduce_window(
            x,
            start,
            combine,
            [axis.window for axis in self._axes],
            [axis.stride for axis in self._axes],
            pads,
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


def _pool(
    x: DeviceTensor,
    *,
    kind: str,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    **geometry: AttrValue,
) -> DeviceTensor:
    windows = _Windows(x.shape, **geometry)
    if not isinstance(x, QArray):
        return _float_pool(x, windows, kind, mixed_precision)
    if kind == "max":
        return _quantized_max(x, windows, out_qinfo, arithmetic)
    if arithmetic == "litert":
        count = windows.divisor(np.float64)
        return litert.average(_centered_sum(x, windows), count, x)
    if arithmetic == "onnxruntime":
        return _onnxruntime_average(x, windows, out_qinfo or x.qinfo)
    average = _exact_average if arithmetic is None else _acl_average
    return average(x, windows, kind, out_qinfo or x.qinfo)


pool2d = jitted(_pool, "pool2d")
pool3d = jitted(_pool, "pool3d")


@jitted
def max_pool_with_indices(
    x: DeviceTensor, *, layout: str, **geometry: AttrValue
) -> tuple[DeviceTensor, jax.Array]:
    windows, values = _Windows(x.shape, layout, **geometry), values_of(x)
    largest = windows.max(values)
    row, column = (lax.broadcasted_iota(np.int32, x.shape, layout.index(axis)) for axis in "HW")
    width = lax.convert_element_type(x.shape[layout.index("W")], np.int32)
    # Places are counted from one here, since padding reads as zero.
    value_at, number_at = windows.taps(values), windows.taps(row * width + column + 1)

    def visit(tap: jax.Array, found: jax.Array) -> jax.Array:
        value = value_at(tap)
        is_first = (found == 0) & ((value == largest) | (value != value))
        return lax.select(is_first, number_at(tap), found)

    nothing = lax.full(largest.shape, 0, np.int32)
    is_small = windows.cells <= _MOST_UNROLLED_TAPS
    return largest, lax.fori_loop(0, windows.cells, visit, nothing, unroll=is_small) - 1


def _float_pool(x: jax.Array, windows: _Windows, kind: str, mixed_precision: bool) -> jax.Array:
    if kind == "max":
        return keeping_nan(windows.max(x), x, lambda nan: windows.reduce(nan, 0, lax.bitwise_or))
    terms = working_values(x, mixed_precision)
    total = windows.sum(lax.mul(terms, terms) if kind == "l2" else terms)
    count = windows.divisor(np.float32)
    mean = lax.div(lax.convert_element_type(total, np.float32), count)
    return lax.convert_element_type(lax.sqrt(mean) if kind == "l2" else mean, x.dtype)


def _quantized_max(
    x: QArray, windows: _Windows, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> jax.Array:
    # Requantization never reorders values, so it can follow the maximum.
    largest = QArray(windows.max(x.values), x.qinfo)
    if arithmetic is not None:
        return float32_codes(float32_values(largest), out_qinfo or x.qinfo, x.values.dtype)
    return stored_like(x, real_values(largest), out_qinfo) if out_qinfo else largest.values


def _centered_sum(x: QArray, windows: _Windows) -> jax.Array:
    codes = lax.convert_element_type(x.values, code_accumulator(x.values.dtype, windows.cells))
    return widen(windows.sum(codes)) - windows.inside(np.float64) * widen(x.qinfo.zero_point)


def _exact_average(x: QArray, windows: _Windows, kind: str, out_qinfo: QuantInfo) -> jax.Array:
    count = windows.divisor(np.float64)
    if kind == "l2":
        steps = lax.sqrt(windows.sum(lax.square(centered(x))) / count)
    else:
        steps = _centered_sum(x, windows) / count
    return stored_like(x, steps * widen(x.qinfo.scale), out_qinfo)


def _acl_average(x: QArray, windows: _Windows, kind: str, out_qinfo: QuantInfo) -> jax.Array:
    values = float32_values(x)
    terms = round32(lax.square(values)) if kind == "l2" else values
    total = float32_sum(windows.taps(terms), windows.cells, windows.output_shape)
    mean = round32(lax.div(total, windows.divisor(np.float64)))
    result = round32(lax.sqrt(mean)) if kind == "l2" else mean
    return float32_codes(result, out_qinfo, x.values.dtype)


def _onnxruntime_average(x: QArray, windows: _Windows, out_qinfo: QuantInfo) -> jax.Array:
    if windows.is_whole_image:
        return onnxruntime.mean(_centered_sum(x, windows), windows.cells, x, out_qinfo)
    total = float32_sum(windows.taps(float32_values(x)), windows.cells, windows.output_shape)
    # Where ONNX Runtime counts the padding, it counts the overhang of ceil mode too.
    count = windows.inside(np.float64) if windows.exclude_padding else widen(windows.cells)
    return onnxruntime.pooled(round32(lax.div(total, count)), out_qinfo, x.values.dtype)

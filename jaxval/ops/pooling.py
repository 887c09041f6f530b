"""Pooling."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.attributes import Padding, Sizes
from jaxval.core.dtypes import code_range
from jaxval.core.quantized import QArray, QuantInfo, values_of
from jaxval.ops.accumulate import code_accumulator, float_accumulator, keeping_nan, sum_in_order
from jaxval.ops.jitted import jitted
from jaxval.ops.windows import Windows
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import centered, float32_codes, float32_values, nearest_codes, real_values
from jaxval.quant.wide import round32, widen

__all__ = ["max_pool_with_indices", "pool2d", "pool3d"]

# Unrolled taps fuse into one pass over the input, but each adds to the compile time.
_MOST_UNROLLED_TAPS = 9


@jitted
def pool2d(
    x: Any,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    exclude_padding: bool = True,
    ceil_mode: bool = False,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """The maximum, mean or root mean square of each window. `window=None` is global."""
    windows = Windows(x.shape, layout, window, stride, padding, dilation, ceil_mode)
    return _pool(x, windows, kind, exclude_padding, mixed_precision, out_qinfo, arithmetic)


@jitted
def pool3d(
    x: Any,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    dilation: Sizes = (1, 1, 1),
    exclude_padding: bool = True,
    ceil_mode: bool = False,
    mixed_precision: bool = True,
    layout: str = "NDHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """As `pool2d`, over depth as well."""
    windows = Windows(x.shape, layout, window, stride, padding, dilation, ceil_mode)
    return _pool(x, windows, kind, exclude_padding, mixed_precision, out_qinfo, arithmetic)


@jitted
def max_pool_with_indices(
    x: Any,
    *,
    window: Sizes,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    ceil_mode: bool = False,
    layout: str = "NHWC",
) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum, and the int32 place h * W + w of its first occurrence."""
    windows = Windows(x.shape, layout, window, stride, padding, dilation, ceil_mode)
    values = values_of(x)
    lowest = code_range(values.dtype)[0] if isinstance(x, QArray) else -np.inf
    largest = windows.reduce(values, lowest, lax.max)
    return largest, _first_places(values, largest, windows, layout)


def _first_places(x: jax.Array, largest: jax.Array, windows: Windows, layout: str) -> jax.Array:
    row, column = (lax.broadcasted_iota(np.int32, x.shape, layout.index(axis)) for axis in "HW")
    width = lax.convert_element_type(x.shape[layout.index("W")], np.int32)
    # Counted from one, since padding reads as zero.
    value_at, number_at = windows.taps(x), windows.taps(row * width + column + 1)

    def visit(tap: jax.Array, found: jax.Array) -> jax.Array:
        value = value_at(tap)
        is_first = (found == 0) & ((value == largest) | (value != value))
        return lax.select(is_first, number_at(tap), found)

    nothing = lax.full(largest.shape, 0, np.int32)
    is_small = windows.cells <= _MOST_UNROLLED_TAPS
    return lax.fori_loop(0, windows.cells, visit, nothing, unroll=is_small) - 1


def _pool(
    x: Any,
    windows: Windows,
    kind: str,
    exclude_padding: bool,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> jax.Array:
    if not isinstance(x, QArray):
        return _float_pool(x, windows, kind, exclude_padding, mixed_precision)
    if kind == "max":
        return _quantized_max(x, windows, out_qinfo, arithmetic)
    if arithmetic == "litert":
        count = windows.count(exclude_padding, np.float64)
        return litert.average(_centered_sum(x, windows), count, x)
    if arithmetic == "onnxruntime":
        return _onnxruntime_average(x, windows, exclude_padding, out_qinfo or x.qinfo)
    average = _exact_average if arithmetic is None else _acl_average
    return average(x, windows, kind, exclude_padding, out_qinfo or x.qinfo)


def _float_pool(
    x: jax.Array, windows: Windows, kind: str, exclude_padding: bool, mixed_precision: bool
) -> jax.Array:
    if kind == "max":
        largest = windows.reduce(x, -np.inf, lax.max)
        return keeping_nan(largest, x, lambda nan: windows.reduce(nan, False, lax.bitwise_or))
    terms = lax.convert_element_type(x, float_accumulator(x.dtype, mixed_precision))
    total = windows.sum(lax.mul(terms, terms) if kind == "l2" else terms, terms.dtype)
    count = windows.count(exclude_padding, np.float32)
    mean = lax.div(lax.convert_element_type(total, np.float32), count)
    return lax.convert_element_type(lax.sqrt(mean) if kind == "l2" else mean, x.dtype)


def _quantized_max(
    x: QArray, windows: Windows, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> jax.Array:
    # Requantization never reorders values, so it can follow the maximum.
    storage = x.values.dtype
    largest = QArray(windows.reduce(x.values, code_range(storage)[0], lax.max), x.qinfo)
    if arithmetic is not None:
        return float32_codes(float32_values(largest), out_qinfo or x.qinfo, storage)
    return nearest_codes(real_values(largest), out_qinfo, storage) if out_qinfo else largest.values


def _centered_sum(x: QArray, windows: Windows) -> jax.Array:
    total = widen(windows.sum(x.values, code_accumulator(windows.cells)))
    return total - windows.count(True, np.float64) * widen(x.qinfo.zero_point)


def _exact_average(
    x: QArray, windows: Windows, kind: str, exclude_padding: bool, out_qinfo: QuantInfo
) -> jax.Array:
    count = windows.count(exclude_padding, np.float64)
    if kind == "l2":
        steps = lax.sqrt(windows.sum(lax.square(centered(x)), np.float64) / count)
    else:
        steps = _centered_sum(x, windows) / count
    return nearest_codes(steps * widen(x.qinfo.scale), out_qinfo, x.values.dtype)


def _acl_average(
    x: QArray, windows: Windows, kind: str, exclude_padding: bool, out_qinfo: QuantInfo
) -> jax.Array:
    values = float32_values(x)
    terms = round32(lax.square(values)) if kind == "l2" else values
    total = sum_in_order(windows.taps(terms), windows.cells, windows.output_shape, round32)
    mean = round32(lax.div(total, windows.count(exclude_padding, np.float64)))
    result = round32(lax.sqrt(mean)) if kind == "l2" else mean
    return float32_codes(result, out_qinfo, x.values.dtype)


def _onnxruntime_average(
    x: QArray, windows: Windows, exclude_padding: bool, out_qinfo: QuantInfo
) -> jax.Array:
    if windows.is_whole_image:
        return onnxruntime.mean(_centered_sum(x, windows), windows.cells, x, out_qinfo)
    taps = windows.taps(float32_values(x))
    total = sum_in_order(taps, windows.cells, windows.output_shape, round32)
    count = windows.count(True, np.float64) if exclude_padding else widen(windows.cells)
    return onnxruntime.pooled(round32(lax.div(total, count)), out_qinfo, x.values.dtype)

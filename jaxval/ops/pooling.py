"""Pooling."""

import jax
import numpy as np
from jax import lax

from jaxval.core.attributes import AttrValue
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.accumulate import code_accumulator, float32_sum, keeping_nan
from jaxval.ops.jitted import jitted
from jaxval.ops.values import stored_like, working_values
from jaxval.ops.windows import Windows
from jaxval.quant import litert, onnxruntime
from jaxval.quant.affine import centered, float32_codes, float32_values, real_values
from jaxval.quant.wide import round32, widen

# Unrolled taps fuse into one pass over the input, but each adds to the compile time.
_MOST_UNROLLED_TAPS = 9


def _pool(
    x: DeviceTensor,
    *,
    kind: str,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    **geometry: AttrValue,
) -> DeviceTensor:
    windows = Windows(x.shape, **geometry)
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
    windows, values = Windows(x.shape, layout, **geometry), values_of(x)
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


def _float_pool(x: jax.Array, windows: Windows, kind: str, mixed_precision: bool) -> jax.Array:
    if kind == "max":
        return keeping_nan(windows.max(x), x, lambda nan: windows.reduce(nan, 0, lax.bitwise_or))
    terms = working_values(x, mixed_precision)
    total = windows.sum(lax.mul(terms, terms) if kind == "l2" else terms)
    count = windows.divisor(np.float32)
    mean = lax.div(lax.convert_element_type(total, np.float32), count)
    return lax.convert_element_type(lax.sqrt(mean) if kind == "l2" else mean, x.dtype)


def _quantized_max(
    x: QArray, windows: Windows, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> jax.Array:
    # Requantization never reorders values, so it can follow the maximum.
    largest = QArray(windows.max(x.values), x.qinfo)
    if arithmetic is not None:
        return float32_codes(float32_values(largest), out_qinfo or x.qinfo, x.values.dtype)
    return stored_like(x, real_values(largest), out_qinfo) if out_qinfo else largest.values


def _centered_sum(x: QArray, windows: Windows) -> jax.Array:
    codes = lax.convert_element_type(x.values, code_accumulator(x.values.dtype, windows.cells))
    return widen(windows.sum(codes)) - windows.inside(np.float64) * widen(x.qinfo.zero_point)


def _exact_average(x: QArray, windows: Windows, kind: str, out_qinfo: QuantInfo) -> jax.Array:
    count = windows.divisor(np.float64)
    if kind == "l2":
        steps = lax.sqrt(windows.sum(lax.square(centered(x))) / count)
    else:
        steps = _centered_sum(x, windows) / count
    return stored_like(x, steps * widen(x.qinfo.scale), out_qinfo)


def _acl_average(x: QArray, windows: Windows, kind: str, out_qinfo: QuantInfo) -> jax.Array:
    values = float32_values(x)
    terms = round32(lax.square(values)) if kind == "l2" else values
    total = float32_sum(windows.taps(terms), windows.cells, windows.output_shape)
    mean = round32(lax.div(total, windows.divisor(np.float64)))
    result = round32(lax.sqrt(mean)) if kind == "l2" else mean
    return float32_codes(result, out_qinfo, x.values.dtype)


def _onnxruntime_average(x: QArray, windows: Windows, out_qinfo: QuantInfo) -> jax.Array:
    if windows.is_whole_image:
        return onnxruntime.mean(_centered_sum(x, windows), windows.cells, x, out_qinfo)
    total = float32_sum(windows.taps(float32_values(x)), windows.cells, windows.output_shape)
    # Where ONNX Runtime counts the padding, it counts the overhang of ceil mode too.
    count = windows.inside(np.float64) if windows.exclude_padding else widen(windows.cells)
    return onnxruntime.pooled(round32(lax.div(total, count)), out_qinfo, x.values.dtype)

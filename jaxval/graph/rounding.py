"""What rounding to a format does to a value, and what becomes of one past the format's range."""

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array, FloatGrid, as_array, nearest_above, nearest_below
from jaxval.core.dtypes import BFLOAT16, FLOAT32, FloatFormat
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.values import Ends, Value, between, combined, ends, unknown, widened


def overflows_to_nan(format: FloatFormat) -> bool:
    """Such a format's overflow is NaN on some hardware, and its largest value on other."""
    return format.has_nan and not format.has_infinity


def safe_ceiling(format: FloatFormat, context: Context) -> float:
    """Headroom is only for formats with float32's range. float16 is often used near its largest."""
    return format.max / context.headroom if format.max >= BFLOAT16.max else format.max


def settled(x: Value, context: Context) -> Value:
    """`x` with its pending rounding paid for. A kernel may also round it at another scale."""
    format = x.pending
    if format is None:
        return x
    if x.is_exact and format == FLOAT32 and _fits_float32(x.value):
        return Value(x.value)
    if not format.has_infinity:
        return _without_infinity(x, format, context)
    ceiling = safe_ceiling(format, context)
    if x.limits is None:
        ball = balls.rounded(x.ball, format, context.model)
        if not format.may_saturate and np.max(ball.radius, initial=0) < ceiling * format.unit:
            return Value(*ball)
        is_changed = np.isfinite(x.value) | format.may_saturate
        if not np.any((np.abs(x.value) + ball.radius >= ceiling) & is_changed):
            return Value(*ball)
    (least, most), (lowest, highest) = ends(x), format.finite_range
    low, high = _rounded_ends(x, format, context)
    if ceiling < format.max:
        may_fall, may_rise = low < -ceiling, high > ceiling
    else:
        may_fall, may_rise = least <= lowest, most >= highest
    if format.may_saturate:
        low, high = np.minimum(low, format.max), np.maximum(high, -format.max)
    return between(x.value, np.where(may_fall, -np.inf, low), np.where(may_rise, np.inf, high), x)


def settled_whole(x: Value, context: Context) -> Value:
    """As `settled`, for a tensor that may be large."""
    if x.pending is None:
        return x
    shape = np.shape(x.value)
    return blockwise(lambda part: settled(part, context), [x], shape).spread(shape)


def as_stored(x: Value, context: Context) -> Value:
    """`x` with its pending rounding done as written: to nearest, at this scale, not left out."""
    format = x.pending
    if format is None:
        return x
    grid, (lowest, highest), (low, high) = FloatGrid(format), format.finite_range, ends(x)
    underflows = context.model.flushes(format) & (low < format.tiny) & (high > -format.tiny)
    is_usual = (lowest < low) & (high < highest) & ~underflows
    if not np.any(is_usual):
        return x
    # Ends that both round to zero would hide that its sign is open, which a bitcast shows.
    doubt = np.where((low < 0) & (high > 0), FLOAT32.smallest, 0.0)
    low, high = nearest_below(low, grid) - doubt, nearest_above(high, grid) + doubt
    spacing = grid.spacing(x.value)
    stored = between(np.rint(x.value / spacing) * spacing, low, high, x, jumps=True)
    if np.all(is_usual):
        return stored
    return combined(lambda a, b: np.where(is_usual, a, b), [stored, settled_whole(x, context)])


def with_overflows(result: Enclosure, x: Value, format: FloatFormat) -> Enclosure:
    """`result`, and whatever else the last rounding of `x` may give past the range of `format`."""
    if not format.may_saturate:
        return result
    (low, high), (lowest, highest) = ends(x), format.finite_range
    for end, is_beyond in ((low, low <= lowest), (high, high >= highest)):
        result = result.also(_saturated(end, format), _saturated(end, format), is_beyond)
        result = result.also_nan(is_beyond & overflows_to_nan(format))
    return result


def _without_infinity(x: Value, format: FloatFormat, context: Context) -> Value:
    """What may overflow is clamped to the range, or is lost where an overflow counts as NaN."""
    (least, most), (lowest, highest) = ends(x), format.finite_range
    low, high = _rounded_ends(x, format, context)
    lost = np.False_ if format.has_nan else np.isnan(x.value)
    if np.any(overflows := (least <= lowest) | (most >= highest)):
        low = np.where(least >= highest, format.max, np.maximum(low, lowest))
        high = np.where(most <= lowest, format.lowest, np.minimum(high, highest))
        low, high = np.minimum(low, high), np.maximum(low, high)
        if format.has_nan and not context.saturates:
            lost = overflows
    value = _saturated(x.value, format)
    low, high = np.minimum(low, value), np.maximum(high, value)
    return between(value, np.where(lost, np.nan, low), high, x, unknown(0.0, lost))


def _rounded_ends(x: Value, format: FloatFormat, context: Context) -> Ends:
    """Rounding is monotonic, so it takes nothing beyond the largest value that was not there."""
    least, most = ends(x)
    low, high = widened((least, most), format.unit, context.model.underflow(format))
    floor, ceiling = np.minimum(least, -format.max), np.maximum(most, format.max)
    return np.maximum(low, floor), np.minimum(high, ceiling)


def _saturated(x: Array, format: FloatFormat) -> Array:
    lowest, highest = format.finite_range
    return np.where(x >= highest, format.max, np.where(x <= lowest, format.lowest, x))


def _fits_float32(values: Array) -> bool:
    narrow = as_array(values).astype(np.float32)
    if not np.array_equal(narrow, values):
        return False
    return not np.any((np.abs(narrow) < FLOAT32.tiny) & (narrow != 0))

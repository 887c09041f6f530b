"""Changes of type, and the scalar constants that tracing has already rounded."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from jaxval.bounds.grid import FloatGrid, nearest_above, nearest_below
from jaxval.core.dtypes import FLOAT32, FloatFormat, ieee_format, is_float
from jaxval.graph.overflow import finite_range, is_unsigned
from jaxval.graph.program import Step, format_of
from jaxval.graph.rules.common import Rule, settled_whole
from jaxval.graph.values import Context, Value, between, combined, corners, ends, hull


def literal(array: np.ndarray) -> Value:
    """A kernel may hold 1 / sqrt(d) more precisely than the spec's dtype does. 0.5 is just 0.5."""
    if not is_float(array.dtype):
        return Value(array)
    value, format = array.astype(np.float64), format_of(array.dtype)
    return Value(value, None if _is_short(float(value), format) else np.abs(value) * format.unit)


def _is_short(number: float, format: FloatFormat) -> bool:
    if not math.isfinite(number) or abs(number) == format.max:
        return True
    is_whole = number.is_integer() and abs(number) < 2 ** (format.precision - 1)
    return is_whole or math.ldexp(math.frexp(number)[0], format.precision // 2).is_integer()


def _convert(step: Step, context: Context, x: Value) -> Value:
    result = converted(x, step.inputs[0].dtype, step.dtype, context)
    is_held = step.is_stored and not context.model.skips_stored_casts
    return _as_stored(result, context) if is_held else result


def _as_stored(x: Value, context: Context) -> Value:
    """With its pending rounding done as written: to nearest, at this scale, and not left out."""
    format = x.pending
    if format is None:
        return x
    grid, (lowest, highest), (low, high) = FloatGrid(format), finite_range(format), ends(x)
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


def converted(x: Value, source: np.dtype[Any], dtype: np.dtype[Any], context: Context) -> Value:
    if source == dtype:
        return x
    x = settled_whole(x, context)
    if dtype.kind == "b":
        return _to_bool(x)
    if not is_float(dtype):
        return _to_integer(x, dtype)
    format = format_of(dtype)
    if is_float(source):
        return _narrowed(x, format_of(source), format)
    x = x._replace(value=x.value.astype(np.float64))
    if source.kind == "b" and not x.is_exact:
        doubtful = x.radius > 0
        return between(x.value, np.where(doubtful, 0.0, x.value), np.where(doubtful, 1.0, x.value))
    largest = np.max(np.abs(x.value), initial=0)
    is_held = largest <= min(2**format.precision, format.max) and not is_unsigned(format)
    if is_held:
        return x
    if largest > 2**FLOAT32.precision and format.precision < FLOAT32.precision:
        x = settled_whole(x._replace(pending=FLOAT32), context)  # XLA goes through float32
    return x._replace(pending=format)


def _narrowed(x: Value, source: FloatFormat, target: FloatFormat) -> Value:
    if target.precision >= source.precision and target.max >= source.max:
        return x
    is_short = x.is_exact and not x.value.shape and _is_short(float(x.value), target)
    if (
        is_short
        and not is_unsigned(target)
        and (x.value == 0 or target.tiny <= abs(x.value) <= target.max)
    ):
        return x
    return x._replace(pending=target)


def _reduce_precision(step: Step, context: Context, x: Value) -> Value:
    """It has no subnormals, so whatever lies below the normal range may become zero."""
    format = ieee_format("reduced", step.params["exponent_bits"], step.params["mantissa_bits"] + 1)
    x = settled_whole(_narrowed(settled_whole(x, context), step.format, format), context)
    low, high = ends(x)
    return hull(x, Value(np.zeros(())), (low < format.tiny) & (high > -format.tiny))


def _to_bool(x: Value) -> Value:
    value = x.value != 0
    if x.is_exact:
        return Value(value)
    low, high = ends(x)
    return Value(value, 1.0 * ((x.radius > 0) & ~(low > 0) & ~(high < 0)))


def _to_integer(x: Value, dtype: np.dtype[Any]) -> Value:
    """Floats saturate and integers wrap."""
    info = ml_dtypes.iinfo(dtype)

    def saturated(array: Any) -> Any:
        return np.clip(np.trunc(array), info.min, info.max)

    if x.value.dtype == np.float64:
        # The largest 64-bit integer is no float64, so it is put in afterwards.
        is_top, wide = x.value >= info.max, np.uint64 if info.min == 0 else np.int64
        whole = np.where(is_top, 0, np.nan_to_num(saturated(x.value))).astype(wide)
        value = np.where(is_top, wide(info.max), whole).astype(dtype)
        return Value(value) if x.is_exact else between(value, *corners(saturated, [x]))
    return Value(x.value.astype(dtype), x.radius)


def _nextafter(step: Step, context: Context, x: Value, toward: Value) -> Value:
    x, toward = settled_whole(x, context), settled_whole(toward, context)

    def following(a: Any, b: Any) -> Any:
        narrow = (np.asarray(each).astype(step.dtype) for each in (a, b))
        return np.nextafter(*narrow).astype(np.float64)

    return between(following(x.value, toward.value), *corners(following, [x, toward]), x, toward)


RULES: dict[str, Rule] = {
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "nextafter": _nextafter,
}

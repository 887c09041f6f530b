"""Changes of type, and the scalar constants that tracing has already rounded."""

import math

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.core.dtypes import FLOAT32, FloatFormat, element_type, ieee_format, is_float
from jaxval.graph.context import Context
from jaxval.graph.program import Step, format_of
from jaxval.graph.rounding import as_stored, settled_whole
from jaxval.graph.rules.common import Rule
from jaxval.graph.values import Value, between, corners, ends, hull


def literal(array: np.ndarray) -> Value:
    """A kernel may hold 1 / sqrt(d) more precisely than the spec's dtype does. 0.5 is just 0.5."""
    if not is_float(array.dtype):
        return Value(array)
    value, format = array.astype(np.float64), format_of(array.dtype)
    return Value(value, None if _is_short(float(value), format) else np.abs(value) * format.unit)


def _is_short(number: float, format: FloatFormat) -> bool:
    """Whether a number has too few bits to be the result of a rounding."""
    if not math.isfinite(number) or abs(number) == format.max:
        return True
    is_whole = number.is_integer() and abs(number) < 2 ** (format.precision - 1)
    return is_whole or math.ldexp(math.frexp(number)[0], format.precision // 2).is_integer()


def _convert(step: Step, context: Context, x: Value) -> Value:
    if step.rounding:
        return settled_whole(x, context)._replace(pending=step.rounding)
    result = converted(x, step.inputs[0].dtype, step.dtype, context)
    is_held = context.leeway(step).is_stored and not context.model.skips_stored_casts
    return as_stored(result, context) if is_held else result


def converted(x: Value, source: np.dtype, dtype: np.dtype, context: Context) -> Value:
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
    is_held = largest <= min(2**format.precision, format.max) and format.is_signed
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
        and target.is_signed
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


def _to_integer(x: Value, dtype: np.dtype) -> Value:
    """Floats saturate and integers wrap."""
    element = element_type(dtype)
    lowest, highest = int(element.lowest), int(element.highest)

    def saturated(array: Array) -> Array:
        return np.clip(np.trunc(array), lowest, highest)

    if x.value.dtype == np.float64:
        # The largest 64-bit integer is no float64, so it is put in afterwards.
        is_top, wide = x.value >= highest, np.uint64 if lowest == 0 else np.int64
        whole = np.where(is_top, 0, np.nan_to_num(saturated(x.value))).astype(wide)
        value = np.where(is_top, wide(highest), whole).astype(dtype)
        return Value(value) if x.is_exact else between(value, *corners(saturated, [x]))
    return Value(x.value.astype(dtype), x.radius)


def _nextafter(step: Step, context: Context, x: Value, toward: Value) -> Value:
    x, toward = settled_whole(x, context), settled_whole(toward, context)

    def following(a: Array, b: Array) -> Array:
        narrow = (as_array(each).astype(step.dtype) for each in (a, b))
        return np.nextafter(*narrow).astype(np.float64)

    return between(following(x.value, toward.value), *corners(following, [x, toward]), x, toward)


RULES: dict[str, Rule] = {
    "cast": _convert,
    "reduce_precision": _reduce_precision,
    "nextafter": _nextafter,
}

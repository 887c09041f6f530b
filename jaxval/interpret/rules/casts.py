"""Changes of type, and the scalar constants that tracing has already rounded."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from jaxval.core.dtypes import FloatFormat, is_float
from jaxval.interpret.program import Step, format_of
from jaxval.interpret.rules.common import Rule, settled_whole
from jaxval.interpret.values import Context, Value, between, corners, ends, unknown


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
    source = step.inputs[0].dtype
    if source == step.dtype:
        return x
    x = settled_whole(x, context)
    if step.dtype == bool:
        return _to_bool(x)
    if not step.is_float:
        return _to_integer(x, step.dtype)
    if is_float(source):
        return _narrowed(x, format_of(source), step.format)
    x = x._replace(value=x.value.astype(np.float64))
    if source.kind == "b" and not x.is_exact:
        doubtful = x.radius > 0
        return between(x.value, np.where(doubtful, 0.0, x.value), np.where(doubtful, 1.0, x.value))
    largest = np.max(np.abs(x.value), initial=0)
    return x if largest <= 2**step.format.precision else x._replace(pending=step.format)


def _narrowed(x: Value, source: FloatFormat, target: FloatFormat) -> Value:
    if target.precision >= source.precision and target.max >= source.max:
        return x
    is_short = x.is_exact and not x.value.shape and _is_short(float(x.value), target)
    if is_short and (x.value == 0 or target.tiny <= abs(x.value) <= target.max):
        return x
    return x._replace(pending=target)


def _reduce_precision(step: Step, context: Context, x: Value) -> Value:
    """It has no subnormals, so whatever lies below the normal range may become zero."""
    precision, bias = step.params["mantissa_bits"] + 1, 2 ** (step.params["exponent_bits"] - 1) - 1
    format = FloatFormat(
        "reduced", precision, 2.0 ** (1 - bias), (2 - 2.0 ** (1 - precision)) * 2.0**bias
    )
    x = settled_whole(_narrowed(settled_whole(x, context), step.format, format), context)
    if x.is_exact or x.limits:
        return x
    return x._replace(radius=x.radius + np.abs(x.value) * (np.abs(x.value) < format.tiny))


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
        value = np.nan_to_num(saturated(x.value)).astype(np.int64).astype(dtype)
        return Value(value) if x.is_exact else between(value, *corners(saturated, [x]))
    return Value(x.value.astype(dtype), x.radius)


def _bitcast(step: Step, context: Context, x: Value) -> Value:
    """The bits of an inexact float are known only as far as its ends agree in sign."""
    x, source = settled_whole(x, context), step.inputs[0].dtype

    def bits(array: Any) -> Any:
        stored = np.ascontiguousarray(np.asarray(array).astype(source)).view(step.dtype)
        return stored.reshape(step.shape).astype(np.float64 if step.is_float else step.dtype)

    value = bits(x.value)
    if x.is_exact:
        return Value(value)
    if step.is_float or not is_float(source) or source.itemsize != step.dtype.itemsize:
        return unknown(value, np.any(x.radius))
    (low, high), (first, second) = ends(x), (bits(end) + 0.0 for end in ends(x))
    lowest = np.where((low * high > 0) | (x.radius == 0), np.minimum(first, second), np.nan)
    return between(value, lowest, np.maximum(first, second))


def _nextafter(step: Step, context: Context, x: Value, toward: Value) -> Value:
    x, toward = settled_whole(x, context), settled_whole(toward, context)

    def following(a: Any, b: Any) -> Any:
        narrow = (np.asarray(each).astype(step.dtype) for each in (a, b))
        return np.nextafter(*narrow).astype(np.float64)

    return between(following(x.value, toward.value), *corners(following, [x, toward]), x, toward)


RULES: dict[str, Rule] = {
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "bitcast_convert_type": _bitcast,
    "nextafter": _nextafter,
}

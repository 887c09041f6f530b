"""Results that are their input, in another dtype."""

from dataclasses import replace

import numpy as np

from jaxval.bounds.budgets import roundings
from jaxval.bounds.enclosure import Enclosure, around, exactly
from jaxval.bounds.grid import Array, FloatGrid, is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, flushable, operand
from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.dtypes import E8M0, FLOAT32, FORMATS, FloatFormat, element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference.conversion import cast
from jaxval.reference.quantization import real_values


def enclose_quantized(x: np.ndarray, qinfo: QuantInfo, axis: int, model: Model) -> Enclosure:
    """A division by a power of two is exact however it is done, so its ties must go to even."""
    (value, radius), scale = operand(x, model), np.float64(qinfo.along(axis, x.ndim).scale)
    steps = value / scale
    is_tie = (steps % 1 == 0.5) & is_power_of_two(scale)
    is_tie = is_tie if radius is None else is_tie & (radius == 0)
    return Ball(np.where(is_tie, np.rint(steps) * scale, value), radius).enclosure()


def enclose_dequantized(x: QArray, axis: int = -1) -> Enclosure:
    """scale * (code - zero_point) in float32, or the difference of the two products."""
    value, (scale, zero_point) = real_values(x, axis), x.qinfo.along(axis, x.ndim)
    offset = abs(zero_point) * np.float64(scale)
    return around(value, roundings("dequantization") * (np.abs(value) + offset))


def enclose_requantized(x: QArray) -> Enclosure:
    return replace(enclose_dequantized(x), multiplier=x.qinfo.scale)


def enclose_cast(x: np.ndarray, to: str, model: Model, **narrowing: AttrValue) -> Enclosure:
    values = np.asarray(x, np.float64)
    if 1 < element_type(to).bits <= 8:
        return _enclose_narrow_cast(x, to, model, narrowing)
    if element_type(to).is_integer:
        return enclose_truncated(values)
    if to == "bool":
        flushed = flushable(values, model)
        return exactly(values != 0).also(0.0, 0.0, flushed is not None and flushed)
    result = exactly(_to_nearest_even(values, FORMATS[to]), signed_zero=True)
    if x.dtype != np.int32:
        flushed = flushable(values, model)
        return result.also(0.0, 0.0, flushed is not None and flushed)
    # Few processors convert an integer to a half type without passing through float32.
    twice = _to_nearest_even(_to_nearest_even(values, FLOAT32), FORMATS[to])
    return result.also(twice, twice, twice != result.value)


def _enclose_narrow_cast(x: np.ndarray, to: str, model: Model, narrowing: Attrs) -> Enclosure:
    values, target = np.asarray(x, np.float64), element_type(to)
    result = exactly(cast(x, to=to, **narrowing).astype(np.float64), signed_zero=target.is_float)
    if (flushed := flushable(values, model)) is not None:
        zero = cast(np.zeros(()), to=to, **narrowing).astype(np.float64)
        result = result.also(zero, zero, flushed)
    if target.format:
        is_open = values < 0 if to == E8M0 else np.isnan(values) & (not target.format.has_nan)
    else:
        # An integer wraps around. A float has no defined result out of range.
        is_open = (result.value != np.trunc(values)) & element_type(x.dtype).is_float
    return result.also(-np.inf, np.inf, is_open).also_nan(is_open)


def enclose_truncated(real: Array, dtype: str = "int32") -> Enclosure:
    """`real` cut to an integer. Where `dtype` has no such one, any will do."""
    whole, (lowest, highest) = np.trunc(real), element_type(dtype).integer_range
    unspecified = ~((whole >= lowest) & (whole <= highest))
    return exactly(np.where(unspecified, 0.0, whole)).also(-np.inf, np.inf, unspecified)


def _to_nearest_even(values: Array, format: FloatFormat) -> Array:
    grid = FloatGrid(format)
    spacing = grid.spacing(values)
    return grid.limit(np.rint(values / spacing) * spacing)

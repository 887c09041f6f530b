"""Shifts, counts of bits and bitcasts, at any width from 4 bits to 64."""

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.core.dtypes import element_type, is_float
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled_whole
from jaxval.graph.rules.common import Rule, integer_rule
from jaxval.graph.values import Value, between, ends, unknown


def _width(dtype: np.dtype) -> int:
    return element_type(dtype).bits


def _pattern(x: Array) -> Array:
    """The bits of each element, in the low end of a uint64."""
    x = as_array(x)
    return x.view(f"u{x.itemsize}").astype(np.uint64) & np.uint64(2 ** _width(x.dtype) - 1)


def _from_pattern(pattern: Array, dtype: np.dtype) -> Array:
    low_bits = as_array(pattern & np.uint64(2 ** _width(dtype) - 1))
    return low_bits.astype(f"u{dtype.itemsize}").view(dtype)


def _shift_left(a: Array, b: Array) -> Array:
    return _from_pattern(_pattern(a) << _pattern(b), a.dtype)


def _shift_right_logical(a: Array, b: Array) -> Array:
    return _from_pattern(_pattern(a) >> _pattern(b), a.dtype)


def _shift_right_arithmetic(a: Array, b: Array) -> Array:
    """The top bit is copied down, in an unsigned type too."""
    spare = 64 - _width(a.dtype)
    signed = as_array(_pattern(a) << np.uint64(spare)).view(np.int64) >> spare
    shifted = signed >> np.minimum(_pattern(b), 63).astype(np.int64)
    return _from_pattern(as_array(shifted).view(np.uint64), a.dtype)


def _leading_zeros(x: Array) -> Array:
    smeared = _pattern(x)
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> np.uint64(distance)
    return _width(x.dtype) - np.bitwise_count(smeared)


def _recut(x: Array, dtype: np.dtype) -> Array:
    """The same bits as elements of `dtype`, along a last axis. The first piece is the lowest."""
    pattern, (narrow, wide) = _pattern(x), sorted(map(_width, (x.dtype, dtype)))
    offsets = np.arange(0, wide, narrow, dtype=np.uint64)
    if _width(dtype) < _width(x.dtype):
        pattern = pattern[..., None] >> offsets
    elif narrow < wide:
        pattern = np.bitwise_or.reduce(pattern << offsets, -1)
    return _from_pattern(pattern, dtype)


def _bitcast(step: Step, context: Context, x: Value) -> Value:
    """The bits of an inexact float are known only as far as its ends agree in sign."""
    x, source = settled_whole(x, context), step.inputs[0].dtype

    def bits(array: Array) -> Array:
        stored = _recut(as_array(array).astype(source), step.dtype)
        return stored.astype(np.float64 if step.is_float else step.dtype)

    value = bits(x.value)
    if x.is_exact:
        return Value(value)
    is_doubtful = np.broadcast_to(x.radius != 0, x.value.shape)
    if _width(source) < _width(step.dtype):
        return unknown(value, is_doubtful.any(-1))
    if _width(source) > _width(step.dtype):
        return unknown(value, is_doubtful[..., None])
    if step.is_float or not is_float(source):
        return unknown(value, is_doubtful)
    (low, high), (first, second) = ends(x), (bits(end).astype(np.float64) for end in ends(x))
    lowest = np.where((low * high > 0) | (x.radius == 0), np.minimum(first, second), np.nan)
    return between(value, lowest, np.maximum(first, second))


RULES: dict[str, Rule] = {
    "shift_left": integer_rule(_shift_left),
    "shift_right_logical": integer_rule(_shift_right_logical),
    "shift_right_arithmetic": integer_rule(
        _shift_right_arithmetic,
        lambda a, b: np.floor(a / 2 ** np.where(b < 0, 64, np.minimum(b, 64))),
        True,
    ),
    "population_count": integer_rule(lambda x: np.bitwise_count(_pattern(x))),
    "clz": integer_rule(_leading_zeros),
    "bitcast": _bitcast,
}

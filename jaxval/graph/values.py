"""What is known of a tensor, and the step from a ball to an interval and back."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.grid import Array, as_array, is_finite_everywhere
from jaxval.bounds.operands import Ball, radius_of
from jaxval.core.call import Shape
from jaxval.core.dtypes import FloatFormat

Ends = tuple[Array, Array]
# A radius below this is an allowance for underflow, and not a sign of a wide ball.
_NEGLIGIBLE = 2.0**-100


class Value(NamedTuple):
    value: Array
    """Exact: float64 for any float, and otherwise the tensor's own dtype."""
    radius: Array = None
    """None is exact. Infinity without `limits` is anything at all, NaN included."""
    pending: FloatFormat | None = None
    """A rounding that is still to come. An output is held to it, and a later step pays for it."""
    limits: Ends | None = None
    """The interval, where a ball is too lopsided to hold it. NaN ends are anything at all."""

    @property
    def ball(self) -> Ball:
        return Ball(self.value, self.radius)

    @property
    def is_exact(self) -> bool:
        return self.radius is None

    @property
    def width(self) -> Array:
        rounding = self.pending.unit * np.abs(self.value) if self.pending else 0.0
        return radius_of(self.ball) + rounding

    def map(self, function: Callable[[Array], Array]) -> "Value":
        """The same rearrangement of each array."""
        radius = None if self.radius is None else function(self.radius)
        limits = self.limits and (function(self.limits[0]), function(self.limits[1]))
        return Value(function(self.value), radius, self.pending, limits)

    def spread(self, shape: Shape) -> "Value":
        return self.map(lambda x: x if np.shape(x) == shape else np.broadcast_to(x, shape))


def ends(x: Value) -> Ends:
    if x.limits is not None:
        return x.limits
    if x.radius is None:
        return x.value, x.value
    radius = x.radius
    if not is_finite_everywhere(radius):
        radius = np.where(np.isinf(radius), np.nan, radius)
    return x.value - radius, x.value + radius


def is_unknown(x: Value) -> Array:
    if x.radius is None:
        return np.False_
    return np.isinf(x.radius) & (True if x.limits is None else np.isnan(x.limits[0]))


def is_wide(x: Value | Ball) -> Array:
    """Past a quarter of its value, a ball's square or reciprocal is too lopsided for a ball."""
    return x.radius > np.abs(x.value) / 4 + _NEGLIGIBLE


def widened(interval: Ends, share: Array, more: Array = 0.0) -> Ends:
    low, high = interval
    return (
        low - finite_only(share * np.abs(low) + more, low),
        high + finite_only(share * np.abs(high) + more, high),
    )


def between(value: Array, low: Array, high: Array, *operands: Value, jumps: bool = False) -> Value:
    """`value` in an interval. It must be NaN only if the ends are, and the operands are known.

    The ends are kept where a ball would be wide, and for a function that `jumps`.
    """
    radius = np.maximum(np.maximum(high - value, value - low), 0.0)
    if not is_finite_everywhere(radius):
        is_nan = np.isnan(value) & np.isnan(low) & np.isnan(high)
        for operand in operands:
            is_nan = is_nan & ~np.isinf(0.0 if operand.radius is None else operand.radius)
        radius = np.where(is_nan | (low == high) & (low == value), 0.0, radius)
        radius = np.where(np.isnan(radius), np.inf, radius)
        lost = np.isnan(value + 0.0) | np.isnan(low - high) & (low != high)
        lost = lost | (low == -np.inf) & (high == np.inf)
        low, high = np.where(lost, np.nan, low), np.where(lost, np.nan, high)
    result = Value(value, radius)
    jumps |= value.dtype != np.float64
    if np.any((jumps or is_wide(result) | np.isinf(radius)) & (low < high)):
        return result._replace(limits=(low, high))
    return result if np.any(radius) else Value(value)


def corners(function: Callable[..., Array], operands: Sequence[Value]) -> Ends:
    """The range of a `function` that is monotonic in each operand."""
    choices = [ends(x)[: 1 if x.is_exact else 2] for x in operands]
    results = [function(*corner) for corner in itertools.product(*choices)]
    return functools.reduce(np.minimum, results), functools.reduce(np.maximum, results)


def hull(chosen: Value, other: Value, where: Array) -> Value:
    """`chosen`, or at the elements `where`, anything from it to `other`."""
    (low, high), (other_low, other_high) = ends(chosen), ends(other)
    low = np.where(where, np.minimum(low + 0.0, other_low), low)
    high = np.where(where, np.maximum(high + 0.0, other_high), high)
    # A NaN on one side only leaves the outcome open.
    differs = Value(0.0, np.where(where & np.isnan(chosen.value + 0.0), np.inf, 0.0))
    merged = between(as_array(chosen.value), low, high, chosen, differs, jumps=True)
    return merged._replace(pending=chosen.pending or other.pending)


def unknown(value: Array, where: Array = True) -> Value:
    return Value(value, np.where(where, np.inf, np.broadcast_to(0.0, np.shape(value))))


def combined(function: Callable[..., Array], operands: Sequence[Value]) -> Value:
    """For a `function` that only picks among its operands' elements. A rounding stays pending."""
    pending = next((x.pending for x in operands if x.pending), None)
    result = Value(function(*(x.value for x in operands)), pending=pending)
    if all(x.is_exact for x in operands):
        return result
    zeros = (np.broadcast_to(0.0, np.shape(x.value)) for x in operands)
    radii = (zero if x.is_exact else x.radius for x, zero in zip(operands, zeros))
    result = result._replace(radius=function(*radii))
    if all(x.limits is None for x in operands):
        return result
    lows, highs = zip(*map(ends, operands))
    return result._replace(limits=(function(*lows), function(*highs)))

"""Sums of terms or of products, added in any order."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure, around, finite_only
from jaxval.bounds.grid import Array, is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, radius_of
from jaxval.core.dtypes import FloatFormat

Combine = Callable[..., Array]
"""Sums products of one element of each operand, as the operator does: a window sum, a matmul."""

# A reciprocal and a product, or a division, for each of three axes in turn.
_SCALING_ROUNDINGS = 6
_MANTISSA_BITS = np.int64(2**52 - 1)


class Terms(NamedTuple):
    """What the error of each sum depends on. Infinite and NaN terms are left out."""

    magnitude: Array
    """Σ|term|"""
    count: Array
    """How many terms are not zero."""
    quantum: Array
    """A power of two that divides every term, or zero."""
    inherited: Array = 0.0
    """The error that the operands bring with them."""
    products: bool = False

    def merged(self, other: "Terms") -> "Terms":
        """The terms of both, in one sum."""
        return Terms(
            self.magnitude + other.magnitude,
            self.count + other.count,
            min(self.quantum, other.quantum),
            self.inherited + other.inherited,
            self.products or other.products,
        )


def terms_of(combine: Combine, operands: Sequence[Ball], most: Array) -> Terms:
    """The terms of `combine(*operands)`, which has at `most` so many in each sum."""
    sizes = [finite_only(np.abs(ball.value), ball.value) for ball in operands]
    magnitude = combine(*sizes)
    quantum, inherited = 0.0, 0.0
    if all(ball.radius is None for ball in operands):
        quantum = math.prod(map(common_quantum, sizes))
    else:
        sizes = [size + radius_of(ball) for size, ball in zip(sizes, operands)]
        inherited = np.maximum(combine(*sizes) - magnitude, 0.0)
    dense = all(size.all() for size in sizes)
    count = most if dense else combine(*((size != 0).astype(np.float64) for size in sizes))
    return Terms(magnitude, count, quantum, inherited, len(operands) > 1)


def common_quantum(sizes: Array) -> float:
    """The largest power of two that divides all of the finite, non-negative `sizes`."""
    sizes = np.asarray(sizes)
    bits = sizes.view(np.int64)
    lowest_bit = np.where(
        bits & _MANTISSA_BITS, sizes - (bits & (bits - 1)).view(np.float64), sizes
    )
    return float(np.min(lowest_bit, where=bits != 0, initial=2.0**300))


def summation_error(terms: Terms, accumulator: FloatFormat, model: Model) -> Array:
    """The most that a sum of `terms` can be off by, in any order, rounding or truncating."""
    steps = np.where(terms.count > 1, terms.count, 0) + terms.products
    rounding = (2 * accumulator.unit) * steps * (terms.magnitude + terms.inherited)
    if np.any(terms.quantum):
        exact = terms.magnitude <= 2.0 ** (accumulator.precision - 2) * terms.quantum
        rounding = np.where(exact, 0.0, rounding)
    underflow = model.underflow(accumulator)
    if np.any(may_underflow := terms.quantum < underflow):
        rounding = rounding + (2 * underflow) * terms.count * may_underflow
    return rounding + terms.inherited


def enclose_sum(
    total: Array, terms: Terms, accumulator: FloatFormat, model: Model, extra: Array = 0.0
) -> Enclosure:
    """The sum of `terms`, whose exact value is `total`, with an `extra` error."""
    radius = summation_error(terms, accumulator, model) + extra
    peak = terms.magnitude + radius
    if np.all(peak < accumulator.max) and not np.any(terms.inherited):
        return around(total, radius)
    # An operand that overflowed as it was narrowed leaves nothing known.
    radius = np.where(np.isnan(radius), np.inf, radius)
    finite = np.isfinite(total)
    signed = np.where(finite, total, 0.0)
    up, down = ((terms.magnitude + s) / 2 + radius >= accumulator.max for s in (signed, -signed))
    # An infinite term meets an overflow of the other sign, or a factor that became zero.
    may_vanish = terms.products and np.any(terms.inherited)
    spoiled = ~finite & ~(peak < accumulator.max) | (np.isinf(total) & may_vanish)
    enclosure = around(total, radius).also(np.inf, np.inf, up & finite)
    return enclosure.also(-np.inf, -np.inf, down & finite).also_nan(up & down | spoiled)


def enclose_mean(
    mean: Array, terms: Terms, divisor: Array, accumulator: FloatFormat, model: Model
) -> Enclosure:
    """The sum of `terms` over `divisor`, whether the sum or each term is divided."""
    scaling = _SCALING_ROUNDINGS * accumulator.unit * terms.magnitude
    if terms.quantum < np.max(divisor, initial=1) * accumulator.tiny:
        scaling = scaling + model.underflow(accumulator) * terms.count * divisor
    # The quotients of exact terms are no longer exact, unless the divisor is a power of two.
    terms = terms._replace(quantum=np.where(is_power_of_two(divisor), terms.quantum, 0.0))
    total = enclose_sum(mean * divisor, terms, accumulator, model, scaling)
    return total.scaled(1 / divisor)

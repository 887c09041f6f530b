"""Arithmetic on balls: the exact result, and how far a kernel's copy of it may be.

Each function gives its result before it is rounded, which is what an output's bound needs. Pass
an intermediate through `rounded`. An infinite radius means that nothing is known, so NaN is
allowed too. An infinite or NaN value with a finite radius must be matched.
docs/bounds-specs.md has the derivations.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxval.bounds.budgets import evaluation_error, inner_share, roundings
from jaxval.bounds.enclosure import Enclosure, around, exactly, finite_only
from jaxval.bounds.grid import Array, is_finite_everywhere
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, radius_of
from jaxval.bounds.sums import Combine, Scaling, Terms, summation_error, terms_along, terms_of
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOAT32, FloatFormat

# Up to here exp(r) - 1 is below r * (1 + this), which spares a second exponential.
_SMALL_EXPONENT = 2**-6


def enclosure(ball: Ball) -> Enclosure:
    """`ball` as what an operator's `bound` returns."""
    if ball.radius is None:
        return exactly(ball.value)
    unknown = np.isinf(ball.radius)
    return around(ball.value, ball.radius).also(-np.inf, np.inf, unknown).also_nan(unknown)


def rounded(ball: Ball, format: FloatFormat, model: Model) -> Ball:
    """`ball` once it, or a rescaled copy, is rounded to `format`. Overflow is not covered."""
    radius = np.abs(ball.value)
    if ball.radius is None:
        radius *= format.unit
    else:
        radius += ball.radius
        radius *= format.unit
        radius += ball.radius
    radius += model.underflow(format)
    return mended(ball.value, radius, ball)


def add(a: Ball, b: Ball) -> Ball:
    """a + b"""
    return Ball(a.value + b.value, _both(a.radius, b.radius))


def subtract(a: Ball, b: Ball) -> Ball:
    """a - b"""
    return Ball(a.value - b.value, _both(a.radius, b.radius))


def multiply(a: Ball, b: Ball) -> Ball:
    """a * b. Give the same ball twice for a square."""
    value = a.value * b.value
    if a is b and a.radius is not None:
        return mended(value, a.radius * (2 * np.abs(a.value) + a.radius), a)
    from_a = None if a.radius is None else a.radius * _both(np.abs(b.value), b.radius)
    radius = _both(from_a, None if b.radius is None else np.abs(a.value) * b.radius)
    return Ball(value) if radius is None else mended(value, radius, a, b, signs_matter=True)


def reciprocal_share(format: FloatFormat) -> float:
    """What it adds to a division's budget if a reciprocal is rounded to a narrow `format`."""
    return format.unit if format.unit > FLOAT32.unit else 0.0


def divide(a: Ball, b: Ball, format: FloatFormat = FLOAT32, is_last: bool = False) -> Ball:
    """By a division, or by a product with a reciprocal that is rounded to `format`."""
    value = a.value / b.value
    own = inner_share("div") + reciprocal_share(format)
    nearest = np.maximum(np.abs(b.value) - radius_of(b), 0.0)
    share = radius_of(b) / nearest * (1 + own)
    if is_last:
        radius = np.abs(value) * (share + reciprocal_share(format))
        radius += evaluation_error("div", value) * (value != 0)
    else:
        radius = np.abs(value) * (share + own)
    if a.radius is not None:
        radius += a.radius * ((1 + own) / nearest)
    return mended(value, radius, a, b, signs_matter=True)


def maximum(a: Ball, b: Ball) -> Ball:
    """The larger of the two, which is exact."""
    value = np.maximum(a.value, b.value)
    if a.radius is None and b.radius is None:
        return Ball(value)
    # The result rises no higher than the top of either ball, and the winner's bounds its fall.
    radius = np.maximum(radius_of(a) - (value - a.value), radius_of(b) - (value - b.value))
    return mended(value, np.maximum(radius, 0.0), a, b)


def exp(a: Ball, format: FloatFormat = FLOAT32) -> Ball:
    """Also as exp2(x * log2(e)), with the constant and the product rounded to `format`."""
    value, argument = np.exp(a.value), roundings("argument", format)
    reach = np.abs(a.value) * argument
    if a.radius is not None:
        reach += a.radius * (1 + argument)
    reach += inner_share("exp")
    if np.max(reach, initial=0) <= _SMALL_EXPONENT:
        return mended(value, (1 + _SMALL_EXPONENT) * reach * value, a)
    return mended(value, np.exp(a.value + reach) - value, a)


def monotonic(function: Callable[[Array], Array], name: str, a: Ball) -> Ball:
    """A rising or falling `function`, evaluated within the budget of `name`."""
    value = function(a.value)
    radius = np.abs(value) * inner_share(name)
    if a.radius is None:
        return Ball(value, finite_only(radius, value))
    below, above = function(a.value - a.radius), function(a.value + a.radius)
    moved = np.maximum(np.abs(below - value), np.abs(above - value))
    radius = radius + moved * (1 + inner_share(name))
    stays = (below == above) | (np.isnan(below) & np.isnan(above) & np.isnan(value))
    radius = np.where(np.isfinite(radius), radius, np.where(stays, 0.0, np.inf))
    return Ball(value, np.where(np.isinf(a.radius), np.inf, radius))


def log(a: Ball) -> Ball:
    """The natural logarithm."""
    return monotonic(np.log, "log", a)


def sqrt(a: Ball) -> Ball:
    """The square root."""
    return monotonic(np.sqrt, "sqrt", a)


def total(
    a: Ball, axes: Shape, accumulator: FloatFormat, model: Model, scaling: Scaling | None = None
) -> Ball:
    """The sum over `axes`, in any order. One with a `scaling` may be a running mean."""
    terms = terms_along(a, axes, accumulator, scaling)
    result = _summed(np.sum(a.value, axes, keepdims=True), terms, accumulator, model)
    return Ball(*(None if part is None else np.squeeze(part, axes) for part in result))


def contraction(
    combine: Combine,
    operands: Sequence[Ball],
    most: Array,
    accumulator: FloatFormat,
    model: Model,
    scaling: Scaling | None = None,
) -> Ball:
    """`combine` of one or two operands: sums of at `most` so many terms or products."""
    value = combine(*(ball.value for ball in operands))
    terms = terms_of(combine, operands, most, accumulator).scaled(scaling, accumulator)
    is_inexact = any(ball.radius is not None for ball in operands)
    if terms.products and is_inexact and not np.isfinite(value).all():
        # An infinite term may meet a factor that became zero, or changed its sign.
        terms = terms._replace(inherited=np.where(np.isinf(value), np.inf, terms.inherited))
    return _summed(value, terms, accumulator, model)


def mended(value: Array, radius: Array, *operands: Ball, signs_matter: bool = False) -> Ball:
    """The ball, with a radius of zero or infinity wherever its formula gave no finite one.

    An infinite or NaN operand settles the result, and so does a division by an exact zero.
    """
    if is_finite_everywhere(radius):
        return Ball(value, radius)
    settled, doubtful = [], [np.False_]
    for each in operands:
        settled.append(~np.isfinite(each.value) | (signs_matter and each.value == 0))
        if each.radius is not None:
            doubtful.append(np.isinf(each.radius))
            if signs_matter:
                doubtful.append((each.radius >= np.abs(each.value)) & (each.radius > 0))
    is_settled = functools.reduce(np.logical_or, settled, np.False_)
    fallback = np.where(is_settled & ~functools.reduce(np.logical_or, doubtful), 0.0, np.inf)
    return Ball(value, np.where(radius < np.inf, radius, fallback))


def _both(first: Array, second: Array) -> Array:
    return second if first is None else first if second is None else first + second


def _summed(value: Array, terms: Terms, accumulator: FloatFormat, model: Model) -> Ball:
    radius = summation_error(terms, accumulator, model)
    if not np.max(terms.magnitude, initial=0) + np.max(radius, initial=0) < accumulator.max:
        radius = np.where(terms.magnitude + radius < accumulator.max, radius, np.inf)
    return Ball(value, radius if np.any(radius) else None)

"""Arithmetic on balls: the exact result, and how far a kernel's copy of it may be.

Each function gives its result before it is rounded, which is what an output's bound needs. Pass
an intermediate through `rounded`. An infinite radius means that nothing is known, so NaN is
allowed too. An infinite or NaN value with a finite radius must be matched.
docs/functions.md has the derivations.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.bounds.elementary import budget
from jaxval.bounds.enclosure import Enclosure, around, exactly, finite_only
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, radius_of
from jaxval.bounds.sums import Combine, Terms, common_quantum, summation_error
from jaxval.core.dtypes import FLOAT32, FloatFormat

# A GPU's division is off by up to two ULP.
_DIVISION_UNITS = 4
# A truncating adder with two guard bits can lose this many times a small term.
_GUARD = 4
# The difference from the mean so far, and its division by the count.
_RUNNING_STEPS = 8
_SAMPLE = 64


def enclosure(ball: Ball) -> Enclosure:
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


def relative_budget(name: str) -> float:
    """An elementary function's budget, as a share of its result. One ULP is at most 2u."""
    return 2 * budget(name) * FLOAT32.unit


def division_error(format: FloatFormat) -> float:
    """What a quotient may be off by before it is rounded, as a share of it."""
    return _DIVISION_UNITS * FLOAT32.unit + format.unit


def add(a: Ball, b: Ball) -> Ball:
    return Ball(a.value + b.value, _both(a.radius, b.radius))


def subtract(a: Ball, b: Ball) -> Ball:
    return Ball(a.value - b.value, _both(a.radius, b.radius))


def multiply(a: Ball, b: Ball) -> Ball:
    value = a.value * b.value
    if a is b and a.radius is not None:
        return mended(value, a.radius * (2 * np.abs(a.value) + a.radius), a)
    from_a = None if a.radius is None else a.radius * _both(np.abs(b.value), b.radius)
    radius = _both(from_a, None if b.radius is None else np.abs(a.value) * b.radius)
    return Ball(value) if radius is None else mended(value, radius, a, b, signs_matter=True)


def divide(a: Ball, b: Ball, format: FloatFormat = FLOAT32) -> Ball:
    """By a division, or by a product with a reciprocal that is rounded to `format`."""
    value = a.value / b.value
    own = division_error(format)
    nearest = np.maximum(np.abs(b.value) - radius_of(b), 0.0)
    radius = np.abs(value) * (radius_of(b) / nearest * (1 + own) + own)
    if a.radius is not None:
        radius += a.radius * ((1 + own) / nearest)
    return mended(value, radius, a, b, signs_matter=True)


def maximum(a: Ball, b: Ball) -> Ball:
    value = np.maximum(a.value, b.value)
    if a.radius is None and b.radius is None:
        return Ball(value)
    # The top of either ball is the only thing that can lift the result, and its own can lower it.
    radius = np.maximum(radius_of(a) - (value - a.value), radius_of(b) - (value - b.value))
    return mended(value, np.maximum(radius, 0.0), a, b)


def exp(a: Ball, format: FloatFormat = FLOAT32) -> Ball:
    """Also as exp2(x * log2(e)), with the constant and the product rounded to `format`."""
    value = np.exp(a.value)
    reach = np.abs(a.value) * (2 * format.unit)
    if a.radius is not None:
        reach += a.radius * (1 + 2 * format.unit)
    reach += relative_budget("exp")
    if np.max(reach, initial=0) <= 2**-6:
        return mended(value, (1 + 2**-6) * reach * value, a)
    return mended(value, np.exp(a.value + reach) - value, a)


def monotonic(function: Callable[[Array], Array], name: str, a: Ball) -> Ball:
    """A rising or falling `function`, evaluated within the budget of `name`."""
    value = function(a.value)
    radius = np.abs(value) * relative_budget(name)
    if a.radius is None:
        return Ball(value, finite_only(radius, value))
    below, above = function(a.value - a.radius), function(a.value + a.radius)
    moved = np.maximum(np.abs(below - value), np.abs(above - value))
    radius = radius + moved * (1 + relative_budget(name))
    stays = (below == above) | (np.isnan(below) & np.isnan(above) & np.isnan(value))
    radius = np.where(np.isfinite(radius), radius, np.where(stays, 0.0, np.inf))
    return Ball(value, np.where(np.isinf(a.radius), np.inf, radius))


log = functools.partial(monotonic, np.log, "log")
sqrt = functools.partial(monotonic, np.sqrt, "sqrt")


def total(
    a: Ball,
    axes: tuple[int, ...],
    accumulator: FloatFormat,
    model: Model,
    scaled: bool = False,
    scales_exactly: bool = False,
) -> Ball:
    """The sum over `axes`, in any order. One that goes on to be `scaled` may be a running mean.

    Its terms may be scaled first, and stay exact only if it `scales_exactly`, by a power of two.
    """
    add_up = functools.partial(np.sum, axis=axes, keepdims=True)
    value, (size, radius) = add_up(a.value), _finite_parts(a)
    magnitude, inherited = add_up(size), 0.0 if radius is None else add_up(radius)
    stays_exact = radius is None and (scales_exactly or not scaled)
    quantum = _quantum([size], accumulator) if stays_exact else 0.0
    reach = size if radius is None else np.add(size, radius, out=size)
    least = _running_mean_error(reach, axes, magnitude + inherited, accumulator) if scaled else 0.0
    # Adding a term of the same sign costs at most itself, so small ones count as less than a step.
    step = (2 * accumulator.unit / _GUARD) * (magnitude + inherited) + FLOAT32.smallest
    # But one of the other sign, however small, takes a whole step off a sum that is truncated.
    is_mixed = (np.min(a.value, axes, keepdims=True, initial=0) < 0) & (
        np.max(a.value, axes, keepdims=True, initial=0) > 0
    )
    count: Array = np.count_nonzero(reach, axes, keepdims=True) if is_mixed.any() else 0
    if not is_mixed.all():
        count = np.where(is_mixed, count, add_up(np.minimum(reach, step, out=reach)) / step)
    terms = Terms(magnitude, count, quantum, inherited)
    result = _summed(value, terms, accumulator, model, add_up, [a])
    if scaled:
        result = Ball(value, np.maximum(radius_of(result), least + inherited))
    return Ball(*(None if part is None else np.squeeze(part, axes) for part in result))


def contraction(
    combine: Combine,
    operands: list[Ball],
    most: Array,
    accumulator: FloatFormat,
    model: Model,
    scaled: FloatFormat | None = None,
) -> Ball:
    """`combine` of one or two operands: sums of at `most` so many terms or products.

    If the sums go on to be `scaled`, a kernel may scale each term instead, in that format.
    """
    value = combine(*(ball.value for ball in operands))
    sizes, radii = zip(*map(_finite_parts, operands))
    is_exact = all(radius is None for radius in radii)
    quantum = _quantum(sizes, accumulator) if is_exact and not scaled else 0.0
    magnitude, inherited = combine(*sizes), 0.0
    count: Array = most
    if not all(size.all() for size in sizes):
        count = combine(*((size != 0).astype(np.float32) for size in sizes)).astype(np.float64)
    if not is_exact:
        reaches = [s if r is None else np.add(s, r, out=s) for s, r in zip(sizes, radii)]
        inherited = np.maximum(combine(*reaches) - magnitude, 0.0)
    if scaled:
        count = count + scaled.unit / accumulator.unit / 2 + 1
    terms = Terms(magnitude, count, quantum, inherited, len(operands) > 1)
    return _summed(value, terms, accumulator, model, combine, operands)


def mended(value: Array, radius: Array, *operands: Ball, signs_matter: bool = False) -> Ball:
    """The ball, with a radius of zero or infinity wherever its formula broke down.

    An infinite or NaN operand settles the result, and so does a division by an exact zero.
    """
    if np.max(radius, initial=0) < np.inf:
        return Ball(value, radius)
    settled: Any = np.False_
    doubtful: Any = np.False_
    for each in operands:
        settled = settled | ~np.isfinite(each.value) | (signs_matter and each.value == 0)
        if each.radius is not None:
            doubtful = doubtful | np.isinf(each.radius)
            if signs_matter:
                doubtful = doubtful | ((each.radius >= np.abs(each.value)) & (each.radius > 0))
    fallback = np.where(settled & ~doubtful, 0.0, np.inf)
    return Ball(value, np.where(radius < np.inf, radius, fallback))


def _running_mean_error(
    sizes: Array, axes: tuple[int, ...], magnitude: Array, format: FloatFormat
) -> Array:
    """Step k rounds a mean that stands for at most min(k * largest, magnitude), zeros or not."""
    length = math.prod(sizes.shape[axis] for axis in axes)
    largest = np.max(sizes, axes, keepdims=True, initial=FLOAT32.smallest)
    return format.unit * magnitude * (length - magnitude / (2 * largest) + _RUNNING_STEPS)


def _both(first: Array, second: Array) -> Array:
    return second if first is None else first if second is None else first + second


def _finite_parts(ball: Ball) -> tuple[Array, Array]:
    """A new array of the magnitudes, and the radii, with zero for whatever is not finite."""
    size, radius = np.asarray(np.abs(ball.value)), ball.radius
    if not np.max(size, initial=0) < np.inf:
        size = np.where(np.isfinite(size), size, 0.0)
    if radius is None:
        return size, None
    if not np.max(radius, initial=0) < np.inf:
        radius = np.where(np.isfinite(radius), radius, 0.0)
    return size, np.broadcast_to(radius, size.shape)


def _quantum(sizes: Any, accumulator: FloatFormat) -> float:
    """A power of two that divides every term, or zero where a sample rules out an exact sum."""
    samples = [size.flat[:_SAMPLE] for size in sizes]
    span = math.prod(np.max(sample, initial=0) / common_quantum(sample) for sample in samples)
    return 0.0 if span > 2.0**accumulator.precision else math.prod(map(common_quantum, sizes))


def _summed(
    value: Array,
    terms: Terms,
    accumulator: FloatFormat,
    model: Model,
    combine: Combine,
    operands: list[Ball],
) -> Ball:
    radius = summation_error(terms, accumulator, model)
    if not np.max(terms.magnitude, initial=0) + np.max(radius, initial=0) < accumulator.max:
        radius = np.where(terms.magnitude + radius < accumulator.max, radius, np.inf)
    is_inexact = any(ball.radius is not None for ball in operands)
    if len(operands) > 1 and is_inexact and not np.isfinite(value).all():
        # An infinite term may meet a factor that became zero, or changed its sign.
        radius = np.where(np.isinf(value), np.inf, radius)
    radius = _spoiled(radius, combine, *operands)
    return Ball(value, radius if np.any(radius) else None)


def _spoiled(radius: Array, combine: Combine, *operands: Ball) -> Array:
    """`radius`, but infinite wherever `combine` reads an element of which nothing is known."""
    for position, ball in enumerate(operands):
        if ball.radius is not None and not np.max(ball.radius, initial=0) < np.inf:
            marks = [np.ones(np.shape(each.value)) for each in operands]
            marks[position] *= np.isinf(ball.radius)
            radius = np.where(combine(*marks) > 0, np.inf, radius)
    return radius

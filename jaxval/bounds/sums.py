"""Sums of terms or of products, added in any order. docs/bounds.md has the derivations."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.budgets import STEPS, evaluation_error, roundings
from jaxval.bounds.enclosure import Enclosure, around
from jaxval.bounds.grid import Array, as_array, is_finite_everywhere, is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOAT32, FloatFormat

Combine = Callable[..., Array]
"""Sums products of one element of each operand, as the operator does: a window sum, a matmul."""

# FP8 tensor cores keep 14 bits below the largest exponent, which a subnormal overstates by up to 3.
FLOAT8_ACCUMULATOR = replace(FLOAT32, name="fp8 accumulator", precision=11)
# Under a `-steps` trade, a running total may be rounded after so many terms, and so many times.
_TERMS_IN_A_PART, _MOST_PARTS = 16, 16
# A small matrix product is split further, to keep a GPU busy: until its parts hold so many sums.
_MOST_SPLITS, _SUMS_AT_ONCE = 256, 2**20
# A truncating adder with two guard bits can lose this many times a small term.
_GUARD = 4
# So many elements are enough to see that a tensor's mantissas are too long for exact sums.
_SAMPLE = 64
_MANTISSA_BITS = np.int64(2**52 - 1)
# What divides a tensor of zeros: larger than any value, yet finite in a product of three.
_ANY_QUANTUM = 2.0**300


class Scaling(NamedTuple):
    """A sum is multiplied or divided afterwards, so a kernel may do that to each term instead."""

    format: FloatFormat
    is_exact: bool = False
    """Whether the factor is a power of two."""


class Terms(NamedTuple):
    """What the error of each sum depends on. Infinite and NaN terms are left out."""

    magnitude: Array
    """Σ|term|"""
    count: Array
    """How many terms are not zero."""
    quantum: float
    """A power of two that divides every term, or zero."""
    inherited: Array = 0.0
    """The error that the operands bring with them."""
    products: bool = False
    running_error: Array = 0.0
    """What a running mean of the terms may lose, in units of u."""
    length: Array = 1
    """How many terms there are, zeros included."""

    def merged(self, other: "Terms") -> "Terms":
        """The terms of both, in one sum."""
        return Terms(
            self.magnitude + other.magnitude,
            self.count + other.count,
            min(self.quantum, other.quantum),
            self.inherited + other.inherited,
            self.products or other.products,
            length=self.length + other.length,
        )

    def scaled(self, scaling: Scaling | None, accumulator: FloatFormat) -> "Terms":
        """The terms once a kernel has moved a factor onto each, which rounds it and the term."""
        if scaling is None or scaling.is_exact:
            return self
        extra_terms = 1 + scaling.format.unit / roundings("addition", accumulator)
        return self._replace(count=self.count + extra_terms, quantum=0.0)


def terms_of(
    combine: Combine, operands: Sequence[Ball], most: Array, accumulator: FloatFormat = FLOAT32
) -> Terms:
    """The terms of `combine(*operands)`, which has at `most` so many in each sum."""
    sizes, radii = zip(*map(_finite_parts, operands))
    magnitude = combine(*sizes)
    quantum, inherited, reaches = 0.0, 0.0, list(sizes)
    if all(radius is None for radius in radii):
        quantum = _quantum(sizes, accumulator)
    else:
        reaches = [size if r is None else size + r for size, r in zip(sizes, radii)]
        inherited = _spoiled(np.maximum(combine(*reaches) - magnitude, 0.0), combine, operands)
    count = most
    if not all(reach.all() for reach in reaches):
        count = combine(*((reach != 0).astype(np.float64) for reach in reaches))
    return Terms(magnitude, count, quantum, inherited, len(operands) > 1, length=most)


def terms_along(
    x: Ball, axes: Shape, accumulator: FloatFormat, scaling: Scaling | None = None
) -> Terms:
    """The terms of sums over whole axes, which are kept with a size of 1."""
    add_up = functools.partial(np.sum, axis=axes, keepdims=True)
    size, radius = _finite_parts(x)
    magnitude, inherited = add_up(size), 0.0 if radius is None else add_up(radius)
    stays_exact = radius is None and (scaling is None or scaling.is_exact)
    quantum = _quantum([size], accumulator) if stays_exact else 0.0
    reach, total = size if radius is None else size + radius, magnitude + inherited
    # A term of the other sign, however small, takes a whole step off a sum that is truncated.
    is_mixed = (np.min(x.value, axes, keepdims=True, initial=0) < 0) & (
        np.max(x.value, axes, keepdims=True, initial=0) > 0
    )
    count: Array = np.count_nonzero(reach, axes, keepdims=True) if is_mixed.any() else 0
    if not is_mixed.all():
        # Adding a term of the same sign costs at most itself, so a small one counts as less.
        step = roundings("addition", accumulator) / _GUARD * total + FLOAT32.smallest
        count = np.where(is_mixed, count, add_up(np.minimum(reach, step)) / step)
    length = math.prod(size.shape[axis] for axis in axes)
    terms = Terms(magnitude, count, quantum, _spoiled(inherited, add_up, [x]), length=length)
    if scaling:
        largest = np.max(reach, axes, keepdims=True, initial=FLOAT32.smallest)
        terms = terms._replace(running_error=running_error(total, length, largest))
    return terms.scaled(scaling, accumulator)


def running_error(magnitude: Array, length: int, largest: Array = np.inf) -> Array:
    """Step k rounds a mean that stands for at most min(k * largest, magnitude), zeros or not."""
    return magnitude * (length - magnitude / (2 * largest) + STEPS["running mean"].amount)


def _finite_parts(ball: Ball) -> tuple[Array, Array]:
    """The magnitudes and the radii, with zero for whatever is not finite."""
    size, radius = as_array(np.abs(ball.value)), ball.radius
    if not is_finite_everywhere(size):
        size = np.where(np.isfinite(size), size, 0.0)
    if radius is None:
        return size, None
    if not is_finite_everywhere(radius):
        radius = np.where(np.isfinite(radius), radius, 0.0)
    return size, np.broadcast_to(radius, size.shape)


def _spoiled(error: Array, combine: Combine, operands: Sequence[Ball]) -> Array:
    """`error`, but infinite wherever `combine` reads an element of which nothing is known."""
    for position, ball in enumerate(operands):
        if ball.radius is not None and not is_finite_everywhere(ball.radius):
            marks = [np.ones(np.shape(each.value), like=as_array(each.value)) for each in operands]
            marks[position] = marks[position] * np.isinf(ball.radius)
            error = np.where(combine(*marks) > 0, np.inf, error)
    return error


def _quantum(sizes: Sequence[Array], accumulator: FloatFormat) -> float:
    """A power of two that divides every term, or zero where a sample rules out an exact sum."""
    samples = [np.asarray(size.flat[:_SAMPLE]) for size in sizes]
    span = math.prod(np.max(sample, initial=0) / common_quantum(sample) for sample in samples)
    return 0.0 if span > 2.0**accumulator.precision else math.prod(map(common_quantum, sizes))


def common_quantum(sizes: Array) -> float:
    """The largest power of two that divides all of the finite, non-negative `sizes`."""
    sizes = as_array(sizes)
    bits = sizes.view(np.int64)
    without_lowest_bit = (bits & (bits - 1)).view(np.float64)
    lowest_bit = np.where(bits & _MANTISSA_BITS, sizes - without_lowest_bit, sizes)
    return float(np.min(lowest_bit, where=bits != 0, initial=_ANY_QUANTUM))


def summation_error(terms: Terms, accumulator: FloatFormat, model: Model) -> Array:
    """The most that a sum of `terms` can be off by, in any order, rounding or truncating."""
    steps = np.where(terms.count > 1, terms.count, 0) + terms.products
    rounding = roundings("addition", accumulator) * steps * (terms.magnitude + terms.inherited)
    if terms.quantum:
        # Two bits are kept spare, for hardware that aligns a block of terms before it adds them.
        is_exact = terms.magnitude <= 2.0 ** (accumulator.precision - 2) * terms.quantum
        rounding = np.where(is_exact, 0.0, rounding)
    if terms.quantum < (underflow := model.underflow(accumulator)):
        rounding = rounding + 2 * underflow * terms.count
    if model.steps:
        rounding = rounding + _splitting_error(terms, model.steps, model)
    # fmax passes over the NaN that no steps times an infinite error has left.
    return np.fmax(rounding, accumulator.unit * terms.running_error) + terms.inherited


def running_roundings(length: Array, sums: int, are_products: bool) -> Array:
    """How often a `-steps` trade lets the running total of each of so many sums be rounded."""
    splits = min(_SUMS_AT_ONCE // max(sums, 1), _MOST_SPLITS) if are_products else 0
    return np.minimum(np.ceil(length / _TERMS_IN_A_PART), max(splits, _MOST_PARTS))


def _splitting_error(terms: Terms, format: FloatFormat, model: Model) -> Array:
    """Each term may be rounded to `format`, and each part of the sum, and their running total."""
    running = running_roundings(terms.length, np.size(terms.magnitude), terms.products)
    steps = 2 + np.clip(terms.count - 1, 0, running)
    error = np.expm1(steps * format.unit) * (terms.magnitude + terms.inherited)
    is_exact = terms.magnitude <= 2.0**format.precision * terms.quantum
    underflow = model.underflow(format) * (terms.quantum < model.underflow(format))
    return np.where(is_exact, 0.0, error) + 2 * underflow * np.minimum(terms.count, terms.length)


def enclose_sum(
    total: Array, terms: Terms, accumulator: FloatFormat, model: Model, extra: Array = 0.0
) -> Enclosure:
    """The sum of `terms`, whose exact value is `total`, with an `extra` error."""
    radius = summation_error(terms, accumulator, model) + extra
    peak = terms.magnitude + radius
    if np.all(peak < accumulator.max) and not np.any(terms.inherited):
        return around(total, radius)
    finite = np.isfinite(total)
    signed = np.where(finite, total, 0.0)
    # The terms of each sign add up to half of Σ|term| ± the total.
    up, down = ((terms.magnitude + s) / 2 + radius >= accumulator.max for s in (signed, -signed))
    # An infinite term meets an overflow of the other sign, or a factor that became zero.
    may_vanish = terms.products and np.any(terms.inherited)
    spoiled = ~finite & ~(peak < accumulator.max) | (np.isinf(total) & may_vanish)
    enclosure = around(total, radius).also(np.inf, np.inf, up & finite)
    return enclosure.also(-np.inf, -np.inf, down & finite).also_nan(up & down | spoiled)


def scaling_by(divisor: Array, accumulator: FloatFormat) -> Scaling:
    """For an operator that is a mean."""
    return Scaling(accumulator, bool(np.all(is_power_of_two(divisor))))


def enclose_mean(
    mean: Array, terms: Terms, divisor: Array, accumulator: FloatFormat, model: Model
) -> Enclosure:
    """The sum of `terms` over `divisor`. The terms allow for being divided one by one."""
    underflow = 0.0
    if terms.quantum < np.max(divisor, initial=1) * accumulator.tiny:
        underflow = model.underflow(accumulator) * terms.count * divisor
    total = enclose_sum(mean * divisor, terms, accumulator, model, underflow)
    # The sum is rounded. In a half type, so are the divisor and its reciprocal.
    share = accumulator.unit * (1 if accumulator == FLOAT32 else 3)
    quotient = total.scaled(1 / divisor)
    return quotient.widened(lambda end: share * np.abs(end) + evaluation_error("div", end))

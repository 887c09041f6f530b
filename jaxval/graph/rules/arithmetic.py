"""Sums, products, quotients and extremes of two operands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.composites import rescaling_error
from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.operands import Ball, radius_of
from jaxval.graph.blocks import blockwise
from jaxval.graph.program import Step
from jaxval.graph.rules.common import Rule, accumulator, by_kind, elementwise, integer_rule
from jaxval.graph.values import (
    Context,
    Value,
    between,
    corners,
    ends,
    is_wide,
    unknown,
    widened,
)

# A sum of squares stays clear of zero in a ball, unless more of its terms than this are wide.
_WIDE_SHARE = 0.01
_MASKED, _UNDERFLOWING = -(2.0**60), 800.0


def _add(step: Step, context: Context, a: Value, b: Value) -> Value:
    allowance = _rearranged(step, a, b)
    if a.limits or b.limits:
        interval = widened(corners(np.add, [a, b]), 0.0, finite_only(allowance, allowance))
        return between(a.value + b.value, *interval, a, b)
    value, radius = balls.add(a.ball, b.ball)
    if np.ndim(allowance) or allowance:
        return Value(
            *balls.mended(value, allowance + radius_of(Ball(value, radius)), a.ball, b.ball)
        )
    return Value(value, radius)


def _rearranged(step: Step, a: Value, b: Value) -> Any:
    """What it may cost to scale the operands first, or to group them with other terms."""
    if a.is_exact and b.is_exact and not (step.scaled or step.regrouped or max(step.terms) > 1):
        return 0.0
    unit = accumulator(step.format).unit
    shares = [max(step.regrouped, 2 * unit) + 2 * unit * (terms - 1) for terms in step.terms[::-1]]
    return shares[0] * np.abs(a.value) + shares[1] * np.abs(b.value)


def _softmax_shift(step: Step, context: Context, *operands: Value) -> Value:
    """Softmax is the same for any shift, so an error in that only moves what is rounded."""

    def on_block(x: Value, shift: Value) -> Value:
        shift = context.settled(shift)
        radius = None if shift.is_exact else 4 * step.format.unit * shift.radius
        x = context.settled(_without_masks(x, shift.value))
        return _add(step, context, x, Value(-shift.value, radius))

    shifted = blockwise(on_block, operands, step.shape)
    axes = tuple(axis for axis, size in enumerate(step.inputs[1].shape) if size == 1)
    drift = rescaling_error(np.exp(shifted.value), axes, accumulator(step.format))
    limits = shifted.limits and widened(shifted.limits, 0.0, drift)
    return Value(shifted.value, radius_of(shifted.ball) + drift, step.format, limits)


def _without_masks(x: Value, shift: Any) -> Value:
    """A masked score has weight zero, as has an ordinary low one, which takes no special care."""
    if x.limits or not np.min(x.value, initial=0) < _MASKED:
        return x
    low = 2 * np.minimum(shift, 0.0) - _UNDERFLOWING
    is_masked = x.value + radius_of(x.ball) < np.minimum(low, _MASKED)
    radius = None if x.is_exact else np.where(is_masked, 0.0, x.radius)
    return Value(np.where(is_masked, low, x.value), radius, x.pending)


def negated(x: Value) -> Value:
    limits = x.limits and (-x.limits[1], -x.limits[0])
    return x._replace(value=-x.value, limits=limits)


def multiply(a: Value, b: Value) -> Value:
    if a.limits or b.limits:
        return between(a.value * b.value, *corners(np.multiply, [a, b]), a, b)
    return Value(*balls.multiply(a.ball, b.ball))


def magnitude(x: Value) -> Value:
    if x.limits is None:
        return x._replace(value=np.abs(x.value))
    return between(np.abs(x.value), *_magnitude_ends(x), x)._replace(pending=x.pending)


def _magnitude_ends(x: Value) -> tuple[Any, Any]:
    low, high = ends(x)
    return np.maximum(np.maximum(low, -high), 0.0), np.maximum(-low, high)


def square(x: Value) -> Value:
    if x.is_exact or not (x.limits or np.count_nonzero(is_wide(x)) > _WIDE_SHARE * x.value.size):
        ball = x.ball
        return Value(*balls.multiply(ball, ball))
    low, high = _magnitude_ends(x)
    return between(x.value * x.value, low * low, high * high, x)


def _mul(step: Step, context: Context, a: Value, b: Value) -> Value:
    return square(a) if step.inputs[0] == step.inputs[1] else multiply(a, b)


def _div(step: Step, context: Context, a: Value, b: Value) -> Value:
    if not (a.limits or b.limits):
        return Value(*balls.divide(a.ball, b.ball, step.format))
    low, high = widened(corners(np.divide, [a, b]), balls.division_error(step.format))
    least, most = ends(b)
    crossing = (least <= 0) & (most >= 0) & (least < most)
    doubt = unknown(0.0, crossing)
    return between(a.value / b.value, np.where(crossing, np.nan, low), high, a, b, doubt)


def _rounded(step: Step, context: Context, x: Value) -> Value:
    return context.settled(x._replace(pending=step.format))


def _integer_pow(step: Step, context: Context, x: Value) -> Value:
    """By repeated products, each of which is rounded."""

    rounded = functools.partial(_rounded, step, context)

    def power(n: int) -> Value:
        if n <= 1:
            return x if n else Value(np.ones_like(x.value))
        if n % 2:
            return multiply(rounded(power(n - 1)), x)
        return square(x if n == 2 else rounded(power(n // 2)))

    n = step.params["y"]
    return power(n) if n >= 0 else _div(step, context, Value(np.float64(1)), rounded(power(-n)))


def _product_plus(step: Step, context: Context, product: Value, c: Value) -> Value:
    return _add(step, context, _rounded(step, context, product), c)


def _polynomial(step: Step, context: Context, x: Value, *coefficients: Value) -> Value:
    """By Horner's rule. The constant term comes first."""
    *lower, result = coefficients
    for coefficient in reversed(lower):
        result = _product_plus(step, context, multiply(context.settled(result), x), coefficient)
        result = result._replace(pending=step.format)
    return result


def _one_minus_square(step: Step, context: Context, x: Value) -> Value:
    """As it reads, or as (1 + x)(1 - x)."""
    result = _product_plus(step, context, negated(square(x)), Value(np.float64(1)))
    return _rounded(step, context, _rounded(step, context, result))


def _remainder(step: Step, context: Context, a: Value, b: Value) -> Value:
    value = np.fmod(a.value, b.value)
    if a.is_exact and b.is_exact:
        return Value(value)
    low, high = corners(lambda x, y: np.trunc(x / y), [a, b])
    near = radius_of(a.ball) + np.abs(low) * radius_of(b.ball)
    radius = np.where(low == high, near, 2 * (np.abs(b.value) + radius_of(b.ball)))
    # An infinite dividend gives NaN, as a divisor of zero does.
    is_defined = (radius_of(b.ball) < np.abs(b.value)) & (radius_of(a.ball) < np.inf)
    radius = np.where(is_defined, radius, np.inf)
    return Value(*balls.mended(value, radius, a.ball, b.ball, signs_matter=True))


def larger(a: Value, b: Value) -> Value:
    """Rounding is monotonic, so it may stay pending."""
    if a.limits or b.limits:
        result = between(np.maximum(a.value, b.value), *corners(np.maximum, [a, b]), a, b)
    else:
        result = Value(*balls.maximum(a.ball, b.ball))
    return result._replace(pending=a.pending or b.pending)


def smaller(a: Value, b: Value) -> Value:
    return negated(larger(negated(a), negated(b)))


def _unrounded(rule: Callable[..., Value]) -> Rule:
    return lambda step, context, *operands: blockwise(rule, operands, step.shape)


def _quotient(a: Any, b: Any) -> Any:
    """Rounded toward zero. XLA gives all ones for a division by zero."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _power_of_integers(step: Step, context: Context, x: Value) -> Value:
    n = step.params.get("y", 2)
    return integer_rule(lambda a: np.power(a, n))(step, context, x)


def _clamp(low: Any, x: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def _bitwise(function: Callable[..., Any], on_truth: Callable[..., Any]) -> Rule:
    on_bools, on_integers = integer_rule(function, on_truth), integer_rule(function)
    return lambda step, *rest: (on_bools if step.dtype == bool else on_integers)(step, *rest)


def _truth(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on truth values, for ends that may lie beyond 0 and 1."""
    return lambda *xs: function(*(np.clip(x, 0, 1) for x in xs))


def _both(on_floats: Rule, function: Callable[..., Any]) -> Rule:
    return by_kind(on_floats, integer_rule(function, function))


RULES: dict[str, Rule] = {
    "add": _both(elementwise(_add), np.add),
    "add_any": _both(elementwise(_add), np.add),
    "sub": _both(elementwise(lambda s, c, a, b: _add(s, c, a, negated(b))), np.subtract),
    "softmax_shift": _softmax_shift,
    "mul": _both(elementwise(_mul), np.multiply),
    "div": by_kind(elementwise(_div), integer_rule(_quotient, lambda a, b: np.trunc(a / b), True)),
    "rem": by_kind(
        elementwise(_remainder), integer_rule(lambda a, b: np.where(b == 0, a, np.fmod(a, b)))
    ),
    "neg": _both(_unrounded(negated), np.negative),
    "abs": by_kind(_unrounded(magnitude), integer_rule(np.abs)),
    "max": _both(_unrounded(larger), np.maximum),
    "min": _both(_unrounded(smaller), np.minimum),
    "clamp": _both(_unrounded(lambda low, x, high: smaller(larger(x, low), high)), _clamp),
    "square": by_kind(elementwise(lambda s, c, x: square(x)), _power_of_integers),
    "integer_pow": by_kind(elementwise(_integer_pow), _power_of_integers),
    "polynomial": by_kind(
        elementwise(_polynomial),
        integer_rule(lambda x, *cs: functools.reduce(lambda y, c: y * x + c, reversed(cs))),
    ),
    "one_minus_square": elementwise(_one_minus_square),
    **dict.fromkeys(
        ("fma", "fmuladd"),
        elementwise(lambda s, c, x, y, z: _product_plus(s, c, multiply(x, y), z)),
    ),
    "and": _bitwise(np.bitwise_and, _truth(np.minimum)),
    "or": _bitwise(np.bitwise_or, _truth(np.maximum)),
    "xor": _bitwise(np.bitwise_xor, _truth(lambda a, b: np.abs(a - b))),
    "not": _bitwise(np.invert, _truth(lambda a: 1 - a)),
}

"""Sums, products, quotients and extremes of two operands."""

import functools
from collections.abc import Callable

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.budgets import inner_share, roundings
from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.grid import Array
from jaxval.bounds.operands import radius_of
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled
from jaxval.graph.rules.common import Rule, at_least_float32, by_kind, elementwise, integer_rule
from jaxval.graph.values import Value, between, combined, corners, ends, is_wide, unknown, widened

# A sum of squares stays clear of zero in a ball, unless more of its terms than this are wide.
_WIDE_SHARE = 0.01


def add(step: Step, context: Context, a: Value, b: Value) -> Value:
    allowance = _rearranged(step, context, a, b)
    if a.limits or b.limits:
        interval = widened(corners(np.add, [a, b]), 0.0, finite_only(allowance, allowance))
        return between(a.value + b.value, *interval, a, b)
    value, radius = balls.add(a.ball, b.ball)
    if not np.ndim(allowance) and not allowance:
        return Value(value, radius)
    radius = allowance if radius is None else allowance + radius
    return Value(*balls.mended(value, radius, a.ball, b.ball))


def _rearranged(step: Step, context: Context, a: Value, b: Value) -> Array:
    """What it may cost to scale the operands first, or to group them with other terms."""
    leeway, format = context.leeway(step), at_least_float32(step.format)
    terms = leeway.terms if step.name == "add" else (1, 1)
    is_alone = a.is_exact and b.is_exact and not (leeway.regrouped or max(terms) > 1)
    # Zeros and ones are scaled exactly, as in the mask `(1 - keep) * lowest`.
    if is_alone and (not leeway.scaling or (_is_binary(a.value) and _is_binary(b.value))):
        return 0.0
    share = max(leeway.regrouped, roundings("folding", format))
    # An accumulator may start from one operand, and then take in the other's terms one by one.
    of_b, of_a = (share + roundings("addition", format) * (count - 1) for count in terms)
    return of_a * np.abs(a.value) + of_b * np.abs(b.value)


def _is_binary(x: Array) -> bool:
    return all(np.all((part == 0) | (np.abs(part) == 1)) for part in (np.ravel(x)[:1], x))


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


def _magnitude_ends(x: Value) -> tuple[Array, Array]:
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


def _mask(step: Step, context: Context, x: Value, mask: Value) -> Value:
    """Where `x` is not finite and is masked, a product gives NaN and a select gives zero."""
    product = multiply(x, mask)
    is_open = ~np.isfinite(x.value) & (ends(mask)[0] < 1)
    if not is_open.any():
        return product
    return combined(lambda a, b: np.where(is_open, a, b), [unknown(product.value), product])


def _div(step: Step, context: Context, a: Value, b: Value) -> Value:
    """A kernel may multiply by a reciprocal, which may itself underflow or overflow."""
    quotient = _divided(step, context, a, b)
    format, size = at_least_float32(step.format), np.abs(b.value)
    underflows = (size > 1 / format.tiny) & (size < np.inf)
    overflows = (size < 1 / format.max) & (size > 0)
    if not np.any(underflows | overflows):
        return quotient
    lost = finite_only(np.abs(a.value) * context.model.underflow(format) * underflows, a.value)
    low, high = widened(ends(quotient), 0.0, lost)
    doubt = unknown(0.0, overflows)
    return between(quotient.value, np.where(overflows, np.nan, low), high, quotient, doubt)


def _divided(step: Step, context: Context, a: Value, b: Value) -> Value:
    if not (a.limits or b.limits):
        return Value(*balls.divide(a.ball, b.ball, step.format, context.leeway(step).is_last))
    low, high = widened(
        corners(np.divide, [a, b]), inner_share("div") + balls.reciprocal_share(step.format)
    )
    least, most = ends(b)
    crossing = (least <= 0) & (most >= 0) & (least < most)
    doubt = unknown(0.0, crossing)
    return between(a.value / b.value, np.where(crossing, np.nan, low), high, a, b, doubt)


def _rounded(step: Step, context: Context, x: Value) -> Value:
    return settled(x._replace(pending=step.format), context)


def _integer_pow(step: Step, context: Context, x: Value) -> Value:
    """By repeated products, each of which is rounded."""

    rounded = functools.partial(_rounded, step, context)

    def power(n: int) -> Value:
        if n <= 1:
            return x if n else Value(np.ones_like(x.value))
        if n % 2:
            return multiply(rounded(power(n - 1)), x)
        return square(x if n == 2 else rounded(power(n // 2)))

    n = step.params["exponent"]
    return power(n) if n >= 0 else _div(step, context, Value(np.float64(1)), rounded(power(-n)))


def _product_plus(step: Step, context: Context, product: Value, c: Value) -> Value:
    return add(step, context, _rounded(step, context, product), c)


def _polynomial(step: Step, context: Context, x: Value, *coefficients: Value) -> Value:
    """By Horner's rule. The constant term comes first."""
    *lower, result = coefficients
    for coefficient in reversed(lower):
        result = _product_plus(step, context, multiply(settled(result, context), x), coefficient)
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


def _quotient(a: Array, b: Array) -> Array:
    """Rounded toward zero. XLA gives all ones for a division by zero."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _power_of_integers(step: Step, context: Context, x: Value) -> Value:
    n = step.params.get("exponent", 2)
    return integer_rule(lambda a: np.power(a, n))(step, context, x)


def _clamp(low: Array, x: Array, high: Array) -> Array:
    return np.minimum(np.maximum(x, low), high)


def _bitwise(function: Callable[..., Array], on_truth: Callable[..., Array]) -> Rule:
    on_bools, on_integers = integer_rule(function, on_truth), integer_rule(function)
    return lambda step, *rest: (on_bools if step.dtype == bool else on_integers)(step, *rest)


def _truth(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` on truth values, for ends that may lie beyond 0 and 1."""
    return lambda *xs: function(*(np.clip(x, 0, 1) for x in xs))


def _both(on_floats: Rule, function: Callable[..., Array]) -> Rule:
    return by_kind(on_floats, integer_rule(function, function))


RULES: dict[str, Rule] = {
    "add": _both(elementwise(add), np.add),
    "sub": _both(elementwise(lambda s, c, a, b: add(s, c, a, negated(b))), np.subtract),
    "mul": _both(elementwise(_mul), np.multiply),
    "mask": elementwise(_mask),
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
    "fma": elementwise(lambda s, c, x, y, z: _product_plus(s, c, multiply(x, y), z)),
    "and": _bitwise(np.bitwise_and, _truth(np.minimum)),
    "or": _bitwise(np.bitwise_or, _truth(np.maximum)),
    "xor": _bitwise(np.bitwise_xor, _truth(lambda a, b: np.abs(a - b))),
    "not": _bitwise(np.invert, _truth(lambda a: 1 - a)),
}

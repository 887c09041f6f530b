"""Reductions over whole axes, and the running versions of them."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.budgets import inner_share, roundings
from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.multiplication import rounding_drift
from jaxval.bounds.operands import radius_of
from jaxval.core.dtypes import element_type
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled, settled_whole
from jaxval.graph.rules.common import Rule, sum_accumulator
from jaxval.graph.values import Value, between, ends, is_unknown, unknown, widened

Reduce = Callable[[Array], Array]


def monotonic(reduce: Reduce, x: Value) -> Value:
    """For a `reduce` that is exact and never falls as an element rises. Rounding stays pending."""
    value = reduce(x.value)
    if x.is_exact:
        return Value(value, pending=x.pending)
    low, high = (reduce(end) for end in ends(x))
    doubt = [unknown(0.0, np.any(is_unknown(x)))] if np.isnan(low).any() else []
    return between(as_array(value), low, high, *doubt)._replace(pending=x.pending)


def summed(step: Step, context: Context, add_up: Reduce, x: Value, most: Array) -> Value:
    """For any `add_up` that sums up to `most` elements into each output."""
    if not step.is_float:
        value = add_up(x.value).astype(step.dtype)
        return Value(value, None if x.is_exact else add_up(x.radius))
    x, format = settled_whole(x, context), sum_accumulator(step, context)
    ball = balls.contraction(
        add_up, [x.ball], most, format, context.model, context.leeway(step).scaling
    )
    return Value(*ball, step.format)


def extreme_start(dtype: np.dtype, ufunc: np.ufunc) -> float:
    """What a maximum or a minimum of nothing is."""
    lowest, highest = element_type(dtype).extremes
    return lowest if ufunc is np.maximum else highest


def _by_rows(step: Step, x: Value, rule: Callable[[Value, tuple[int, ...]], Value]) -> Value:
    """`rule` of blocks whose reduced axes come last."""
    axes = step.params["axes"]
    last = tuple(range(-len(axes), 0))
    length = math.prod(x.value.shape[axis] for axis in axes)
    moved = x.map(lambda array: np.moveaxis(array, axes, last))
    is_contiguous = x.value.ndim - 1 in axes
    shape = step.shape if is_contiguous else ()
    return blockwise(lambda part: rule(part, last), [moved], shape, length)


def _sum(step: Step, context: Context, x: Value) -> Value:
    if not step.is_float:
        return summed(step, context, lambda array: array.sum(step.params["axes"]), x, 0)
    format = sum_accumulator(step, context)

    def rule(part: Value, axes: tuple[int, ...]) -> Value:
        part = settled(part, context)
        ball = balls.total(part.ball, axes, format, context.model, context.leeway(step).scaling)
        # Each end is summed on its own, and a share of it covers the additions and a factor.
        length = math.prod(part.value.shape[axis] for axis in axes)
        share = roundings("addition", format) * (length + 2)
        if part.limits is None or share >= 1:
            return Value(*ball)
        low, high = (
            end.sum(axes) for end in widened(part.limits, share, context.model.underflow())
        )
        low = np.where(low < -format.max, -np.inf, low)
        high = np.where(high > format.max, np.inf, high)
        return between(as_array(ball.value), low, high, Value(*ball))

    return _by_rows(step, x, rule)._replace(pending=step.format)


def _extreme(ufunc: np.ufunc) -> Rule:
    def rule(part: Value, axes: tuple[int, ...]) -> Value:
        return monotonic(
            lambda a: ufunc.reduce(a, axes, initial=extreme_start(a.dtype, ufunc)), part
        )

    return lambda step, context, x: _by_rows(step, x, rule)


def _bitwise(ufunc: np.ufunc, on_truth: np.ufunc | None = None) -> Rule:
    def rule(step: Step, context: Context, x: Value) -> Value:
        axes = step.params["axes"]
        value = ufunc.reduce(x.value, axes)
        if x.is_exact:
            return Value(value)
        if on_truth is None or step.dtype != bool:
            return unknown(value, x.radius.any(axes))
        doubtful = x.radius > 0
        low, high = (
            on_truth.reduce(end, axes) for end in (x.value & ~doubtful, x.value | doubtful)
        )
        return Value(value, 1.0 * (low != high))

    return rule


def multiplied(step: Step, context: Context, multiply: Reduce, add_up: Reduce, x: Value) -> Value:
    """For any `multiply` of some of the elements into each output. `add_up` sums the same ones."""
    x = settled_whole(x, context)
    value = multiply(x.value)
    if not step.is_float:
        value = value.astype(step.dtype)
        return Value(value) if x.is_exact else unknown(value, np.any(x.radius))
    sizes = np.abs(x.value) + radius_of(x.ball)
    radius = multiply(sizes) * np.exp(rounding_drift(x.ball, add_up, step.format)) - np.abs(value)
    # Another order may overflow or underflow on the way, if some of the factors together do.
    largest, count = multiply(np.maximum(sizes, 1.0)), add_up(np.ones(sizes.shape))
    radius = radius + np.maximum(count - 1, 0) * context.model.underflow(step.format) * largest
    is_known = np.where(count > 1, largest < step.format.max, np.isfinite(radius))
    return Value(value, np.where(is_known, radius, np.inf), step.format)


def _reduce_prod(step: Step, context: Context, x: Value) -> Value:
    multiply, add_up = (functools.partial(f, axis=step.params["axes"]) for f in (np.prod, np.sum))
    return multiplied(step, context, multiply, add_up, x)


def running(step: Step, ufunc: np.ufunc) -> Reduce:
    axis = step.params["axis"]
    if not step.params["reverse"]:
        return lambda array: ufunc.accumulate(array, axis)
    return lambda array: np.flip(ufunc.accumulate(np.flip(array, axis), axis), axis)


def _cumsum(step: Step, context: Context, x: Value) -> Value:
    add_up = running(step, np.add)
    return summed(step, context, add_up, x, add_up(np.ones(step.shape)))


def _cumprod(step: Step, context: Context, x: Value) -> Value:
    return multiplied(step, context, running(step, np.multiply), running(step, np.add), x)


def _cumlogsumexp(step: Step, context: Context, x: Value) -> Value:
    """Each `logaddexp` rounds its result and its correction, and magnifies no earlier error."""
    result = monotonic(running(step, np.logaddexp), settled_whole(x, context))
    sizes = running(step, np.maximum)(finite_only(np.abs(x.value), x.value))
    counts = running(step, np.add)(np.ones(step.shape))
    functions = inner_share("exp") + inner_share("log1p")
    # A result is at most size + log(count). Its difference, exp and log1p round values below 1.
    error = counts * (step.format.unit * (sizes + np.log(counts) + 3) + functions)
    return Value(result.value, radius_of(result.ball) + error, step.format)


RULES: dict[str, Rule] = {
    "reduce_sum": _sum,
    "reduce_max": _extreme(np.maximum),
    "reduce_min": _extreme(np.minimum),
    "reduce_prod": _reduce_prod,
    "reduce_and": _bitwise(np.bitwise_and, np.logical_and),
    "reduce_or": _bitwise(np.bitwise_or, np.logical_or),
    "reduce_xor": _bitwise(np.bitwise_xor),
    "cumsum": _cumsum,
    "cumprod": _cumprod,
    "cummax": lambda step, context, x: monotonic(running(step, np.maximum), x),
    "cummin": lambda step, context, x: monotonic(running(step, np.minimum), x),
    "cumlogsumexp": _cumlogsumexp,
}

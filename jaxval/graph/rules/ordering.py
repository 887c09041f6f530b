"""Sorting and the positions of extremes. Elements whose intervals overlap may trade places."""

import functools

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.operands import radius_of
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOAT32
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled_whole
from jaxval.graph.rules.common import Rule
from jaxval.graph.rules.comparisons import truth
from jaxval.graph.rules.reductions import monotonic
from jaxval.graph.values import Value, between, combined, ends, hull, unknown


def contenders(x: Value, axes: Shape | int, sign: int) -> Array:
    """The elements that may be the largest along `axes`, or with a `sign` of -1 the smallest."""
    low, high = (sign * as_array(end, np.float64) for end in ends(x)[::sign])
    return ~(high < np.max(low, axes, keepdims=True, initial=-np.inf))


def is_decided(x: Value, context: Context) -> bool:
    """Whether the derivative of a maximum of `x` has just one place to go."""
    return x.is_exact and not context.open_ties and not np.isnan(x.value).any()


def _arg(sign: int) -> Rule:
    def rule(step: Step, context: Context, x: Value) -> Value:
        (axis,), x = step.params["axes"], settled_whole(x, context)
        value = as_array((np.argmax if sign > 0 else np.argmin)(x.value, axis), step.dtype)
        if x.is_exact and not context.allows_any_ties:
            return Value(value)
        possible = contenders(x, axis, sign)
        first = np.argmax(possible, axis)
        last = possible.shape[axis] - 1 - np.argmax(np.flip(possible, axis), axis)
        doubtful = np.any(possible & (radius_of(x.ball) > 0), axis)
        if context.allows_any_ties:
            doubtful = doubtful | ~np.isnan(x.value + 0.0).any(axis)
        low, high = (np.where(doubtful, end + 0.0, value) for end in (first, last))
        return between(value, low, high)

    return rule


def _is_extreme(step: Step, context: Context, x: Value) -> Value:
    axes, sign, x = step.params["axes"], step.params["sign"], settled_whole(x, context)
    value = sign * x.value == np.max(sign * x.value, axes, keepdims=True)
    if is_decided(x, context):
        return Value(value)
    possible = contenders(x, axes, sign)
    return truth(value, possible & (possible.sum(axes, keepdims=True) > 1))


def _count_extremes(step: Step, context: Context, x: Value) -> Value:
    """Whichever elements are the extreme, one of them is."""
    low, high = (as_array(np.sum(end, step.params["axes"])) for end in ends(x))
    value = as_array(np.sum(x.value, step.params["axes"]))
    return between(value, np.maximum(low, 1.0), high)._replace(pending=step.format)


def _reordered(key: Value, order: Array, operands: list[Value], is_stable: bool) -> list[Value]:
    """`operands` in `order` along the last axis, which sorts `key` into rising order."""

    def take(x: Value) -> Value:
        return x.map(lambda array: np.take_along_axis(array, order, -1))

    if (key.is_exact and is_stable) or not order.size:
        return list(map(take, operands))
    low, high = ends(take(key))
    below = np.maximum.accumulate(high, -1)[..., :-1]
    above = np.flip(np.minimum.accumulate(np.flip(low, -1), -1), -1)[..., 1:]
    starts_run = np.concatenate([np.ones((*order.shape[:-1], 1), bool), below < above], -1)
    starts, runs = np.flatnonzero(starts_run), np.cumsum(starts_run).reshape(order.shape) - 1

    def anywhere_in_run(x: Value) -> Value:
        pairs = zip((np.minimum, np.maximum), ends(x))
        low, high = (ufunc.reduceat(np.ravel(end + 0.0), starts)[runs] for ufunc, end in pairs)
        return between(x.value, low, high, x)._replace(pending=x.pending)

    return [anywhere_in_run(take(x)) for x in operands]


def _to_last(x: Value, axis: int) -> Value:
    return x.map(lambda array: np.moveaxis(array, axis, -1))


def _from_last(x: Value, axis: int) -> Value:
    return x.map(lambda array: np.moveaxis(array, -1, axis))


def _sorted_values(x: Value) -> Value:
    """The k-th smallest element never falls as an element rises."""
    result = monotonic(lambda array: np.sort(array, -1), x)
    if x.is_exact:
        return result
    if x.value.dtype == np.float64:
        result = _with_subnormals_unsorted(result)
    if np.isfinite(x.radius).all():
        return result
    lost = np.isinf(x.radius).any(-1, keepdims=True)
    radius = np.where(lost, np.inf, 0.0 if result.is_exact else result.radius)
    return Value(result.value, radius, x.pending).spread(x.value.shape)


def _with_subnormals_unsorted(x: Value) -> Value:
    """A device may compare subnormals as zeros, and still return them as they were."""
    is_tiny = np.abs(x.value) < FLOAT32.tiny
    is_flushable = is_tiny & (x.value != 0) & (radius_of(x.ball) > 0)
    if not is_flushable.any():
        return x
    reach = np.max(np.where(is_flushable, np.abs(x.value), 0.0), -1, keepdims=True)
    return hull(x, Value(np.zeros(()), reach), is_tiny & (reach > 0))


def _sort(step: Step, context: Context, *operands: Value) -> list[Value]:
    axis = step.params["axis"]
    moved = [_to_last(x, axis) for x in operands]
    keys = [settled_whole(x, context) for x in moved[: step.params["keys"]]]
    order = np.lexsort(tuple(key.value for key in reversed(keys)), axis=-1)
    is_stable = step.params["is_stable"] and all(key.is_exact for key in keys)
    is_stable &= not context.allows_any_ties
    results = [_sorted_values(moved[0]), *_reordered(keys[0], order, moved[1:], is_stable)]
    return [_from_last(x, axis) for x in results]


def _top_k(step: Step, context: Context, x: Value) -> list[Value]:
    """The last k of a stable sort of the reversed axis, so that the first of equals wins."""
    axis, k = step.params["axis"], step.params["k"]
    x = _to_last(x, axis).map(lambda array: array[..., ::-1])
    key = settled_whole(x, context)
    positions = np.arange(x.value.shape[-1], dtype=step.outputs[1].dtype)[::-1]
    order = np.argsort(x.value, -1, stable=True)
    # XLA ranks -0 below 0, where others call that a tie.
    has_negative_zero = np.any((x.value == 0) & np.signbit(x.value))
    is_stable = step.params["is_stable"] and not (has_negative_zero or context.allows_any_ties)
    indices = _reordered(key, order, [Value(positions).spread(order.shape)], is_stable)
    results = [_sorted_values(x), *indices]
    # XLA ranks -NaN lowest, and the sign of a NaN that was computed is open.
    is_open = (np.isnan(x.value) & (np.signbit(x.value) | bool(x.pending))).any(-1, keepdims=True)
    if is_open.any():
        pick = functools.partial(np.where, is_open)
        results = [combined(pick, [unknown(each.value), each]) for each in results]
    tops = (each.map(lambda a: a[..., ::-1][..., :k]) for each in results)
    return [_from_last(each, axis) for each in tops]


RULES: dict[str, Rule] = {
    "argmax": _arg(1),
    "argmin": _arg(-1),
    "is_extreme": _is_extreme,
    "count_extremes": _count_extremes,
    "sort": _sort,
    "top_k": _top_k,
}

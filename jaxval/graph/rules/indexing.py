"""Steps that move elements to places given by a tensor. A doubtful index could be any."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.grid import Array, writable_copy
from jaxval.bounds.operands import radius_of
from jaxval.bounds.sums import Combine
from jaxval.core.call import Shape
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled_whole
from jaxval.graph.rules.common import Rule, sum_accumulator
from jaxval.graph.rules.reductions import multiplied
from jaxval.graph.values import Value, between, combined, ends, hull, unknown
from jaxval.graph.vocabulary import Indexing


class _Places(NamedTuple):
    flat: Array
    inside: Array
    doubtful: Array


def _places(operand: Shape, indices: Value, shape: Shape, layout: Indexing) -> _Places:
    """Where in the operand each element of the result, or of the updates, lies."""
    grid = np.indices(shape, sparse=True)
    batch_axes = [axis for axis in range(len(shape)) if axis not in layout.window_axes]
    kept = [axis for axis in range(len(operand)) if axis not in layout.dropped]
    windows, batched = dict(zip(kept, layout.window_axes)), dict(layout.batched)
    flat: Array = np.int64(0)
    inside: Array = np.True_
    for axis, size in enumerate(operand):
        position, extent = (
            (grid[windows[axis]], shape[windows[axis]]) if axis in windows else (0, 1)
        )
        if axis in batched:
            position = grid[batch_axes[batched[axis]]]
        if axis in layout.indexed:
            column = indices.value[..., layout.indexed.index(axis)].astype(np.int64)
            start = np.expand_dims(column, layout.window_axes)
            inside = inside & (start >= 0) & (start <= size - extent)
            position = position + np.clip(start, 0, size - extent)
        flat = flat * size + position
    doubtful = not indices.is_exact and np.expand_dims(indices.radius.any(-1), layout.window_axes)
    return _Places(*(np.broadcast_to(each, shape) for each in (flat, inside, doubtful)))


def _any_of(result: Value, x: Value, where: Array) -> Value:
    """`result`, or at the elements `where`, any element of `x`."""
    if not np.any(where):
        return result
    low, high = ends(x)
    limits = np.min(low) + 0.0, np.max(high) + 0.0
    return hull(result, Value(limits[0], np.inf, limits=limits), where)


def _gather(step: Step, context: Context, x: Value, indices: Value) -> Value:
    layout = step.params["indexing"]
    places = _places(x.value.shape, indices, step.shape, layout)
    result = _any_of(x.map(lambda array: array.take(places.flat)), x, places.doubtful)
    if step.params["fill"] is None:
        return result
    stays_inside = places.inside
    for end in () if indices.is_exact else ends(indices):
        stays_inside = stays_inside & _places(x.value.shape, Value(end), step.shape, layout).inside
    if stays_inside.all():
        return result
    fill = np.asarray(step.params["fill"]).astype(x.value.dtype)
    result = combined(lambda a, b: np.where(places.inside, a, b), [result, Value(fill)])
    may_leave = places.doubtful & ~stays_inside
    if not may_leave.any():
        return result
    return combined(lambda a, b: np.where(may_leave, a, b), [unknown(result.value), result])


def _scatter(step: Step, context: Context, x: Value, indices: Value, updates: Value) -> Value:
    layout = step.params["indexing"]
    places = _places(step.shape, indices, updates.value.shape, layout)
    lands = places.inside | step.params["clips"]
    targets, updates = places.flat[lands], updates.map(lambda array: array[lands])
    result = _SCATTERS[step.name](step, context, x.map(np.ravel), targets, updates)
    if places.doubtful.any():
        result = unknown(result.value)
    return result.spread(result.value.shape).map(lambda array: array.reshape(step.shape))


def _applied(ufunc: np.ufunc, base: Array, targets: Array, updates: Array) -> Array:
    result = writable_copy(base, updates)
    ufunc.at(result, targets, updates)
    return result


def _set(step: Step, context: Context, x: Value, targets: Array, updates: Value) -> Value:
    """Of several updates to one place, any may win."""

    def assign(base: Array, new: Array) -> Array:
        result = writable_copy(base, new)
        result[targets] = new
        return result

    result = combined(assign, [x, updates])
    if np.bincount(targets).max(initial=0) <= 1:
        return result
    (low, high), (new_low, new_high) = ends(result), ends(updates)
    low = _applied(np.minimum, low + 0.0, targets, new_low)
    high = _applied(np.maximum, high + 0.0, targets, new_high)
    return between(result.value, low, high, result)._replace(pending=result.pending)


def _extreme(ufunc: np.ufunc) -> Callable[..., Value]:
    def rule(step: Step, context: Context, x: Value, targets: Array, updates: Value) -> Value:
        value = _applied(ufunc, x.value, targets, updates.value)
        low, high = (_applied(ufunc, a + 0.0, targets, b) for a, b in zip(ends(x), ends(updates)))
        return between(value, low, high, x)._replace(pending=x.pending or updates.pending)

    return rule


def scatter_add(step: Step, context: Context, x: Value, targets: Array, updates: Value) -> Value:
    if step.name == "scatter_sub":
        updates = Value(-updates.value, updates.radius, updates.pending)
    x, updates = settled_whole(x, context), settled_whole(updates, context)
    if not step.is_float:
        value = _applied(np.add, x.value, targets, updates.value)
        if x.is_exact and updates.is_exact:
            return Value(value)
        radii = [np.broadcast_to(radius_of(each.ball), each.value.shape) for each in (x, updates)]
        return Value(value, _applied(np.add, radii[0], targets, radii[1]))
    terms, add_up = _with_updates(x, targets, updates)
    most, format = (
        add_up(np.ones(terms.value.size, like=terms.value)),
        sum_accumulator(step, context),
    )
    scaling = context.leeway(step).scaling
    ball = balls.contraction(add_up, [terms.ball], most, format, context.model, scaling)
    return Value(*ball, step.format)


def _with_updates(x: Value, targets: Array, updates: Value) -> tuple[Value, Combine]:
    """The elements of both in one line, and what adds up those that go to each place."""
    places = np.concatenate([np.arange(x.value.size, like=x.value), targets])
    both = combined(lambda *parts: np.concatenate(parts), [x, updates])
    return both, lambda array: np.bincount(places, array, x.value.size)


def _multiply(step: Step, context: Context, x: Value, targets: Array, updates: Value) -> Value:
    factors, add_up = _with_updates(
        settled_whole(x, context), targets, settled_whole(updates, context)
    )

    def multiply(array: Array) -> Array:
        return _applied(np.multiply, array[: x.value.size], targets, array[x.value.size :])

    return multiplied(step, context, multiply, add_up, factors)


def _window(starts: Sequence[Value], outer: Shape, inner: Shape) -> tuple[Array, ...]:
    firsts = [min(max(int(s.value), 0), a - b) for s, a, b in zip(starts, outer, inner)]
    return (*(slice(first, first + size) for first, size in zip(firsts, inner)), ...)


def _is_doubtful(starts: Sequence[Value]) -> Array:
    return np.any([np.any(start.radius) for start in starts])


def _dynamic_slice(step: Step, context: Context, x: Value, *starts: Value) -> Value:
    window = _window(starts, x.value.shape, step.shape)
    is_doubtful = _is_doubtful(starts) and math.prod(step.shape) > 0
    return _any_of(x.map(lambda array: array[window]), x, np.bool_(is_doubtful))


def _dynamic_update(step: Step, context: Context, x: Value, update: Value, *starts: Value) -> Value:
    def assign(base: Array, new: Array) -> Array:
        result = writable_copy(base, new)
        result[_window(starts, step.shape, new.shape)] = new
        return result

    result = combined(assign, [x, update])
    return unknown(result.value) if _is_doubtful(starts) else result


_SCATTERS: dict[str, Callable[..., Value]] = {
    "scatter": _set,
    "scatter_add": scatter_add,
    "scatter_sub": scatter_add,
    "scatter_mul": _multiply,
    "scatter_max": _extreme(np.maximum),
    "scatter_min": _extreme(np.minimum),
}
RULES: dict[str, Rule] = {
    **dict.fromkeys(_SCATTERS, _scatter),
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
}

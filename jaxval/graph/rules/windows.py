"""Reductions over sliding windows, and the derivatives of their extremes."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxval.bounds.grid import Array
from jaxval.bounds.operands import radius_of
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled_whole
from jaxval.graph.rules.common import Rule
from jaxval.graph.rules.indexing import scatter_add
from jaxval.graph.rules.movement import padded
from jaxval.graph.rules.ordering import contenders, is_decided
from jaxval.graph.rules.reductions import extreme_start, monotonic, summed
from jaxval.graph.values import Value, combined, unknown
from jaxval.graph.vocabulary import Window


def window_view(x: Array, window: Window, fill: Array) -> Array:
    """The axes of the output, then those of a window."""
    edges = zip(window.padding, window.input_dilation)
    x = padded(x, fill, [(before, after, gap - 1) for (before, after), gap in edges])
    extents = [(size - 1) * gap + 1 for size, gap in zip(window.sizes, window.dilation)]
    if any(extent > size for extent, size in zip(extents, x.shape)):
        counts = [max((n - e) // s + 1, 0) for n, e, s in zip(x.shape, extents, window.strides)]
        return np.empty((*counts, *window.sizes), x.dtype)
    steps = tuple(slice(None, None, step) for step in (*window.strides, *window.dilation))
    return sliding_window_view(x, extents)[steps]


def over_windows(ufunc: np.ufunc, x: Array, step: Step, start: Array) -> Array:
    view, window = window_view(x, step.params["window"], start), step.params["window"].sizes
    if math.prod(window) > math.prod(view.shape[: x.ndim]):
        return ufunc.reduce(view, tuple(range(x.ndim, view.ndim)))
    return functools.reduce(ufunc, (view[(..., *tap)] for tap in np.ndindex(*window)))


def _sum(step: Step, context: Context, x: Value) -> Value:
    most = math.prod(step.params["window"].sizes)
    return summed(step, context, lambda a: over_windows(np.add, a, step, 0), x, most)


def _extreme(ufunc: np.ufunc) -> Rule:
    def rule(step: Step, context: Context, x: Value) -> Value:
        def reduce(array: Array) -> Array:
            return over_windows(ufunc, array, step, extreme_start(array.dtype, ufunc))

        return monotonic(reduce, x)

    return rule


def _selection(step: Step, context: Context, x: Value) -> tuple[Array, Array, Array]:
    """For each window and tap: its flat position, whether it is chosen, and whether it may be."""
    sign = step.params["sign"]

    def taps(array: Array, fill: Array) -> Array:
        view = window_view(array, step.params["window"], fill)
        return view.reshape(*view.shape[: array.ndim], -1)

    x = combined(taps, [settled_whole(x, context), Value(np.float64(-sign * np.inf))])
    shape = step.inputs[1].shape
    positions = taps(np.arange(math.prod(shape), like=x.value).reshape(shape), -1)
    chosen = np.arange(positions.shape[-1]) == np.argmax(sign * x.value, -1, keepdims=True)
    possible = chosen if is_decided(x, context) else contenders(x, -1, sign)
    return positions, chosen, possible & (positions >= 0)


def _select_and_scatter_add(step: Step, context: Context, source: Value, x: Value) -> Value:
    positions, chosen, possible = _selection(step, context, x)
    source = settled_whole(source, context).map(lambda array: array[..., None])
    doubtful = possible.sum(-1, keepdims=True) > 1
    reach = np.where(np.isnan(source.value), np.inf, np.abs(source.value))
    radius = radius_of(source.ball) + np.where(doubtful, reach, 0.0)
    updates = Value(np.where(chosen, source.value, 0.0), radius if np.any(radius) else None)
    updates = updates.spread(possible.shape).map(lambda array: array[possible])
    zeros = Value(np.zeros(x.value.size))
    result = scatter_add(step, context, zeros, positions[possible], updates)
    return result.map(lambda array: array.reshape(step.shape))


def _select_and_gather_add(step: Step, context: Context, tangent: Value, x: Value) -> Value:
    positions, chosen, possible = _selection(step, context, x)
    result = tangent.map(lambda array: array.take(positions[chosen]).reshape(step.shape))
    doubt = unknown(result.value, possible.sum(-1) > 1)
    return Value(result.value, radius_of(result.ball) + doubt.radius, result.pending)


RULES: dict[str, Rule] = {
    "reduce_window_sum": _sum,
    "reduce_window_max": _extreme(np.maximum),
    "reduce_window_min": _extreme(np.minimum),
    "select_and_scatter_add": _select_and_scatter_add,
    "select_and_gather_add": _select_and_gather_add,
}

"""Comparisons, which are doubtful where the operands overlap, and the selects that follow them."""

import functools
from collections.abc import Callable

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.bounds.operands import radius_of
from jaxval.core.dtypes import is_float
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rules.common import Rule, elementwise
from jaxval.graph.values import Value, combined, ends, hull, is_unknown


def truth(value: Array, doubtful: Array) -> Value:
    return Value(value, 1.0 * doubtful) if np.any(doubtful) else Value(value)


def _comparison(compare: Callable[[Array, Array], Array]) -> Rule:
    def rule(step: Step, context: Context, a: Value, b: Value) -> Value:
        value, lost = compare(a.value, b.value), is_unknown(a) | is_unknown(b)
        if step.inputs[0] == step.inputs[1]:
            return truth(value, lost)
        ties_open = context.open_ties and is_float(step.inputs[0].dtype)
        if a.is_exact and b.is_exact and not ties_open:
            return Value(value)
        (a_low, a_high), (b_low, b_high) = ends(a), ends(b)
        overlap = (a_low <= b_high) & (b_low <= a_high)
        if not ties_open:
            overlap = overlap & (radius_of(a.ball) + radius_of(b.ball) > 0)
        return truth(value, overlap | lost)

    return elementwise(rule)


def _is_finite(step: Step, context: Context, x: Value) -> Value:
    return truth(np.isfinite(x.value), np.isinf(radius_of(x.ball)))


def _select(step: Step, context: Context, *operands: Value) -> Value:
    return blockwise(_selected, operands, step.shape)


def _selected(which: Value, *cases: Value) -> Value:
    result = combined(functools.partial(_pick, which.value), cases)
    if which.is_exact:
        return result
    low, high = ends(which)
    for index, case in enumerate(cases):
        is_possible = (which.radius > 0) & ~(low > index) & ~(high < index)
        if is_possible.any():
            result = hull(result, case, is_possible)
    return result


def _pick(which: Array, *cases: Array) -> Array:
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    return np.choose(which, cases, mode="clip")


def _before(a: Array, b: Array) -> Array:
    """The total order, in which NaN comes last."""
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


RULES: dict[str, Rule] = {
    "eq": _comparison(np.equal),
    "ne": _comparison(np.not_equal),
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "gt": _comparison(np.greater),
    "ge": _comparison(np.greater_equal),
    "lt_to": _comparison(_before),
    "le_to": _comparison(lambda a, b: ~_before(b, a)),
    "eq_to": _comparison(lambda a, b: ~_before(a, b) & ~_before(b, a)),
    "is_finite": elementwise(_is_finite),
    "select": _select,
}

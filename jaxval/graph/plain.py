"""The exact result of a step, with no bound. The commonest steps skip their rules, for speed."""

import functools
from collections.abc import Callable

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.core.dtypes import is_float
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled
from jaxval.graph.rules import RULES, elementary, products, reductions, windows
from jaxval.graph.values import Value

Plain = Callable[..., list[Array]]

_ON_FLOATS: dict[str, Callable[..., Array]] = {
    **{name: function.evaluate for name, function in elementary.UNARY.items()},
    **dict.fromkeys(("exp", "online_exp"), np.exp),
    **dict.fromkeys(("sub", "softmax_shift"), np.subtract),
    **dict.fromkeys(("mul", "mask"), np.multiply),
    "add": np.add,
    "div": np.divide,
    "neg": np.negative,
    "square": np.square,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
}
SUMS: dict[str, Callable[..., Array]] = {
    "dot": products.contracted,
    "conv": products.convolved,
    "reduce_sum": lambda step, x: x.sum(step.params["axes"]),
    "cumsum": lambda step, x: reductions.running(step, np.add)(x),
    "reduce_window_sum": lambda step, x: windows.over_windows(np.add, x, step, 0),
}
"""Each takes the step and its operands."""


def plain(step: Step, context: Context) -> Plain:
    """The function from the operands of `step` to a list of its results."""
    shortcut = _shortcut(step, context) if step.is_float else None

    def results(*operands: Array) -> list[Array]:
        if shortcut:
            found = [shortcut(*operands)]
        else:
            values = ruled(step, context, *operands)
            found = [(settled(x, context) if _may_saturate(x) else x).value for x in values]
        pairs = zip(map(as_array, found), step.outputs)
        return [x if x.shape == y.shape else np.broadcast_to(x, y.shape) for x, y in pairs]

    return results


def ruled(step: Step, context: Context, *operands: Array) -> list[Value]:
    """By the step's rule, on exact operands. So a radius is the step's own error."""
    results = RULES[step.name](step, context, *map(Value, operands))
    return [results] if isinstance(results, Value) else results


def _shortcut(step: Step, context: Context) -> Callable[..., Array] | None:
    if step.name in SUMS:
        return functools.partial(SUMS[step.name], step)
    if step.name == "integer_pow" and step.params["exponent"] in (2, 3):
        return lambda x: x * x if step.params["exponent"] == 2 else x * x * x
    if step.name == "cast" and is_float(step.inputs[0].dtype):
        is_exact = not (step.format.may_saturate or context.leeway(step).is_stored)
        return as_array if is_exact else None
    return _ON_FLOATS.get(step.name)


def _may_saturate(x: Value) -> bool:
    return bool(x.pending and x.pending.may_saturate)

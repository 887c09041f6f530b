"""What the rules of several families share."""

import functools
from collections.abc import Callable

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.operands import radius_of
from jaxval.bounds.sums import FLOAT8_ACCUMULATOR
from jaxval.core.dtypes import FLOAT32, FloatFormat, element_type
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.program import Step, format_of
from jaxval.graph.rounding import settled
from jaxval.graph.values import Value, between, corners, unknown
from jaxval.graph.vocabulary import PRODUCTS, Precision

Rule = Callable[..., Value | list[Value]]
"""Takes the step, the context and the operands, and gives the result or a list of them."""


def elementwise(rule: Callable[..., Value], rounds: bool = True) -> Callable[..., Value]:
    """From `rule(step, context, *settled operands)`, whose float result `rounds` afterwards."""

    def applied(step: Step, context: Context, *operands: Value) -> Value:
        def on_block(*parts: Value) -> Value:
            return rule(step, context, *(settled(part, context) for part in parts))

        result = blockwise(on_block, operands, step.shape)
        return result._replace(pending=step.format) if rounds and step.is_float else result

    return applied


def by_kind(on_floats: Rule, on_integers: Rule) -> Rule:
    return lambda step, *rest: (on_floats if step.is_float else on_integers)(step, *rest)


def integer_rule(
    exact: Callable[..., Array],
    real: Callable[..., Array] | None = None,
    by_first_only: bool = False,
) -> Callable[..., Value]:
    """`exact` wraps as XLA does. `real` is the same on floats, if monotonic in each operand.

    With `by_first_only`, it is monotonic only for as long as the second operand is known.
    """

    def rule(step: Step, context: Context, *operands: Value) -> Value:
        value = as_array(exact(*(x.value for x in operands))).astype(step.dtype, copy=False)
        if all(x.is_exact for x in operands):
            return Value(value)
        doubtful = functools.reduce(
            np.logical_or, [x.radius > 0 for x in operands if x.radius is not None]
        )
        if real is None:
            return unknown(value, doubtful)
        reals = [x._replace(value=x.value.astype(np.float64)) for x in operands]
        low, high = (np.where(doubtful, end, value) for end in corners(real, reals))
        element = element_type(step.dtype)
        lost = (low < element.lowest) | (high > element.highest)
        lost = lost | (by_first_only and radius_of(operands[1].ball) > 0)
        return between(value, np.where(lost, np.nan, low), high)

    return elementwise(rule)


def at_least_float32(format: FloatFormat) -> FloatFormat:
    """Half types accumulate in float32."""
    return format if format.precision > FLOAT32.precision else FLOAT32


def sum_accumulator(step: Step, context: Context) -> FloatFormat:
    """The narrowest format in which a kernel may add up the terms of `step` one by one."""
    own = format_of(step.dtype)
    if step.name in PRODUCTS:
        if context.leeway(step).is_on_float8 and "float8-sums" in context.model.allow:
            return FLOAT8_ACCUMULATOR
        named = step.params.get("precision", Precision()).accumulator
        return at_least_float32(own) if named is None else format_of(named)
    own = own if context.half_sums else at_least_float32(own)
    # Under a trade, a whole sum is rounded only in parts. The others store each partial result.
    return own if step.name == "reduce_sum" else context.model.coarsened(own)

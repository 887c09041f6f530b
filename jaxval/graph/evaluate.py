"""Runs a program on exact inputs, and gives what a right kernel may return."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.enclosure import Enclosure, finite_only
from jaxval.bounds.operands import Ball, flushable
from jaxval.core.dtypes import is_float
from jaxval.core.errors import UsageError
from jaxval.graph import control
from jaxval.graph.blocks import blockwise, recycling
from jaxval.graph.chains import chained
from jaxval.graph.overflow import finite_range, overflow_of, saturated
from jaxval.graph.parameters import operand_dtypes, refused
from jaxval.graph.program import Program, Step, format_of
from jaxval.graph.rules import RULES
from jaxval.graph.rules.casts import converted, literal
from jaxval.graph.rules.elementary import FUNCTIONS
from jaxval.graph.values import Context, Value, ends, is_unknown


def require_supported(program: Program) -> None:
    for step in program.all_steps():
        if why := unsupported(step):
            raise UsageError(f"jaxval has no error model for {why}, from {step.source}")


def unsupported(step: Step) -> str:
    """What stands in the way of evaluating `step`, if anything."""
    if step.name not in RULES and step.name not in control.RULES:
        return f"the primitive {step.name!r}"
    for slot in (*step.inputs, *step.outputs):
        if not isinstance(slot.dtype, np.dtype) or slot.dtype.kind in "cO":
            return f"the primitive {step.name!r} on {slot.dtype}"
    if names := list(refused(step)):
        return f"the primitive {step.name!r} with {' and '.join(names)}"
    return ""


@np.errstate(all="ignore")
@recycling()
def enclose(program: Program, inputs: Sequence[Any], context: Context) -> tuple[Enclosure, ...]:
    context = replace(context, overflows=set())
    enclosures = _enclosures(program, inputs, context)
    if not context.overflows:
        return enclosures
    # Some hardware saturates a float8 overflow, and some gives NaN.
    others = _enclosures(program, inputs, replace(context, saturates=False, watch=None))
    return tuple(map(_or_with_nan, enclosures, others, (y.dtype for y in program.outputs)))


def _or_with_nan(saturating: Enclosure, other: Enclosure, dtype: np.dtype[Any]) -> Enclosure:
    """In `other`, an element of which nothing is known is one that the NaN may have reached."""
    low, high = np.asarray(other.low), np.asarray(other.high)
    is_reached = functools.reduce(np.logical_or, (np.isnan(s.low) & s.where for s in other.spans))
    joined = saturating.also(
        low, high, ~is_reached & ((low != saturating.low) | (high != saturating.high))
    )
    return (
        joined.also_nan(is_reached) if is_float(dtype) else joined.also(-np.inf, np.inf, is_reached)
    )


def _enclosures(program: Program, inputs: Sequence[Any], context: Context) -> tuple[Enclosure, ...]:
    results = evaluate(chained(program), [given(x, context) for x in inputs], context)
    if any(step.name in FUNCTIONS for step in program.all_steps()):
        results = list(map(_within_a_budget, results))
    return tuple(enclosure(x, slot.dtype, context) for x, slot in zip(results, program.outputs))


def evaluate(program: Program, inputs: Sequence[Value], context: Context) -> list[Value]:
    def constant(array: np.ndarray) -> Value:
        return given(array, context) if array.shape else literal(array)

    return program.run(inputs, constant, functools.partial(apply, context))


def apply(context: Context, step: Step, operands: list[Value]) -> list[Value]:
    if dtypes := operand_dtypes(step):
        sources = (slot.dtype for slot in step.inputs)
        operands = list(map(converted, operands, sources, dtypes, [context] * len(dtypes)))
    if step.name in control.RULES:
        run = functools.partial(evaluate, context=context)
        results: Any = control.RULES[step.name](step, run, *operands)
    else:
        results = RULES[step.name](step, context, *operands)
    results = [results] if isinstance(results, Value) else results
    results = [x.map(np.asarray).spread(slot.shape) for x, slot in zip(results, step.outputs)]
    if context.watch and results:
        context.watch(step, operands, results[0])
    return results


def given(tensor: Any, context: Context) -> Value:
    """An input. It is exact, unless it holds subnormals that a kernel may read as zero."""
    array = np.asarray(tensor)
    if not is_float(array.dtype):
        return Value(array)

    def on_block(part: Value) -> Value:
        value = part.value.astype(np.float64)
        flushed = flushable(value, context.model)
        return Value(value, None if flushed is None else np.where(flushed, np.abs(value), 0.0))

    return blockwise(on_block, [Value(array)], array.shape)


def enclosure(x: Value, dtype: np.dtype[Any], context: Context) -> Enclosure:
    """What an output of `dtype` may hold before its last rounding."""
    format = format_of(dtype) if is_float(dtype) else None
    if x.pending != format or (format and dtype.itemsize == 8):
        x = context.settled(x)
    value = np.asarray(x.value, np.float64)
    if x.limits is None:
        result = balls.enclosure(Ball(value, x.radius))
    else:
        lost = is_unknown(x)
        result = Enclosure(value, *x.limits).also(-np.inf, np.inf, lost).also_nan(lost)
    if format and dtype.itemsize == 1:
        # Hardware may saturate these, whatever the format has for an overflow.
        (low, high), (lowest, highest) = ends(x), finite_range(format)
        for end, beyond in ((low, low <= lowest), (high, high >= highest)):
            result = result.also(saturated(end, format), saturated(end, format), beyond)
            result = result.also_nan(beyond & np.isnan(overflow_of(format)))
    if dtype.kind in "iu" and dtype.itemsize == 8 and x.is_exact:
        result = replace(result, integers=x.value)
    return result


def _within_a_budget(x: Value) -> Value:
    """Another formula may end in an elementary function, as softplus does in log1p(exp(x))."""
    if x.is_exact or x.limits or x.value.dtype != np.float64:
        return x

    def on_block(part: Value) -> Value:
        least = finite_only(balls.relative_budget("log") * np.abs(part.value), part.value)
        return Value(np.maximum(part.radius, least * (part.radius > 0)))

    return x._replace(radius=blockwise(on_block, [x], x.value.shape).value)

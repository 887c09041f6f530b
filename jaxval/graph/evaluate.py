"""Runs a graph on exact inputs, and gives what a right kernel may return."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds import balls, budgets
from jaxval.bounds.enclosure import Enclosure, finite_only
from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.operands import Ball, flushable
from jaxval.core.dtypes import element_type, is_float
from jaxval.core.errors import UsageError
from jaxval.graph import control
from jaxval.graph.analysis import Prepared
from jaxval.graph.blocks import blockwise, recycling
from jaxval.graph.branches import Branches
from jaxval.graph.context import Context
from jaxval.graph.program import Graph, Step, format_of
from jaxval.graph.rounding import overflows_to_nan, settled, with_overflows
from jaxval.graph.rules import RULES
from jaxval.graph.rules.casts import converted, literal
from jaxval.graph.rules.elementary import FUNCTIONS
from jaxval.graph.values import Value, is_unknown

_FLOAT64_BITS = 64
_FUNCTIONS = {*FUNCTIONS, "online_exp"}


def require_supported(graph: Graph) -> None:
    for step in graph.all_steps():
        if step.name == "opaque":
            why = step.params["why"]
            raise UsageError(f"jaxval has no error model for {why}, from {step.source}")


@np.errstate(all="ignore")
@recycling()
def enclose(
    prepared: Prepared, inputs: Sequence[Array | Value], context: Context
) -> tuple[Enclosure, ...]:
    """What each output may hold before its last rounding. An input that is an array is exact."""
    with_nan = _enclosures(prepared, inputs, context)
    formats = (step.format for step in prepared.graph.all_steps() if step.is_float)
    if not any(each.others for each in with_nan) or not any(map(overflows_to_nan, formats)):
        return with_nan
    # Some hardware saturates a float8 overflow, and some gives NaN. No interval holds both.
    saturating = _enclosures(prepared, inputs, replace(context, saturates=True))
    return tuple(map(_either, saturating, with_nan, (y.dtype for y in prepared.graph.outputs)))


def evaluate(
    prepared: Prepared,
    inputs: Sequence[Array | Value],
    context: Context,
    branches: Branches | None = None,
) -> list[Value]:
    """What is known of each output. `enclosure` finishes one."""
    context = replace(context, leeways=prepared.leeways)
    values = [x if isinstance(x, Value) else _given(x, context) for x in inputs]
    results = _run(context, branches, prepared.graph, values)
    functions = (step for step in prepared.graph.all_steps() if step.name in _FUNCTIONS)
    if any(not context.leeway(step).is_last for step in functions):
        return list(map(_within_a_budget, results))
    return results


def enclosure(x: Value, dtype: np.dtype, context: Context) -> Enclosure:
    """What an output of `dtype` may hold before its last rounding."""
    element = element_type(dtype)
    format = format_of(dtype) if element.is_float else None
    # The comparison has no grid finer than float64's own, so that rounding is paid for here.
    if x.pending != format or element.bits == _FLOAT64_BITS:
        x = settled(x, context)
    value = as_array(x.value, np.float64)
    if x.limits is None:
        result = balls.enclosure(Ball(value, x.radius))
    else:
        lost = is_unknown(x)
        result = Enclosure(value, *x.limits).also(-np.inf, np.inf, lost).also_nan(lost)
    if format:
        return with_overflows(result, x, format)
    needs_all_bits = element.bits == _FLOAT64_BITS and x.is_exact
    return replace(result, integers=x.value) if needs_all_bits else result


def _enclosures(
    prepared: Prepared, inputs: Sequence[Array | Value], context: Context
) -> tuple[Enclosure, ...]:
    branches = Branches() if context.grades_branches else None
    results = zip(evaluate(prepared, inputs, context, branches), prepared.graph.outputs)
    first, *others = (enclosure(x, slot.dtype, context) for x, slot in results)
    return replace(first, branches=branches.graded()) if branches else first, *others


def _either(saturating: Enclosure, with_nan: Enclosure, dtype: np.dtype) -> Enclosure:
    """In `with_nan`, an element of which nothing is known is one that the NaN may have reached."""
    low, high = as_array(with_nan.low), as_array(with_nan.high)
    is_reached = functools.reduce(
        np.logical_or, (np.isnan(s.low) & s.where for s in with_nan.spans)
    )
    differs = (low != saturating.low) | (high != saturating.high)
    joined = saturating.also(low, high, differs & ~is_reached)
    if is_float(dtype):
        return joined.also_nan(is_reached)
    return joined.also(-np.inf, np.inf, is_reached)


def _run(
    context: Context, branches: Branches | None, graph: Graph, inputs: Sequence[Value]
) -> list[Value]:
    def constant(array: np.ndarray) -> Value:
        return _given(array, context) if array.shape else literal(array)

    return graph.run(inputs, constant, functools.partial(_apply, context, branches))


def _apply(
    context: Context, branches: Branches | None, step: Step, operands: list[Value]
) -> list[Value]:
    if "precision" in step.params and (dtypes := step.params["precision"].operands):
        triples = zip(operands, step.inputs, dtypes)
        factors = [converted(x, slot.dtype, dtype, context) for x, slot, dtype in triples]
        operands = [*factors, *operands[len(factors) :]]
    results: Value | list[Value]
    if step.bodies:
        run = functools.partial(_run, context, branches)
        results = control.RULES[step.name](step, run, *operands)
    else:
        results = RULES[step.name](step, context, *operands)
    results = [results] if isinstance(results, Value) else results
    results = [x.map(as_array).spread(slot.shape) for x, slot in zip(results, step.outputs)]
    if branches:
        branches.watch(step, operands, results[0])
    return results


def _given(tensor: Array, context: Context) -> Value:
    """An input. It is exact, unless it holds subnormals that a kernel may read as zero."""
    array = as_array(tensor)
    if not is_float(array.dtype):
        return Value(array)

    def on_block(part: Value) -> Value:
        value = part.value.astype(np.float64)
        flushed = flushable(value, context.model)
        return Value(value, None if flushed is None else np.where(flushed, np.abs(value), 0.0))

    return blockwise(on_block, [Value(array)], array.shape)


def _within_a_budget(x: Value) -> Value:
    """Another formula may end in an elementary function, as softplus does in log1p(exp(x))."""
    if x.is_exact or x.limits or x.value.dtype != np.float64:
        return x

    def on_block(part: Value) -> Value:
        least = finite_only(budgets.inner_share("log") * np.abs(part.value), part.value)
        return Value(np.maximum(part.radius, least * (part.radius > 0)))

    return x._replace(radius=blockwise(on_block, [x], x.value.shape).value)

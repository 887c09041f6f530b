"""Runs a graph on exact inputs, and gives what a right kernel may return."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds import balls, budgets
from jaxval.bounds.enclosure import Enclosure, finite_only
from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.operands import Ball, flushable
from jaxval.core.accelerator import Accelerator
from jaxval.core.boxes import Box, index_of
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type, is_float
from jaxval.core.errors import UsageError
from jaxval.core.result import Grade
from jaxval.graph import control
from jaxval.graph.analysis import Prepared
from jaxval.graph.blocks import Assembly, blockwise
from jaxval.graph.branches import Branches
from jaxval.graph.context import Context
from jaxval.graph.program import Graph, Step, format_of
from jaxval.graph.rounding import overflows_to_nan, settled, with_overflows
from jaxval.graph.rules import RULES
from jaxval.graph.rules.casts import converted, literal
from jaxval.graph.rules.elementary import FUNCTIONS
from jaxval.graph.tiling import Part, Tiling, room_for
from jaxval.graph.values import Value, is_unknown

BYTES_PER_ELEMENT = 24
"""A value and a radius in float64, and some room for the two ends of an interval."""
_FLOAT64_BITS = 64
_FUNCTIONS = {*FUNCTIONS, "online_exp"}


def require_supported(graph: Graph) -> None:
    for step in graph.all_steps():
        if step.name == "opaque":
            why = step.params["why"]
            raise UsageError(f"jaxval has no error model for {why}, from {step.source}")


class Bounds:
    """The bounds of one call. Those of a large graph are computed a part at a time, on demand."""

    def __init__(
        self,
        prepared: Prepared,
        inputs: Sequence[Array | Value],
        context: Context,
        accelerator: Accelerator | None = None,
    ) -> None:
        self._graph, self._context = prepared.graph, replace(context, leeways=prepared.leeways)
        self._branches = Branches() if context.grades_branches else None
        room = room_for(BYTES_PER_ELEMENT, accelerator)

        def tiling(context: Context, branches: Branches | None) -> Tiling[Value]:
            interpreters = _Bounding(context, branches), _Bounding(context, None)
            return Tiling(prepared, room, inputs, *interpreters, accelerator)

        self.tiling = tiling(self._context, self._branches)
        steps = list(prepared.graph.all_steps())
        self._has_nan_overflows = any(s.is_float and overflows_to_nan(s.format) for s in steps)
        self._saturating = tiling(replace(self._context, saturates=True), None)
        functions = (self._context.leeway(step) for step in steps if step.name in _FUNCTIONS)
        self._has_inner_functions = not all(leeway.is_last for leeway in functions)

    @property
    def branches(self) -> tuple[Grade, ...]:
        """Of all that has been computed so far."""
        return self._branches.graded() if self._branches else ()

    def value(self, part: Part, saturating: bool = False) -> Value:
        x = (self._saturating if saturating else self.tiling).part(part)
        return _within_a_budget(x) if self._has_inner_functions else x

    @np.errstate(all="ignore")
    def enclosure(self, part: Part) -> Enclosure:
        dtype, context = self._graph.outputs[part.output].dtype, self._context
        with_nan = enclosure(self.value(part), dtype, context)
        if not (with_nan.others and self._has_nan_overflows):
            return with_nan
        # Some hardware saturates a float8 overflow, and some gives NaN. No interval holds both.
        saturating = enclosure(self.value(part, True), dtype, replace(context, saturates=True))
        return _either(saturating, with_nan, dtype)


def enclose(
    prepared: Prepared, inputs: Sequence[Array | Value], context: Context
) -> tuple[Enclosure, ...]:
    """What each output may hold before its last rounding. An input that is an array is exact."""
    bounds = Bounds(prepared, inputs, context)
    first, *others = (bounds.enclosure(Part(i)) for i in range(len(prepared.graph.outputs)))
    return replace(first, branches=bounds.branches), *others


def evaluate(prepared: Prepared, inputs: Sequence[Array | Value], context: Context) -> list[Value]:
    """What is known of each output. `enclosure` finishes one."""
    bounds = Bounds(prepared, inputs, context)
    return [bounds.value(Part(i)) for i in range(len(prepared.graph.outputs))]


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


class _Bounding(NamedTuple):
    """Interprets a graph by the rules."""

    context: Context
    branches: Branches | None

    def given(self, array: Array | Value) -> Value:
        return array if isinstance(array, Value) else _given(array, self.context)

    def constant(self, array: np.ndarray) -> Value:
        return self.given(array) if array.shape else literal(array)

    def apply(self, step: Step, operands: list[Value]) -> list[Value]:
        context = self.context
        if "precision" in step.params and (dtypes := step.params["precision"].operands):
            triples = zip(operands, step.inputs, dtypes)
            factors = [converted(x, slot.dtype, dtype, context) for x, slot, dtype in triples]
            operands = [*factors, *operands[len(factors) :]]
        results: Value | list[Value]
        if step.bodies:
            results = control.RULES[step.name](step, self._run, *operands)
        else:
            results = RULES[step.name](step, context, *operands)
        results = [results] if isinstance(results, Value) else results
        results = [x.map(as_array).spread(slot.shape) for x, slot in zip(results, step.outputs)]
        if self.branches:
            self.branches.watch(step, operands, results[0], context)
        return results

    def joined(self, shape: Shape, pieces: Iterable[tuple[Box, Value]]) -> Value:
        assembly = Assembly(shape)
        for box, piece in pieces:
            assembly.put(index_of(box), piece)
        return assembly.whole()

    def _run(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        return graph.run(inputs, self.constant, self.apply)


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

"""Runs a JAX function on the device a primitive at a time, and shows each to a visitor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.frontends.stored import flat_record
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import PRODUCTS
from jaxval.graph.control import scan_parts, while_parts
from jaxval.graph.evaluate import enclose, unsupported
from jaxval.graph.program import Program, Step, summed_terms
from jaxval.graph.rules import movement
from jaxval.graph.values import Context


@dataclass(frozen=True)
class Primitive:
    """One step of a function. A step in a loop is an equal value at each turn."""

    _step: Step

    @property
    def name(self) -> str:
        """As JAX calls it."""
        return self._step.name

    @property
    def source(self) -> str:
        return self._step.source

    @property
    def refusal(self) -> str:
        """Why it cannot be judged, or nothing if it can."""
        return next(filter(None, map(unsupported, Program(steps=[self._step]).all_steps())), "")

    @property
    def only_moves(self) -> bool:
        return self._step.name in movement.RULES

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product or a convolution."""
        return self._step.name in PRODUCTS

    @property
    def gives_floats(self) -> bool:
        return self._step.is_float

    @property
    def terms(self) -> int:
        """The most that one output adds up."""
        step = self._step
        if step.name == "cumsum":
            return step.shape[step.params["axis"]]
        if step.name == "reduce_window_sum":
            return math.prod(step.params["window_dimensions"])
        return summed_terms(step)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return run_on_device(self._step, list(operands))

    def call(self, operands: Sequence[Any]) -> Call:
        # The runner takes a call's dtype from its inputs, so a step with none gets one.
        return Call(tuple(map(np.asarray, operands)) or (np.zeros((), self._step.dtype),), {})

    def record(self) -> Operator:
        """The step alone as an operator, which takes what `call` gives."""
        # A step may read a tensor twice, as x @ x does, and a probe changes just one of the two.
        inputs = tuple(slot._replace(number=-1 - i) for i, slot in enumerate(self._step.inputs))
        step = replace(self._step, inputs=inputs)
        program = Program(step.inputs, {}, [step], step.outputs)
        specs = tuple(OutputSpec(slot.shape, slot.dtype.name) for slot in step.outputs)

        def bound(call: Call, model: Model) -> Any:
            return enclose(program, call.inputs[: len(inputs)], Context(model, half_sums=False))

        dtypes = [slot.dtype for slot in inputs] or [step.dtype]
        record = flat_record(step.name, dtypes, lambda call: specs, bound)
        return replace(record, terms=lambda shapes, attrs: summed_terms(step))


Visitor = Callable[[Primitive, list[Any], list[Any]], None]
"""Is shown a primitive, its operands and its results, which are on the device."""


def run_in_steps(function: Callable[..., Any], arrays: Sequence[Any], visit: Visitor) -> Any:
    """What `function(*arrays)` returns. Loops and branches are followed, and not shown whole."""
    program, returned = trace(function, *arrays)
    return jax.tree.unflatten(jax.tree.structure(returned), _run(program, arrays, visit))


def _run(program: Program, inputs: Sequence[Any], visit: Visitor) -> list[Any]:
    return program.run(inputs, jax.device_put, functools.partial(_apply, visit))


def _apply(visit: Visitor, step: Step, operands: list[Any]) -> list[Any]:
    if step.name == "cond":
        index = int(np.clip(operands[0], 0, len(step.bodies) - 1))
        return _run(step.bodies[index], operands[1:], visit)
    if step.name == "scan":
        return _scan(step, operands, visit)
    if step.name == "while" and not step.bodies[0].outputs[0].shape:
        test_constants, constants, carry = while_parts(step, operands)
        while _run(step.bodies[0], [*test_constants, *carry], visit)[0]:
            carry = _run(step.bodies[1], [*constants, *carry], visit)
        return carry
    outputs = run_on_device(step, operands)
    visit(Primitive(step), operands, outputs)
    return outputs


def _scan(step: Step, operands: list[Any], visit: Visitor) -> list[Any]:
    constants, carry, scanned = scan_parts(step, operands)
    order, rows = -1 if step.params["reverse"] else 1, []
    for i in range(step.params["length"])[::order]:
        results = _run(step.bodies[0], [*constants, *carry, *(x[i] for x in scanned)], visit)
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    if not rows:
        return [*carry, *(jnp.zeros(y.shape, y.dtype) for y in step.outputs[len(carry) :])]
    return [*carry, *map(jnp.stack, zip(*rows[::order]))]


def run_on_device(step: Step, operands: list[Any]) -> list[Any]:
    # A primitive that holds a function, as shard_map does, is bound with other parameters.
    result = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return list(result) if step.primitive.multiple_results else [result]

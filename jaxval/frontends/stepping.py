"""Runs a JAX function on the device a primitive at a time, and shows each to a visitor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.frontends.flat import flat_record
from jaxval.frontends.primitives import step_name
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.control import scan_turns
from jaxval.graph.drawing import with_draws
from jaxval.graph.evaluate import enclose
from jaxval.graph.picks import with_picks
from jaxval.graph.program import Graph, Step
from jaxval.graph.vocabulary import MOVES, PRODUCTS, longest_sum, loop_parts, summed_terms


@dataclass(frozen=True)
class Primitive:
    """One step of a function. A step in a loop is an equal value at each turn."""

    _step: Step
    _equation: JaxprEqn = field(compare=False)

    @property
    def name(self) -> str:
        """As JAX calls it."""
        return self._equation.primitive.name

    @property
    def source(self) -> str:
        return self._step.source

    @property
    def refusal(self) -> str:
        """Why it cannot be judged, or nothing if it can."""
        steps = Graph((), (self._step,), ()).all_steps()
        return next((step.params["why"] for step in steps if step.name == "opaque"), "")

    @property
    def only_moves(self) -> bool:
        return step_name(self.name) in MOVES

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
        return longest_sum(self._step)

    def run(self, operands: Sequence[object]) -> list[jax.Array]:
        return run_on_device(self._equation, operands)

    def call(self, operands: Sequence[object]) -> Call:
        # The runner takes a call's dtype from its inputs, so a step with none gets one.
        return Call(tuple(map(np.asarray, operands)) or (np.zeros((), self._step.dtype),), {})

    def record(self) -> Operator:
        """The step alone as an operator, which takes what `call` gives."""
        # A step may read a tensor twice, as x @ x does, and a probe changes just one of the two.
        inputs = tuple(slot._replace(number=-1 - i) for i, slot in enumerate(self._step.inputs))
        step = replace(self._step, inputs=inputs)
        specs = tuple(OutputSpec(slot.shape, slot.dtype.name) for slot in step.outputs)
        prepared = functools.cache(functools.partial(prepare, Graph(inputs, (step,), step.outputs)))

        def bound(call: Call, model: Model) -> tuple[Enclosure, ...]:
            context = Context(model, half_sums=False)
            evaluation = prepared(model.allow), call.inputs[: len(inputs)], context
            bounds = with_picks(enclose(*evaluation), *evaluation)
            # The draws have no room for a float32 transform's errors, which an audit accepts.
            return with_draws(bounds, *evaluation) if model.steps else bounds

        dtypes = [slot.dtype for slot in inputs] or [step.dtype]
        record = flat_record(self.name, dtypes, lambda call: specs, bound)
        return replace(
            record,
            terms=lambda shapes, attrs: summed_terms(step),
            has_convolution=lambda call: step.name == "conv",
        )


Visitor = Callable[[Primitive, list[jax.Array], list[jax.Array]], None]
"""Is shown a primitive, its operands and its results, which are on the device."""


def run_in_steps(function: Callable[..., Any], arrays: Sequence[jax.Array], visit: Visitor) -> Any:
    """What `function(*arrays)` returns. Loops and branches are followed, and not shown whole."""
    graph, returned, equations = trace(function, *arrays)
    outputs = _Stepper(equations, visit).run(graph, arrays)
    return jax.tree.unflatten(jax.tree.structure(returned), outputs)


class _Stepper(NamedTuple):
    equations: Mapping[Step, JaxprEqn]
    visit: Visitor

    def run(self, graph: Graph, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return graph.run(inputs, jax.device_put, self._apply)

    def _apply(self, step: Step, operands: list[jax.Array]) -> list[jax.Array]:
        if step.name == "cond":
            index = int(np.clip(operands[0], 0, len(step.bodies) - 1))
            return self.run(step.bodies[index], operands[1:])
        if step.name == "scan":
            return self._scan(step, operands)
        if step.name == "while" and not step.bodies[0].outputs[0].shape:
            test_constants, constants, carry = loop_parts(step, operands)
            while self.run(step.bodies[0], [*test_constants, *carry])[0]:
                carry = self.run(step.bodies[1], [*constants, *carry])
            return carry
        primitive = Primitive(step, self.equations[step])
        outputs = primitive.run(operands)
        self.visit(primitive, operands, outputs)
        return outputs

    def _scan(self, step: Step, operands: list[jax.Array]) -> list[jax.Array]:
        carry, rows = scan_turns(step, self.run, operands, lambda x, i: x[i])
        if not rows:
            return [*carry, *(jnp.zeros(y.shape, y.dtype) for y in step.outputs[len(carry) :])]
        return [*carry, *map(jnp.stack, zip(*rows))]


def run_on_device(equation: JaxprEqn, operands: Sequence[object]) -> list[jax.Array]:
    # A primitive that holds a function, as shard_map does, is bound with other parameters.
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]

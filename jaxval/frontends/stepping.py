"""Runs a JAX function on the device a primitive at a time, and shows each to a visitor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxval.frontends.primitives import step_name
from jaxval.frontends.steps import Meaning, Visitor
from jaxval.frontends.tracing import trace
from jaxval.graph.control import scan_turns
from jaxval.graph.program import Graph, Step
from jaxval.graph.vocabulary import MOVES, loop_parts


@dataclass(frozen=True)
class Primitive:
    """One step of a function. A step in a loop is an equal value at each turn."""

    _step: Step
    _equation: JaxprEqn = field(compare=False)
    layer: str = ""
    spelling: None = None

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
    def kind(self) -> Step:
        return self._step

    @property
    def meaning(self) -> Meaning:
        # A step may read a tensor twice, as x @ x does, and a probe changes just one of the two.
        inputs = tuple(slot._replace(number=-1 - i) for i, slot in enumerate(self._step.inputs))
        step = replace(self._step, inputs=inputs)
        return Meaning.of(self.name, Graph(inputs, (step,), step.outputs))

    def run(self, operands: Sequence[object]) -> list[jax.Array]:
        return run_on_device(self._equation, operands)


def run_in_steps(
    function: Callable[..., Any], arrays: Sequence[jax.Array], visitor: Visitor
) -> Any:
    """What `function(*arrays)` returns. Loops and branches are followed, and not shown whole."""
    graph, returned, equations = trace(function, *arrays)
    outputs = _Stepper(equations, visitor).run(graph, arrays)
    return jax.tree.unflatten(jax.tree.structure(returned), outputs)


class _Stepper(NamedTuple):
    equations: Mapping[Step, JaxprEqn]
    visitor: Visitor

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
        if why := primitive.refusal:
            self.visitor.skip(why, step.source, only_moves=step_name(primitive.name) in MOVES)
        else:
            self.visitor.visit(primitive, operands, outputs)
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

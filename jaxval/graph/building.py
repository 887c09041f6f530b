"""Puts a graph together, a step at a time. Every front end goes through here."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jaxval.core.call import Shape
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.vocabulary import PARAMETERS


class Builder:
    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self._numbers = numbers or itertools.count()
        self._steps: list[Step] = []
        self._constants: dict[Slot, np.ndarray] = {}
        self._makers: dict[Slot, Step] = {}
        self.source = ""
        """The line of the steps that `move` and `splice` add."""
        self._scalars: dict[tuple[np.dtype, bytes], Slot] = {}

    def for_body(self) -> "Builder":
        """A builder for a loop or a branch of this graph."""
        return Builder(self._numbers)

    def slot(self, shape: Shape, dtype: np.dtype) -> Slot:
        return Slot(next(self._numbers), shape, dtype)

    def constant(self, array: np.ndarray) -> Slot:
        """Equal scalars share a slot, so that the analysis sees them as one."""
        slot = self.slot(array.shape, array.dtype)
        if not slot.shape and isinstance(array, np.ndarray):
            slot = self._scalars.setdefault((slot.dtype, array.tobytes()), slot)
        self._constants[slot] = array
        return slot

    def add(self, step: Step) -> None:
        if set(step.params) != set(PARAMETERS[step.name]):
            raise ValueError(f"{step.name} takes {PARAMETERS[step.name]}, not {(*step.params,)}")
        self._steps.append(step)
        self._makers |= dict.fromkeys(step.outputs, step)

    def maker(self, slot: Slot) -> Step | None:
        return self._makers.get(slot)

    def move(self, name: str, inputs: Sequence[Slot], shape: Shape, **params: object) -> Slot:
        """Adds a step whose result has the dtype of its first operand."""
        result = self.slot(shape, inputs[0].dtype)
        self.add(Step(name, tuple(inputs), (result,), params, source=self.source))
        return result

    def splice(self, graph: Graph, inputs: Sequence[Slot]) -> list[Slot]:
        """Adds a copy of each step of another graph, and gives that graph's outputs."""

        def copied(body: Graph) -> Graph:
            inner = self.for_body()
            inner.source, slots = self.source, [inner.slot(*x[1:]) for x in body.inputs]
            return inner.finish(slots, inner.splice(body, slots))

        def add_copy(step: Step, operands: list[Slot]) -> tuple[Slot, ...]:
            outputs = tuple(self.slot(y.shape, y.dtype) for y in step.outputs)
            bodies = tuple(map(copied, step.bodies))
            self.add(Step(step.name, tuple(operands), outputs, step.params, bodies, self.source))
            return outputs

        return graph.run(inputs, self.constant, add_copy)

    def finish(
        self, inputs: Sequence[Slot], outputs: Sequence[Slot], kept: Collection[Step] = ()
    ) -> Graph:
        """The graph of the steps that lead to `outputs`, or to those that must be `kept`."""
        needed, steps = set(outputs), []
        for step in reversed(self._steps):
            if step in kept or not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        constants = {slot: array for slot, array in self._constants.items() if slot in needed}
        return Graph(tuple(inputs), tuple(reversed(steps)), tuple(outputs), constants)

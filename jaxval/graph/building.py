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

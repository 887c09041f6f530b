"""The part of a graph that a box of a result depends on, as a smaller graph."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from jaxval.core.boxes import Box, hull, relative, shape_of
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.reach import Reach, reach

# A cone's steps keep their numbers, and so their leeways. Its own slices lie far from those.
_numbers = itertools.count(2**40)


class Cone(NamedTuple):
    graph: Graph
    reads: dict[Slot, Box]
    """What each of its inputs is a part of."""


def cone(graph: Graph, wanted: Mapping[Slot, Box], held: Collection[Slot] = ()) -> Cone:
    """It goes back as far as the inputs, the constants, and the tensors that are `held`."""
    needed, reaches = dict(wanted), list[tuple[Step, Reach]]()
    for step in reversed(graph.steps):
        if any(slot in needed and slot not in held for slot in step.outputs):
            found = reach(step, [needed.pop(slot, None) for slot in step.outputs])
            reaches.append((step, found))
            for slot, box in zip(step.inputs, found.inputs):
                needed[slot] = hull(needed.get(slot, box), box)
    scalars = {x: graph.constants[x] for x in needed if not x.shape and x in graph.constants}
    reads = {slot: box for slot, box in needed.items() if slot not in scalars}
    parts = _Parts(needed)
    for step, found in reversed(reaches):
        parts.add(step, found)
    outputs = tuple(itertools.starmap(parts.cut, wanted.items()))
    inputs = tuple(itertools.starmap(_resized, reads.items()))
    return Cone(Graph(inputs, tuple(parts.steps), outputs, scalars), reads)


class _Parts:
    """A step that reads less of a tensor than another does gets a slice of it."""

    def __init__(self, boxes: Mapping[Slot, Box]) -> None:
        self.steps: list[Step] = []
        self._boxes = dict(boxes)
        self._slices: dict[tuple[Slot, Box], Slot] = {}

    def add(self, step: Step, found: Reach) -> None:
        inputs = tuple(map(self.cut, step.inputs, found.inputs))
        outputs = tuple(map(_resized, step.outputs, found.outputs))
        self.steps.append(replace(step, inputs=inputs, outputs=outputs, params=found.params))
        self._boxes.update(zip(step.outputs, found.outputs))

    def cut(self, slot: Slot, box: Box) -> Slot:
        source = _resized(slot, self._boxes[slot])
        if box == self._boxes[slot]:
            return source
        if (slot, box) not in self._slices:
            lines = relative(box, self._boxes[slot])
            params = {
                "starts": tuple(line.start for line in lines),
                "stops": tuple(line.stop for line in lines),
                "strides": (1,) * len(box),
            }
            self._slices[slot, box] = Slot(next(_numbers), shape_of(box), slot.dtype)
            self.steps.append(Step("slice", (source,), (self._slices[slot, box],), params))
        return self._slices[slot, box]


def _resized(slot: Slot, box: Box) -> Slot:
    return slot._replace(shape=shape_of(box))

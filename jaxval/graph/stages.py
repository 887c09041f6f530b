"""Plans the evaluation of a large graph: which tensors are held whole, and how the rest is tiled.

docs/large.md tells the reasons.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxval.core.boxes import Box, around, hull, shape_of, tiles, whole
from jaxval.core.call import Shape
from jaxval.graph.cones import Cone, cone
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.reach import reach
from jaxval.graph.vocabulary import MOVES, PRODUCTS
from jaxval.graph.work import work_of

# Tiles share some operands, so smaller ones cost more. A cut may add this share, or is free.
_MOST_GROWTH, _NO_GROWTH = 1.05, 1.01
# A tile that is not worth cutting may still hold no more than so many times the usual size.
_MOST_PER_TILE = 2**8
# A product's tensor that is so many times the size of its other two, as scores are, is not held.
_BULGE = 4
_CONES_KEPT = 1024
_VIEWS = ("cast", "reshape", "transpose")


class Room(NamedTuple):
    """In elements."""

    tile: int
    """The size of tensor on which a step runs fastest."""
    total: int
    """What may be held at once."""
    tiles_at_once: int = 1
    input_weight: float = 1.0
    """What an element of an input counts as."""


@dataclass(frozen=True, eq=False)
class Stage:
    """Gives the outputs of `graph` a tile at a time. Its inputs are held whole."""

    graph: Graph
    room: Room
    given: frozenset[int]
    """The numbers of the whole graph's inputs and constants."""

    def __post_init__(self) -> None:
        vars(self)["cone"] = functools.lru_cache(_CONES_KEPT)(self.cone)

    @property
    def shape(self) -> Shape:
        return self.graph.outputs[0].shape

    def cone(self, box: Box | None) -> Cone:
        """None stands for the whole of each output."""
        return cone(self.graph, {y: box or whole(y.shape) for y in self.graph.outputs})

    @functools.cached_property
    def tiles(self) -> list[Box]:
        return list(tiles(self.shape, self.tile))

    @functools.cached_property
    def tile(self) -> Shape:
        tile, room = self.shape, self.room
        if len({y.shape for y in self.graph.outputs}) > 1 or not math.prod(tile):
            return tile
        while (graph := self._sample(tile)).largest > room.tile:
            is_too_large = self._footprint(graph) > min(
                _MOST_PER_TILE * room.tile, room.total / 4 / room.tiles_at_once
            )
            growths = {}
            for smaller in _cuts(tile):
                part = self._sample(smaller)
                if self._footprint(part) < 0.9 * self._footprint(graph):
                    times = math.prod(tile) / math.prod(smaller)
                    growths[smaller] = times * work_of(part) / work_of(graph)
                    if growths[smaller] < _NO_GROWTH:
                        break
            if not growths or (min(growths.values()) > _MOST_GROWTH and not is_too_large):
                break
            tile = min(growths, key=growths.__getitem__)
        return tile

    @functools.cached_property
    def footprint(self) -> float:
        return self._footprint(self._sample(self.tile))

    def _footprint(self, graph: Graph) -> float:
        """A view of a given tensor takes no memory."""
        given, computing = set(self.given), []
        for step in graph.steps:
            if step.name in _VIEWS and step.inputs[0].number in given:
                given.add(step.outputs[0].number)
            else:
                computing.append(step)
        weights = (self.room.input_weight if x.number in given else 1 for x in graph.inputs)
        read = sum(weight * math.prod(x.shape) for weight, x in zip(weights, graph.inputs))
        return read + replace(graph, steps=tuple(computing)).most_elements_held

    def _sample(self, tile: Shape) -> Graph:
        """The second tile along each axis, which straddles merged axes if any does."""
        corner = tuple(size if 2 * size <= length else 0 for size, length in zip(tile, self.shape))
        box = None if tile == self.shape else around(corner, tile, whole(self.shape))
        return self.cone(box).graph


class Plan(NamedTuple):
    inner: list[Stage]
    """In order. Each gives tensors that are held."""
    outputs: list[Stage]
    spent: list[set[Slot]]
    """What no stage reads after each of the inner ones."""

    @property
    def most_held(self) -> int:
        held = most = 0
        for stage, spent in zip(self.inner, self.spent):
            held += _elements(stage.graph.outputs)
            most, held = max(most, held), held - _elements(spent)
        return most

    @property
    def footprint(self) -> float:
        return self.most_held + max(stage.footprint for stage in (*self.inner, *self.outputs))


def planned(graph: Graph, room: Room) -> Plan:
    """Where memory is short, the largest tensors are computed again in place of being held."""
    dropped: set[Step] = set()
    while True:
        held = dict(_held(graph, dropped))
        plan = _plan(graph, [each.slots for each in reversed(held.values())], room)
        optional = [step for step, each in held.items() if not each.is_needed]
        if plan.most_held <= room.total * 3 / 4 or not optional:
            return plan
        dropped.add(max(optional, key=lambda s: math.prod(s.shape) / (1 + (s.name in PRODUCTS))))


class _Held(NamedTuple):
    slots: tuple[Slot, ...]
    is_needed: bool
    """Whether every tile would otherwise compute all of it."""


def _held(graph: Graph, dropped: Collection[Step]) -> Iterator[tuple[Step, _Held]]:
    """From the last step back, it follows what one element of each stage's result depends on."""
    demands: defaultdict[Slot, dict[object, Box]] = defaultdict(dict)
    for slot in graph.outputs:
        demands[slot][slot] = _corner(slot)
    factors: set[Slot] = set()
    for step in reversed(graph.steps):
        readers = dict.fromkeys(stage for slot in step.outputs for stage in demands[slot])
        reaches = {s: reach(step, [demands[y].get(s) for y in step.outputs]) for s in readers}
        is_factor = not factors.isdisjoint(step.outputs)
        if _is_a_view(graph, step):
            factors.update(step.inputs if is_factor else ())
        elif any(slot.shape for slot in (*step.inputs, *step.outputs)):
            modest = _modest(step) if step.name in PRODUCTS else set()
            is_needed = any(shape_of(each.outputs[0]) == step.shape for each in reaches.values())
            is_worthwhile = len(readers) > 1 or is_factor or step.outputs[0] in modest
            factors |= modest
            if readers and (is_needed or (is_worthwhile and step not in dropped)):
                yield step, _Held(tuple(y for y in step.outputs if demands[y]), is_needed)
                reaches = {step: reach(step, list(map(_corner, step.outputs)))}
        for stage, found in reaches.items():
            for slot, box in zip(step.inputs, found.inputs):
                demands[slot][stage] = hull(demands[slot].get(stage, box), box)


def _is_a_view(graph: Graph, step: Step) -> bool:
    """A cast of an input counts as one."""
    if step.name == "cast":
        return graph.maker(step.inputs[0], _VIEWS) is None
    return step.name in MOVES


def _modest(product: Step) -> set[Slot]:
    slots = (*product.inputs[:2], *product.outputs)
    return {x for x in slots if math.prod(x.shape) * (1 + _BULGE) <= _BULGE * _elements(slots)}


def _plan(graph: Graph, groups: list[tuple[Slot, ...]], room: Room) -> Plan:
    held = {slot for group in groups for slot in group}
    given = frozenset(slot.number for slot in (*graph.inputs, *graph.constants))

    def stage(outputs: tuple[Slot, ...], sources: set[Slot]) -> Stage:
        found = cone(graph, {y: whole(y.shape) for y in outputs}, sources)
        numbers = {step.outputs[0].number for step in found.graph.steps}
        steps = tuple(step for step in graph.steps if step.outputs[0].number in numbers)
        return Stage(
            replace(found.graph, inputs=(*found.reads,), steps=steps, outputs=outputs), room, given
        )

    inner = [stage(group, held - {*group}) for group in groups]
    outputs = [stage((y,), held) for y in graph.outputs]
    later, spent = {slot for each in outputs for slot in each.graph.inputs}, []
    for each in reversed(inner):
        spent.append(held.intersection(each.graph.inputs) - later)
        later |= spent[-1]
    return Plan(inner, outputs, spent[::-1])


def _cuts(tile: Shape) -> Iterator[Shape]:
    """Leading axes first. A merged axis is best cut where its parts end, so by any prime factor."""
    for axis, size in enumerate(tile):
        for parts in dict.fromkeys([*_prime_factors(size), 2] if size > 1 else []):
            yield (*tile[:axis], -(-size // parts), *tile[axis + 1 :])


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, 64):
        while number % factor == 0:
            number //= factor
            yield factor


def _corner(slot: Slot) -> Box:
    return tuple(range(min(size, 1)) for size in slot.shape)


def _elements(slots: Collection[Slot]) -> int:
    return sum(math.prod(slot.shape) for slot in slots)

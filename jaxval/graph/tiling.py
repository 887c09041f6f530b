"""Runs a graph by its plan, on the host or on an accelerator. NumPy audits the accelerator."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.core import boxes
from jaxval.core.accelerator import Accelerator, ScreenError
from jaxval.core.boxes import Box
from jaxval.core.call import Shape
from jaxval.core.memory import total_memory
from jaxval.core.progress import tracked
from jaxval.core.resident import fetched
from jaxval.core.threads import MOST_THREADS, in_threads
from jaxval.graph.analysis import Prepared
from jaxval.graph.blocks import BLOCK
from jaxval.graph.cones import Cone, cone
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.stages import Plan, Room, Stage
from jaxval.graph.values import Value
from jaxval.graph.work import work_of

# Each element of a tile has 17 draws, and a step has several such tensors.
_BYTES_PER_TILE_ELEMENT = 2**10
# How far back NumPy goes to judge a spot again: in elements of work, and in stages.
_MOST_WORK_ON_A_SPOT, _MOST_STAGES_BACK = 2**24, 2
# The rules choose some formulas by what a tile holds, so a larger tile may get a wider bound.
_MOST_WIDENING = 4
# And sums that are exact in a spot may get this share of their size in a tile.
_INEXACT_SUM = 2.0**-10
# In NumPy's own width, and for float64's rounding in the values around it.
_MOST_DRIFT, _NOISE = 1 / 8, 2.0**-40


class Tensor(Protocol):
    @property
    def value(self) -> Array: ...
    @property
    def width(self) -> Array:
        """How far from its value a kernel's copy may be."""

    def map(self, function: Callable[[Array], Array]) -> Self: ...


class Interpreter[T](Protocol):
    """Gives the steps of a graph a meaning, for `Graph.run`."""

    def given(self, array: Any) -> T: ...
    def constant(self, array: np.ndarray) -> T: ...
    def apply(self, step: Step, operands: list[T]) -> list[T]: ...
    def joined(self, shape: Shape, pieces: Iterable[tuple[Box, T]]) -> T: ...


class Part(NamedTuple):
    """A box of one of a graph's outputs, or all of it."""

    output: int
    box: Box | None = None
    is_on_host: bool = False
    """Whether NumPy must compute it, though an accelerator is at hand."""


def room_for(bytes_per_element: int, accelerator: Accelerator | None) -> Room:
    """Half of the host's memory, or half of what is free on the accelerator."""
    if accelerator is None:
        return Room(BLOCK, total_memory() // 2 // bytes_per_element, MOST_THREADS)
    # Rounded down, so that a plan serves many cases.
    memory = 1 << (accelerator.free_bytes // 2).bit_length() >> 1
    return Room(
        min(accelerator.tile, memory // _BYTES_PER_TILE_ELEMENT), memory // bytes_per_element
    )


def is_large(graph: Graph) -> bool:
    return graph.largest > 2 * BLOCK


class Tiling[T: Tensor]:
    """One evaluation. Nothing is computed until a part of an output is asked for.

    Args:
        auditor: runs on the host, and leaves no trace in `interpreter`.
    """

    def __init__(
        self,
        prepared: Prepared,
        room: Room,
        inputs: Sequence[Any],
        interpreter: Interpreter[T],
        auditor: Interpreter[T],
        accelerator: Accelerator | None = None,
    ) -> None:
        self._graph, self._accelerator = prepared.graph, accelerator
        self._planned = functools.partial(prepared.plan, room)
        self._is_tiled = bool(accelerator) or is_large(prepared.graph)
        self._interpreter, self._auditor = interpreter, auditor
        self._given = {
            **self._graph.constants,
            **dict(zip(self._graph.inputs, inputs, strict=True)),
        }
        self._held: dict[Slot, T] = {}
        self._at_once: list[T] = []
        self._stages_done, self._lock = 0, threading.Lock()

    @property
    def footprint(self) -> float:
        """The most elements that it holds at once."""
        return self._plan.footprint if self._is_tiled else self._graph.most_elements_held

    @property
    def tiles(self) -> list[Part]:
        return [Part(i, box) for i, stage in enumerate(self._plan.outputs) for box in stage.tiles]

    @np.errstate(all="ignore")
    def hold(self) -> None:
        """Computes what the parts of the outputs share. For a small graph, that is everything."""
        if self._is_tiled:
            self._hold_stages()
        elif not self._at_once:
            interpreter = self._interpreter
            inputs = [interpreter.given(self._given[slot]) for slot in self._graph.inputs]
            self._at_once = self._graph.run(inputs, interpreter.constant, interpreter.apply)

    @np.errstate(all="ignore")
    def part(self, part: Part) -> T:
        self.hold()
        if not self._is_tiled:
            whole = self._at_once[part.output]
            return _cut(whole, part.box) if part.box else whole
        stage = self._plan.outputs[part.output]
        if part.box is None:
            return self._whole(stage)[0]
        if part.is_on_host:
            return self._on_host(part.output, part.box)
        return self._tile(stage, part.box)[0]

    @functools.cached_property
    def _plan(self) -> Plan:
        return self._planned()

    def _on_host(self, output: int, box: Box) -> T:
        """From a few stages back, where it takes up tensors that were audited."""
        wanted, trusted = {self._graph.outputs[output]: box}, set(self._held)
        found = cone(self._graph, wanted, trusted)
        for _ in range(_MOST_STAGES_BACK):
            trusted -= found.reads.keys()
            longer = cone(self._graph, wanted, trusted)
            if work_of(longer.graph) > _MOST_WORK_ON_A_SPOT:
                break
            found = longer
        return self._audited(found)[0]

    def _hold_stages(self) -> None:
        with self._lock:
            while (turn := self._stages_done) < len(self._plan.inner):
                stage = self._plan.inner[turn]
                self._held.update(zip(stage.graph.outputs, self._whole(stage)))
                for slot in self._plan.spent[turn]:
                    del self._held[slot]
                self._stages_done += 1

    def _whole(self, stage: Stage) -> list[T]:
        if len(stage.tiles) == 1:
            return self._tile(stage, None)
        results = each_tile(functools.partial(self._tile, stage), stage.tiles, self._accelerator)
        columns = [(y for (y,) in results)] if len(stage.graph.outputs) == 1 else zip(*results)
        return [self._interpreter.joined(stage.shape, zip(stage.tiles, ys)) for ys in columns]

    def _tile(self, stage: Stage, box: Box | None) -> list[T]:
        found, interpreter = stage.cone(box), self._interpreter
        if not (accelerator := self._accelerator):
            inputs = [self._read(interpreter, self._given, *each) for each in found.reads.items()]
            return found.graph.run(inputs, interpreter.constant, interpreter.apply)

        def apply(step: Step, operands: list[T]) -> list[T]:
            return [y.map(accelerator.put) for y in interpreter.apply(step, operands)]

        given = {x: accelerator.kept(self._given[x]) for x in found.reads if x not in self._held}
        inputs = [self._read(interpreter, given, *each) for each in found.reads.items()]
        results = found.graph.run(inputs, interpreter.constant, apply)
        self._audit(stage, box or boxes.whole(stage.shape), results)
        return results

    def _read(self, interpreter: Interpreter[T], given: dict[Slot, Any], slot: Slot, box: Box) -> T:
        if slot in self._held:
            return _cut(self._held[slot], box)
        return interpreter.given(_cut(given[slot], box))

    def _audit(self, stage: Stage, box: Box, results: list[T]) -> None:
        """Of each stage, one tile has a spot that NumPy must find alike."""
        assert self._accelerator
        position = self._accelerator.random_position(stage.graph.outputs[0].number, stage.shape)
        if not boxes.contains(box, position):
            return
        spot = boxes.spot_around(position, box)
        is_cut = len({y.shape for y in stage.graph.outputs}) == 1
        for ours, theirs in zip(self._audited(stage.cone(spot if is_cut else None)), results):
            theirs = _cut(theirs, boxes.relative(spot, box)) if is_cut else theirs
            if not _agree(ours, theirs.map(fetched)):
                raise ScreenError("its bound differs from NumPy's")

    def _audited(self, found: Cone) -> list[T]:
        auditor = self._auditor
        inputs = [
            self._read(auditor, self._given, *each).map(fetched) for each in found.reads.items()
        ]
        return found.graph.run(inputs, auditor.constant, auditor.apply)


def each_tile[A, B](
    function: Callable[[A], B], tiles: Sequence[A], accelerator: Accelerator | None = None
) -> Iterator[B]:
    return tracked(map(function, tiles) if accelerator else in_threads(function, tiles), len(tiles))


def _cut(x: Any, box: Box) -> Any:
    index = (*boxes.index_of(box), ...)
    if not hasattr(x, "shape"):
        return x.map(lambda array: _cut(array, box))
    return x if x.shape in ((), boxes.shape_of(box)) else x[index]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    a, b = (np.asarray(x.value, np.float64) for x in (ours, theirs))
    size = np.max(np.abs(a), initial=0, where=np.isfinite(a))
    noise = _NOISE * size
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    is_near = is_same | ~(np.abs(a - b) > _MOST_DRIFT * ours.width + noise) & np.isfinite(a - b)
    slack = _INEXACT_SUM * size if isinstance(ours, Value) else noise
    is_wider = np.broadcast_to(theirs.width > _MOST_WIDENING * ours.width + slack, a.shape)
    is_open = ~np.isfinite(ours.width)
    return bool(np.all(is_near | is_open) and np.count_nonzero(is_wider) <= a.size / 2)

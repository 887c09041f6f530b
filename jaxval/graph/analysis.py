"""Finds the ways in which a right kernel may depart from each step of a graph."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from jaxval.bounds.grid import is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.sums import Scaling
from jaxval.core.call import Shape
from jaxval.core.dtypes import FLOAT32, element_type, is_float
from jaxval.graph.context import Leeway
from jaxval.graph.narrowing import narrowed
from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.rewriting import rewritten
from jaxval.graph.stages import Plan, Room, planned
from jaxval.graph.vocabulary import ADDITIONS, MOVES, PASSING_ON, PRODUCTS, summed_terms
from jaxval.graph.work import work_of

_ADDITIONS = (*ADDITIONS, "softmax_shift")
_MULTIPLICATIONS = ("mul", "mask")
_EXPONENTIALS = ("exp", "online_exp", "exp2", "logistic")
# A factor, or another term, may be moved across these.
_TRANSPARENT = (
    *("reshape", "broadcast", "transpose", "slice", "dynamic_slice", "reverse", "concatenate"),
    *("stack", "split", "cast", "reduce_precision", "identity", "select", "neg", "max", "min"),
    "clamp",
)
_KEEPING_FLOAT8 = ("mul", "div", "abs", "neg", "max", "min", "clamp", "select")
# Through two products, sparse fills still keep every sum short.
_DEEP = 3


@dataclass(frozen=True, eq=False)
class Prepared:
    """A graph as it is evaluated."""

    graph: Graph
    leeways: Mapping[int, Leeway]
    """By the number of a step's first output."""
    is_deep: bool
    _plans: dict[Room, Plan] = field(default_factory=dict, init=False)

    @functools.cached_property
    def work(self) -> float:
        return work_of(self.graph)

    def plan(self, room: Room) -> Plan:
        if room not in self._plans:
            self._plans[room] = planned(self.graph, room)
        return self._plans[room]


def prepare(graph: Graph, allow: tuple[str, ...] = ()) -> Prepared:
    graph = narrowed(rewritten(graph), Model(allow=allow))
    by_number = MappingProxyType(dict(leeways(graph, graph.outputs)))
    return Prepared(graph, by_number, is_deep(graph))


def is_deep(graph: Graph) -> bool:
    return _depth(graph) >= _DEEP


def _depth(graph: Graph) -> int:
    """The most matrix products and convolutions that follow each other."""
    depths: dict[Slot, int] = {}
    for step in graph.steps:
        turns = step.params.get("length", _DEEP if step.name == "while" else 1)
        own = (step.name in PRODUCTS) + turns * max(map(_depth, step.bodies), default=0)
        before = max((depths.get(slot, 0) for slot in step.inputs), default=0)
        depths |= dict.fromkeys(step.outputs, before + own)
    return max(depths.values(), default=0)


def leeways(
    graph: Graph, returned: Iterable[Slot], is_body: bool = False
) -> Iterator[tuple[int, Leeway]]:
    """For the steps of `graph` and of its bodies. Its caller is handed the slots `returned`."""
    returned = set(returned)
    seen, last = _seen(graph, returned), _last(graph, returned)
    scalings, regroupings, terms = _scalings(graph), _regroupings(graph), _terms(graph)
    stored, computed = _stored_casts(graph, seen), _computed(graph)
    from_float8 = _from_float8(graph)
    for step in graph.steps:
        slot = step.outputs[0]
        yield (
            slot.number,
            Leeway(
                scalings.get(step),
                regroupings[step],
                tuple(terms.get(operand, 1) for operand in step.inputs),
                is_stored=step in stored,
                is_last=slot in last,
                is_first=not is_body and computed.isdisjoint(step.inputs),
                is_on_float8=from_float8.issuperset(step.inputs[:2]),
                repeats=tuple(_is_repeated(graph, x, step.shape) for x in step.inputs),
            ),
        )
        for body in step.bodies:
            pairs = zip(body.outputs, step.outputs) if step.name in ("scan", "cond") else ()
            handed_on = (inner for inner, outer in pairs if outer in seen)
            yield from leeways(body, handed_on, is_body=True)


def _is_repeated(graph: Graph, slot: Slot, shape: Shape) -> bool:
    maker = graph.maker(slot, ("reshape", "transpose", "slice", "reverse", "cast", "identity"))
    if slot.shape != shape or not maker or maker.name not in ("broadcast", "iota"):
        return slot.shape != shape
    source = maker.inputs[0] if maker.inputs else None
    distinct = math.prod(source.shape) if source else maker.shape[maker.params["axis"]]
    return distinct < math.prod(maker.shape) or bool(
        source and _is_repeated(graph, source, source.shape)
    )


def _scalings(graph: Graph) -> dict[Step, Scaling]:
    """A factor may be moved inside a sum: q may be scaled first, or a mean kept running."""
    by_slot: defaultdict[Slot, list[Scaling]] = defaultdict(list)
    by_step = {}
    for step in reversed(graph.steps):
        if later := [each for slot in step.outputs for each in by_slot[slot]]:
            narrowest = max((each.format for each in later), key=lambda format: format.unit)
            by_step[step] = Scaling(narrowest, all(each.is_exact for each in later))
        for slot, scaling in _scaled_operands(graph, step, by_step.get(step)):
            by_slot[slot].append(scaling)
    return by_step


def _scaled_operands(
    graph: Graph, step: Step, of_result: Scaling | None
) -> Iterator[tuple[Slot, Scaling]]:
    if not step.is_float:
        return
    wide = min(FLOAT32, step.format, key=lambda format: format.unit)
    if step.name in (*_MULTIPLICATIONS, "div"):
        pairs = [step.inputs] if step.name == "div" else [step.inputs, step.inputs[::-1]]
        for slot, factor in pairs:
            constant = None if factor.shape else graph.constants.get(factor)
            is_exact = constant is not None and bool(is_power_of_two(float(constant)))
            # A scalar is folded into an operand in that operand's type. A tensor is applied late.
            format = wide if factor.shape or is_exact else step.format
            yield slot, Scaling(format, is_exact)
    elif step.name in _EXPONENTIALS:
        yield step.inputs[0], Scaling(wide)  # by log2(e)
    elif of_result and step.name in (*_TRANSPARENT, *_ADDITIONS):
        yield from ((slot, of_result) for slot in step.inputs)


def _regroupings(graph: Graph) -> dict[Step, float]:
    """For each step, the unit roundoff of the narrowest addition that its result goes into."""
    by_slot: defaultdict[Slot, float] = defaultdict(float)
    by_step = {}
    for step in reversed(graph.steps):
        by_step[step] = max(by_slot[slot] for slot in step.outputs)
        unit = by_step[step] if step.name in _TRANSPARENT else 0.0
        if step.is_float and step.name in _ADDITIONS:
            unit = step.format.unit
        elif step.is_float and summed_terms(step) > 1:
            unit = min(step.format.unit, FLOAT32.unit)
        for slot in step.inputs:
            by_slot[slot] = max(unit, by_slot[slot])
    return by_step


def _terms(graph: Graph) -> dict[Slot, int]:
    """How many terms have been summed into each slot, as one accumulator could hold them."""
    terms: dict[Slot, int] = {}
    for step in graph.steps:
        counts = [terms.get(slot, 1) for slot in step.inputs]
        has_scalar_factor = step.name == "mul" and not all(slot.shape for slot in step.inputs)
        if step.name == "add":
            count = sum(counts)
        elif step.name in _TRANSPARENT or has_scalar_factor:
            count = max(counts)
        else:
            count = summed_terms(step)
        terms |= dict.fromkeys(step.outputs, count)
    return terms


def _last(graph: Graph, returned: set[Slot]) -> set[Slot]:
    """The slots whose elements are returned with no arithmetic on the way."""
    last = set(returned)
    for step in reversed(graph.steps):
        if step.name in PASSING_ON and not last.isdisjoint(step.outputs):
            last.update(step.inputs)
    return last


def _computed(graph: Graph) -> set[Slot]:
    """The slots that are more than elements of the inputs and the constants."""
    computed: set[Slot] = set()
    for step in graph.steps:
        if step.name not in PASSING_ON or not computed.isdisjoint(step.inputs):
            computed.update(step.outputs)
    return computed


def _from_float8(graph: Graph) -> set[Slot]:
    """The slots that hold float8 values, at most widened and scaled."""
    slots = (slot for step in graph.steps for slot in step.inputs)
    found = {x for x in slots if is_float(x.dtype) and element_type(x.dtype).bits <= 8}
    for step in graph.steps:
        if step.name in (*PASSING_ON, *_KEEPING_FLOAT8) and not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def _seen(graph: Graph, returned: set[Slot]) -> set[Slot]:
    """The slots whose very bits others can see, as they are returned or taken apart."""
    seen = set(returned)
    for step in reversed(graph.steps):
        if step.name == "bitcast" or (_keeps_bits(step) and not seen.isdisjoint(step.outputs)):
            seen.update(step.inputs)
    return seen


def _stored_casts(graph: Graph, seen: set[Slot]) -> set[Step]:
    """The casts whose result is `seen` and is computed with too.

    Whoever reads a returned scale must find the one that the other outputs were made with.
    """
    computed_with: set[Slot] = set()
    for step in reversed(graph.steps):
        if not _keeps_bits(step) or not computed_with.isdisjoint(step.outputs):
            computed_with.update(step.inputs)
    # A spec may write the same cast twice, once to return it and once to use it.
    alike = defaultdict(list)
    for step in graph.steps:
        if step.name == "cast" and not _keeps_bits(step):
            alike[step.inputs, step.dtype].append(step)
    stored: set[Step] = set()
    for casts in alike.values():
        results = {cast.outputs[0] for cast in casts}
        if results & seen and results & computed_with:
            stored.update(casts)
    return stored


def _keeps_bits(step: Step) -> bool:
    """A widening cast does not count: a kernel may leave out a cast that is undone."""
    return step.name in MOVES or (step.name == "cast" and step.inputs[0].dtype == step.dtype)

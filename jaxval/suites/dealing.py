"""Deals fills and handovers to programs, so that each meets every class of the space."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from jaxval.cases.generate import make_call
from jaxval.catalog import Operator
from jaxval.catalog.rows import repeatable_inputs
from jaxval.core import handovers as ways
from jaxval.core.case import CALL, IN_PLACE, JIT, Program, Series
from jaxval.core.handovers import Handover
from jaxval.suites.scope import Scope
from jaxval.suites.sketches import Sketch
from jaxval.targets.handing import viewed_inputs
from jaxval.targets.interface import Interface

# A program gets no more views than fit in so many elements of work, but may always get one.
_WORK_ON_VIEWS = 1e5
# Each of these costs a JAX kernel a compile, or any kernel gigabytes, so few programs get them.
_RARE = {"quick": 2, "full": 6}
_MORE_FAR_VIEWS = 3
_LARGEST_REPEATED, _CANDIDATES_TO_REPEAT = 2**15, 24
_MOST_WORK_TO_VARY = 2e4


class Dealer[Card: Hashable]:
    """Remembers which traits of programs each card has met."""

    def __init__(self) -> None:
        self._met: dict[Card, set[Hashable]] = {}
        self._times: Counter[Card] = Counter()

    def deal(
        self, cards: Sequence[Card], traits: Sequence[Hashable], leading: int, least: int, most: int
    ) -> list[Card]:
        """The `leading` cards, then those that are new to most of the `traits`."""
        new = {card: len({None, *traits} - self._met.get(card, set())) for card in cards[leading:]}
        ranked = sorted(new, key=lambda card: (-new[card], self._times[card]))
        count = min(max(leading + sum(map(bool, new.values())), least), max(most, least))
        chosen = {*cards[:leading], *ranked[: max(count - leading, 0)]}
        for card in chosen:
            self._met.setdefault(card, {None}).update(traits)
            self._times[card] += 1
        return [card for card in cards if card in chosen]


@dataclass
class HandoverDealer:
    """Gives the programs of one dtype their handovers."""

    operator: Operator
    interface: Interface
    scope: Scope
    _views: Dealer[str] = field(default_factory=Dealer)
    _times: Counter[str] = field(default_factory=Counter)

    def added_to(self, series: Series, sketch: Sketch) -> Series:
        """They go with the first fill, which is an ordinary one."""
        program, (first, *others) = series
        is_in_jax = self.interface.arrays == "jax"
        if not program.elements or (is_in_jax and program.mode not in (CALL, JIT)):
            return series
        chosen = tuple(self._in_jax(program) if is_in_jax else self._in_memory(program, sketch))
        self._times.update({each.kind for each in chosen})
        return Series(program, (first._replace(handovers=chosen), *others))

    def with_large_tensors(self, listed: list[Series], sketches: list[Sketch]) -> list[Series]:
        """The largest is made of the program with the widest rows that can be repeated."""
        fit = sorted(filter(_width, listed), key=_width, reverse=True)
        widest = next(filter(self._can_repeat, fit[:_CANDIDATES_TO_REPEAT]), None)
        if widest is None:
            return listed
        kinds = {widest.program: ways.GIANT if self.scope.suite == "full" else ways.LARGE}
        if self.interface.arrays != "jax":
            kinds = dict.fromkeys(self._varied(listed, sketches), ways.MEDIUM) | kinds
        return [
            _with(each, kinds[each.program]) if each.program in kinds else each for each in listed
        ]

    def _varied(self, listed: list[Series], sketches: list[Sketch]) -> Iterator[Program]:
        """Libraries take a threaded path from some size on, so each class must meet that size."""
        unmet = {
            each: set(sketch.traits)
            for each, sketch in zip(listed, sketches)
            if self.operator.attribute_names and _width(each) and sketch.work <= _MOST_WORK_TO_VARY
        }
        for _ in range(_CANDIDATES_TO_REPEAT):
            best = max(unmet, key=lambda each: len(unmet[each]), default=None)
            if best is None or not (met := unmet.pop(best)):
                return
            if self._can_repeat(best):
                unmet = {each: traits - met for each, traits in unmet.items()}
                yield best.program

    def _can_repeat(self, series: Series) -> bool:
        return bool(repeatable_inputs(self.operator, make_call(self.operator, series.cases(0)[0])))

    def _in_jax(self, program: Program) -> Iterator[Handover]:
        most = 1 if self.interface.own else _RARE[self.scope.suite]
        transposed = Handover(ways.TRANSPOSED)
        if self._times[transposed.kind] < most and self._applies(transposed, program):
            yield transposed
        if self._times[ways.DONATED] < most and (self.interface.is_jitted or program.mode == JIT):
            yield Handover(ways.DONATED)

    def _in_memory(self, program: Program, sketch: Sketch) -> Iterator[Handover]:
        """The first program gets every handover, and so does one at the user's own shapes."""
        turn = self._times[ways.POISONED]
        is_whole = not (turn and sketch.classes) or bool(self.scope.shapes)
        poisons = ways.POISONS if is_whole else [ways.POISONS[turn % len(ways.POISONS)]]
        yield from (Handover(ways.POISONED, poison=poison) for poison in poisons)
        groups = [None, *range(min(len(program.shapes), ways.GROUPS))]
        views = {kind: self._distinct(kind, groups, program) for kind in ways.VIEWS}
        if self.interface.arrays != "numpy":  # only it has negative strides
            del views[ways.REVERSED]
        if self._times[ways.FAR] >= _MORE_FAR_VIEWS * _RARE[self.scope.suite]:
            del views[ways.FAR]
        kinds = [*(kind for kind in views if views[kind]), ways.REUSED]
        views[ways.REUSED] = [Handover(ways.REUSED)]
        most = int(_WORK_ON_VIEWS / max(sketch.work, 1))
        for kind in self._views.deal(
            kinds,
            list(sketch.classes.items()),
            0,
            len(kinds) if is_whole else turn % 2,
            max(most, 1),
        ):
            times, each = self._times[kind], views[kind]
            # Every other time, all the inputs are views.
            yield from (
                each if is_whole or not times else [each[times % 2 * (times // 2) % len(each)]]
            )

    def _distinct(self, kind: str, groups: list[int | None], program: Program) -> list[Handover]:
        """A view of each of the `groups` of inputs, but not twice of the same inputs."""
        found: dict[tuple[int, ...], Handover] = {}
        for handover in (Handover(kind, group) for group in groups):
            found.setdefault(self._applies(handover, program), handover)
        return [handover for inputs, handover in found.items() if inputs]

    def _applies(self, handover: Handover, program: Program) -> tuple[int, ...]:
        """The inputs that it makes a view of."""
        if ways.CONTIGUOUS in self.scope.assume:
            return ()
        in_place = program.mode == IN_PLACE
        return tuple(viewed_inputs(self.operator, handover, program.shapes, in_place))


def _width(series: Series) -> float:
    """The size of a row, or 0 if the program is unfit to be repeated."""
    rows, *others = max(series.program.shapes, key=len) or (1,)
    # If a repeat held a power of two of elements, a wrapped offset would find equal values.
    is_fit = rows & (rows - 1) and series.program.elements <= _LARGEST_REPEATED
    # A scale for each channel may be a scale for each row.
    is_plain = series.program.mode in (CALL, JIT) and not series.program.per_channel
    return math.prod(others) if is_fit and is_plain else 0


def _with(series: Series, kind: str) -> Series:
    program, (first, *others) = series
    return Series(program, (first._replace(handovers=(*first.handovers, Handover(kind))), *others))

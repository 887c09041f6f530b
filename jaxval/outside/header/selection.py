"""Picks the cases of a suite that fit in a device's flash and RAM."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxval.cases.generate import is_ordinary
from jaxval.catalog import Operator
from jaxval.core.case import Case, Program, Series
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError, require
from jaxval.core.grounds import Grounds, gap_lines
from jaxval.outside.header.packing import Packed, arena_bytes, is_decisive, packed
from jaxval.outside.header.ranges import Inexpressible
from jaxval.runner.plan import Plan
from jaxval.runner.settings import Settings

MOST_BYTES = 2**24
_FOR_NOTES = 2**9
"""The flash that is kept for the lines that `left_out` and `blunted` add."""
_LEAST_OVERHEAD = 200
"""In bytes, for a case's structs and its id."""
_MOST_TRIES = 32
_TOO_LARGE, _NO_ROOM = "their outputs exceed --ram", "they do not fit in --flash"


@dataclass(frozen=True)
class Room:
    """In bytes: for the cases, and for the outputs of any one of them."""

    flash: int
    ram: int

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            limit = f"{MOST_BYTES // 2**20}M"
            require(0 < size <= MOST_BYTES, f"--{name} must be from 1 to {limit}, got {size:,}")


class _Candidate(NamedTuple):
    case: Case
    flash: int
    """Roughly, from its shapes alone."""
    arena: int


class Selection:
    """Each operator and dtype is a group. It gets an ordinary case, and then an equal share."""

    def __init__(self, settings: Settings, plan: Plan, room: Room, notes: list[str]) -> None:
        """The `notes` take flash too."""
        self._settings, self._room, self._operators = settings, room, settings.operators()
        self._chosen: dict[str, Packed] = {}
        self._reasons: dict[str, str] = {}
        """By id, why a case is left out."""
        self._defined: set[str] = set()
        self.flash = _FOR_NOTES + len("\n".join(notes).encode(errors="backslashreplace"))
        by_group: dict[str, list[Series]] = defaultdict(list)
        for series in itertools.chain.from_iterable(plan.groups):
            by_group[self._group(series.program)].append(series)
        queues = {name: self._queue(each, plan.seed) for name, each in by_group.items()}
        for name, queue in queues.items():
            self._add_ordinary(name, queue)
        for candidate in _in_equal_shares(list(queues.values())):
            if candidate.case.id not in self._chosen and (found := self._fitting(candidate)):
                self._add(found)
        self.groups = [self._in_order(each, plan.seed) for each in by_group.values()]
        """The cases of each, with those side by side that differ only in their values."""
        self.cases = list(itertools.chain.from_iterable(self.groups))
        self.arena = max(each.arena for each in self.cases)
        self._require_grounds()

    @property
    def left_out(self) -> list[str]:
        total, counts = len(self._chosen) + len(self._reasons), Counter(self._reasons.values())
        return [f"{count:,} of {total:,} cases: {reason}" for reason, count in counts.items()]

    @property
    def blunted(self) -> list[str]:
        """A line if `judge` might fail what the checker passes."""
        count = sum(each.wants_second_judge for each in self.cases)
        return [f"the second judge, which `jaxval judge` adds in {count:,} cases"] if count else []

    def _group(self, program: Program) -> str:
        """A layout that is asked for by name must be judged too."""
        attrs = self._operators[program.op].defaults | dict(program.attrs)
        layout = f", {attrs['layout']}" if self._settings.layouts else ""
        return f"{program.op} ({program.dtype}{layout})"

    def _queue(self, listed: list[Series], seed: int) -> list[_Candidate]:
        """Small ones first, but many programs before many fills. Each starts at another fill."""
        placed = []
        for number, series in enumerate(listed):
            flash, arena = _estimate(self._operators[series.program.op], series.program)
            for i, case in enumerate(series.cases(seed)):
                turn = (i - number) % len(series.fills) + 1
                placed.append((flash * turn**2, _Candidate(case, flash, arena)))
        return [candidate for _, candidate in sorted(placed, key=lambda pair: pair[0])]

    def _add_ordinary(self, group: str, queue: list[_Candidate]) -> None:
        """A decisive one if it can. An output of one element has none, and takes several cases."""
        ordinary = [each for each in queue if is_ordinary(each.case)]
        tried: list[Packed] = []
        for found in itertools.islice(filter(None, map(self._fitting, ordinary)), _MOST_TRIES):
            if is_decisive(found.result):
                return self._add(found)
            tried.append(found)
        if not tried:
            reasons = ", or ".join(sorted({self._reasons[each.case.id] for each in ordinary}))
            raise UsageError(
                f"the header can hold no ordinary case of {group}: {reasons or 'there is none'}. "
                "Give it more room, or narrow the export with --op, --dtype or --shape"
            )
        self._add(max(tried, key=lambda each: each.result.ok))

    def _fitting(self, candidate: _Candidate) -> Packed | None:
        """What clearly cannot fit is never generated."""
        case, free = candidate.case, self._room.flash - self.flash
        program, found = case.program, None
        flash, arena = candidate.flash, candidate.arena
        if arena <= self._room.ram and flash <= free:
            model = self._settings.model_for(program.op, program.dtype)
            try:
                found = packed(self._operators[program.op], case, model)
            except Inexpressible as error:
                self._reasons[case.id] = str(error)
                return None
            flash, arena = self._cost(found), found.arena
        if arena <= self._room.ram and flash <= free:
            return found
        self._reasons[case.id] = _TOO_LARGE if arena > self._room.ram else _NO_ROOM
        return None

    def _cost(self, found: Packed) -> int:
        row = found.row("GROUP")
        return row.size + sum(x.size for name, x in row.needs.items() if name not in self._defined)

    def _add(self, found: Packed) -> None:
        self.flash += self._cost(found)
        self._defined.update(found.row("GROUP").needs)
        self._chosen[found.case.id] = found
        self._reasons.pop(found.case.id, None)

    def _in_order(self, listed: list[Series], seed: int) -> list[Packed]:
        by_kind: dict[str, list[Packed]] = defaultdict(list)
        for case in (case for series in listed for case in series.cases(seed)):
            if found := self._chosen.get(case.id):
                by_kind[found.kind].append(found)
        return list(itertools.chain.from_iterable(by_kind.values()))

    def _require_grounds(self) -> None:
        """So that a right kernel is ok, for the checker and for `judge`."""
        settings, results = self._settings, [each.result for each in self.cases]
        named = {"op": settings.named_ops or (), "dtype": settings.dtypes}
        gaps = Grounds(named | {"layout": settings.layouts}).add(*results).gaps
        for group in self.groups:
            gaps = gaps or Grounds().add(*(each.result for each in group)).gaps
        refusal = "with no second judge, these cases could not show that a kernel is right"
        require(not gaps, "\n".join([refusal, *gap_lines(gaps)]))


def _estimate(operator: Operator, program: Program) -> tuple[int, int]:
    attrs = operator.defaults | dict(program.attrs)
    others = operator.input_dtypes(program.dtype)
    inputs = sum(_bytes(s, others.get(i, program.dtype)) for i, s in enumerate(program.shapes))
    if operator.outputs:  # only a call tells their shapes
        return _LEAST_OVERHEAD + inputs, 0
    shape = operator.output_shape(*program.shapes, **attrs)
    output = _bytes(shape, operator.output_dtype(program.dtype, attrs))
    return _LEAST_OVERHEAD + inputs + output, arena_bytes(output)


def _bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * element_type(dtype).storage.itemsize


def _in_equal_shares(queues: list[list[_Candidate]]) -> Iterator[_Candidate]:
    placed = (
        pair
        for queue in queues
        for pair in zip(itertools.accumulate(x.flash for x in queue), queue)
    )
    return (candidate for _, candidate in sorted(placed, key=lambda pair: pair[0]))

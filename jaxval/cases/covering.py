"""Picks few and small programs in which all combinations of a space's classes occur.

It is a greedy covering array. Each row starts from a combination that is still missing, cheap ones
first, and then takes the classes that complete most others, as far as its share of the work allows.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import NamedTuple

from jaxval.cases.space import Class, Point, Space
from jaxval.core.attributes import Attrs

Combination = frozenset[int]
"""Classes of different factors, by number."""
Choice = dict[str, int]
"""The number of a class, by factor."""

# Fast paths mostly need the other factors plain, so a free one is usual this often.
_USUAL_SHARE = 0.6
# A costly row may grow so much, so that not all of its other sizes are 1.
_GROWTH = 3
_LARGEST_OVER_TOGETHER = 5
# A pair is worth so many triples.
_PAIR_WEIGHT = 4


class Effort(NamedTuple):
    """Work is counted in elements."""

    strength: int
    """1 covers each class, 2 each pair and the triples of the paths, and 3 each triple."""
    programs: int
    room: float
    """The work to which any program may grow."""
    largest: float
    total: float
    """Each class is covered whatever this says. Combinations stop at it."""


class Row(NamedTuple):
    point: Point
    classes: dict[str, Class]
    """Of the factors that matter in it."""
    work: float


class _Draft(NamedTuple):
    choice: Choice
    point: Point
    work: float


class Covering:
    """`work` gives the cost of a point, or None if it is not valid. It reads what matters of it."""

    def __init__(
        self,
        space: Space,
        fixed: Attrs,
        work: Callable[[Point], float | None],
        effort: Effort,
        seed: str,
    ) -> None:
        self._fixed, self._work, self._effort, self._random = fixed, work, effort, Random(seed)
        self._paths = [name for name in space.paths if name in space.factors]
        self._factor = [name for name, classes in space.factors.items() for _ in classes]
        self._class = [each for classes in space.factors.values() for each in classes]
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, name in enumerate(self._factor):
            self._numbers[name].append(number)
        self._usual = {name: numbers[0] for name, numbers in self._numbers.items()}
        self._least = self._usual | self._of(n for n, c in enumerate(self._class) if c.is_least)
        self._first_turn = [
            0 if c.goes_together else self._random.randrange(60) for c in self._class
        ]
        self._uses: Counter[int] = Counter()
        self._enablers: dict[int, Choice] = {}
        """For each class that can occur, what other factors must be for that."""
        self._growth: dict[int, float] = {}
        self._completing: dict[Combination, set[int]] = defaultdict(set)
        """The classes that would make a missing combination of each smaller one."""
        self.rows: list[Row] = []
        self.wanted = self.unreached = 0
        """How many combinations there are, and how many of those the effort has left out."""
        self._cover()

    def _cover(self) -> None:
        effort, usual = self._effort, self._drafted(self._usual)
        self._survey()
        combinations = self._combinations()
        for combination in combinations:
            for number in combination:
                self._completing[combination - {number}].add(number)
        if usual:
            self._add(usual)
        for together in self._shared_classes():
            self._add_together(together)
        for number in sorted(self._enablers, key=lambda number: -self._growth[number]):
            due = self._class[number].programs if effort.strength > 1 else 1
            for _ in range(due - self._uses[number]):
                self._add_around(frozenset([number]))
        spent = sum(row.work for row in self.rows)
        for combination in self._cheapest_first(combinations, usual.work if usual else 1):
            if self._is_missing(combination):
                if spent < effort.total and len(self.rows) < effort.programs:
                    spent += self._add_around(combination)
                else:
                    self.unreached += 1
        self.wanted += len(combinations)

    def _survey(self) -> None:
        """Finds the classes that can occur, and by how much each multiplies the work."""
        plain = [n for n, c in enumerate(self._class) if not (c.is_apart or c.needs)]
        costs = {}
        for number in range(len(self._class)):
            own = self._of([number])
            for other in itertools.chain([{}], (self._of([other]) for other in plain)):
                if draft := self._drafted(self._usual | other | own, own):
                    self._enablers[number], costs[number] = other, max(draft.work, 1)
                    break
        typical = min((costs[n] for n in self._usual.values() if n in costs), default=1)
        self._growth = {number: cost / typical for number, cost in costs.items()}

    def _combinations(self) -> list[Combination]:
        strength = self._effort.strength
        numbers = {
            name: [n for n in numbers if n in self._enablers and not self._class[n].is_apart]
            for name, numbers in self._numbers.items()
        }
        groups: list[tuple[str, ...]] = [(name,) for name in numbers]
        if strength > 1:
            groups += itertools.combinations(numbers, 2)
            groups += itertools.combinations(numbers if strength > 2 else self._paths, 3)
        each = (itertools.product(*(numbers[name] for name in group)) for group in groups)
        return list(map(frozenset, itertools.chain.from_iterable(each)))

    def _cheapest_first(self, combinations: list[Combination], usual: float) -> list[Combination]:
        def price(combination: Combination) -> tuple[float, float]:
            work = max(usual * math.prod(self._growth[n] for n in combination), self._effort.room)
            return work * (_PAIR_WEIGHT if len(combination) > 2 else 1), self._random.random()

        return sorted(combinations, key=price)

    def _shared_classes(self) -> Iterator[list[int]]:
        numbers: dict[Class, list[int]] = defaultdict(list)
        for number in self._enablers:
            if self._class[number].goes_together:
                numbers[self._class[number]].append(number)
        return (each for each in numbers.values() if len(each) > 1)

    def _add_together(self, numbers: list[int]) -> None:
        """The factors take their common class in the order of the space, while there is room."""
        limit, held, draft = self._effort.largest / _LARGEST_OVER_TOGETHER, Choice(), None
        for own in (self._of([number]) for number in numbers):
            if larger := self._drafted(self._usual | held | own, held | own, limit):
                held, draft = held | own, larger
        if draft:
            self._add(self._completed(draft, held, max(draft.work, self._effort.room)))

    def _add_around(self, combination: Combination) -> float:
        """Adds a row that holds `combination`, if there is one, and returns its work."""
        held, room, largest = self._of(combination), self._effort.room, self._effort.largest
        needed = {name: n for each in combination for name, n in self._enablers[each].items()}
        draft = self._drafted(self._usual | needed | held, held, _GROWTH * room)
        limit = room
        if draft is None:
            draft = self._drafted(self._least | needed | held, held)
            limit = min(_GROWTH * draft.work, largest) if draft else 0
        if draft is None or draft.work > largest:
            self.unreached += draft is not None
            self.wanted -= draft is None and len(combination) > 1
            self._strike(combination)
            return 0
        if not any(self._class[number].is_apart for number in combination):
            draft = self._completed(draft, held, max(limit, room, draft.work))
        self._add(draft)
        return draft.work

    def _completed(self, draft: _Draft, held: Choice, limit: float) -> _Draft:
        """`draft`, with the best class for each factor that is not `held`."""
        gains: Counter[int] = Counter()
        taken, refused = Choice(), set[int]()

        def note(name: str, number: int) -> None:
            for others in ((), *((other,) for other in taken.values())):
                gains.update(self._completing.get(frozenset((number, *others)), ()))
            taken[name] = number

        def take(number: int) -> bool:
            nonlocal draft
            own = self._of([number])
            if draft.choice | own != draft.choice or not own.keys() <= draft.point.keys():
                if not (found := self._drafted(draft.choice | own, taken | own, limit)):
                    refused.add(number)
                    return False
                draft = found
            note(self._factor[number], number)
            return True

        gains.update(dict.fromkeys(self._completing[frozenset()], _PAIR_WEIGHT))
        for name, number in held.items():
            note(name, number)
        while open_ := [n for n in gains if n not in refused and self._factor[n] not in taken]:
            take(max(open_, key=gains.__getitem__))
        for name in [name for name in self._numbers if name not in taken]:
            usual, other = self._usual[name], self._random.choice(self._numbers[name])
            is_plain = not (self._class[other].is_apart or self._class[other].needs)
            if self._random.random() < _USUAL_SHARE or not (is_plain and take(other)):
                take(usual)
        return draft

    def _drafted(
        self, choice: Choice, held: Iterable[str] = (), limit: float = math.inf
    ) -> _Draft | None:
        """None if it is invalid or too costly, or if a factor that is `held` does not matter."""

        def chosen(name: str) -> tuple[Class, int]:
            number = choice[name]
            return self._class[number], self._first_turn[number] + self._uses[number]

        point = Point(chosen, self._fixed)
        work = self._work(point)
        if work is None or work > limit or not all(name in point for name in held):
            return None
        return _Draft(choice, point, work)

    def _add(self, draft: _Draft) -> None:
        numbers = [draft.choice[name] for name in draft.point]
        classes = {self._factor[number]: self._class[number] for number in numbers}
        self.rows.append(Row(draft.point, classes, draft.work))
        apart = [number for number in numbers if self._class[number].is_apart]
        self._uses.update(apart or numbers)
        for size in () if apart else range(3):
            for others in map(frozenset, itertools.combinations(numbers, size)):
                if others in self._completing:
                    self._completing[others].difference_update(numbers)

    def _strike(self, combination: Combination) -> None:
        for number in combination:
            self._completing[combination - {number}].discard(number)

    def _is_missing(self, combination: Combination) -> bool:
        number = min(combination)
        return number in self._completing[combination - {number}]

    def _of(self, numbers: Iterable[int]) -> Choice:
        return {self._factor[number]: number for number in numbers}

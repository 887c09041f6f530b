"""Picks few and small programs in which all combinations of a space's classes occur.

It is a greedy covering array. Each row starts from a combination that is still missing, cheap ones
first, and then takes the classes that complete most others, as far as its share of the work allows.
"""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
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
# A row in which all else is typical may take so many times the usual room.
_ALONE = 12
# Triples of the first so many classes of each path come before the others.
_COMMON = 5
# A class that has not occurred yet is worth so many missing combinations.
_NEW_CLASS = 4


class Effort(NamedTuple):
    """Work is counted in elements."""

    strength: int
    """1 covers each class, 2 each pair and the triples of the paths, and 3 each triple."""
    programs: int
    alone: int
    """How many of the programs may be typical in all but a class or two."""
    room: float
    """The work to which any program may grow."""
    largest: float
    total: float
    """For the programs that come after those that hold each class once."""


class Row(NamedTuple):
    point: Point
    classes: dict[str, Class]
    """Of the factors that matter in it."""
    work: float


class _Draft(NamedTuple):
    choice: Choice
    point: Point
    work: float
    is_smallest: bool
    """Whether each class of sizes has its smallest value, and not the one whose turn it is."""


class _Goal(NamedTuple):
    combination: Combination
    dearness: float
    """Its work counts so many times in the order of the goals."""
    is_alone: bool = False
    """Whether all other factors must be typical, as a fast path would have them."""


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
        self._typical = self._usual | self._of(
            n for n, c in enumerate(self._class) if c is space.typical.get(self._factor[n])
        )
        # Small sizes start anywhere, so that dimensions differ.
        self._first_turn = [
            self._random.randrange(60) if c.smallest is None and not c.goes_together else 0
            for c in self._class
        ]
        self._uses: Counter[int] = Counter()
        self._enablers: dict[int, Choice] = {}
        """For each class that can occur, what other factors must be for that."""
        self._least_work: dict[int, float] = {}
        self._completing: dict[Combination, set[int]] = defaultdict(set)
        """The classes that would make a missing combination of each smaller one."""
        self.rows: list[Row] = []
        self._spent = 0.0
        self.wanted = 0
        """How many combinations it has set out to cover."""
        self.unreached: list[Combination] = []
        """Those that the effort was too small for."""
        self._cover()
        for layer in space.layers if effort.alone else ():
            self._add_variations(layer)

    def _cover(self) -> None:
        effort, usual = self._effort, self._drafted(self._usual)
        self._survey()
        goals = list(self._goals())
        for combination in (goal.combination for goal in goals if not goal.is_alone):
            for number in combination:
                self._completing[combination - {number}].add(number)
        if usual:
            self._add(usual)
        for together in self._shared_classes():
            self._add_together(together)
        for number in sorted(self._enablers, key=lambda number: -self._least_work[number]):
            due = self._class[number].programs if effort.strength > 1 else 1
            for _ in range(due - self._uses[number]):
                self._add_around(_Goal(frozenset([number]), 1), effort.largest)

        floor = statistics.median_low(
            [self._least_work[n] for n in self._least.values() if n in self._least_work] or [1]
        )

        def least_work(goal: _Goal) -> float:
            return floor * math.prod(self._least_work[n] / floor for n in goal.combination)

        def price(goal: _Goal) -> tuple[float, float]:
            return goal.dearness * max(least_work(goal), effort.room), self._random.random()

        ranked = sorted(goals, key=price)
        # The rows in which a combination is alone come first, and have a budget of their own.
        for is_alone, programs in ((True, effort.alone), (False, effort.programs)):
            self._spent, programs = 0, programs + (len(self.rows) if is_alone else 0)
            for goal in (goal for goal in ranked if goal.is_alone == is_alone):
                # Once the total is spent, small programs are still added.
                largest = effort.largest if self._spent < effort.total else _GROWTH * effort.room
                if is_alone or self._is_missing(goal.combination):
                    if len(self.rows) < programs and least_work(goal) <= 2 * largest:
                        self._add_around(goal, largest)
                    elif not is_alone:
                        self.unreached.append(goal.combination)
        self.unreached = list(filter(self._is_missing, dict.fromkeys(self.unreached)))
        self.wanted += sum(not goal.is_alone for goal in goals)

    def _survey(self) -> None:
        """Finds the classes that can occur, and the least work that each takes."""
        plain = [n for n, c in enumerate(self._class) if not (c.is_apart or c.needs)]
        others = [Choice(), *(self._of([other]) for other in plain)]

        def possible(base: Choice, own: Choice) -> Iterator[tuple[float, Choice]]:
            for other in others:
                if draft := self._drafted(base | other | own, own, is_smallest=True):
                    yield max(draft.work, 1), other
                    if not other:
                        return

        for number in range(len(self._class)):
            own = self._of([number])
            if found := [*possible(self._least, own)] or [*possible(self._usual, own)]:
                self._least_work[number], self._enablers[number] = min(found, key=itemgetter(0))

    def _goals(self) -> Iterator[_Goal]:
        numbers = {
            name: [n for n in numbers if n in self._enablers and not self._class[n].is_apart]
            for name, numbers in self._numbers.items()
        }

        def of(names: Iterable[str], size: int) -> Iterator[Combination]:
            for group in itertools.combinations(names, size):
                yield from map(frozenset, itertools.product(*(numbers[name] for name in group)))

        yield from (_Goal(single, 1) for single in of(numbers, 1))
        if self._effort.strength == 1:
            return
        common = {n for each in numbers.values() for n in each[:_COMMON]}
        yield from (_Goal(pair, 1) for pair in of(numbers, 2))
        for triple in of(numbers if self._effort.strength > 2 else self._paths, 3):
            is_telling = triple <= common and all(self._factor[n] in self._paths for n in triple)
            yield _Goal(triple, 4 if is_telling else 60)
        for each in itertools.chain(of(numbers, 1), of(self._paths, 2)):
            if each.isdisjoint(self._typical.values()):
                yield _Goal(each, len(each) if each <= common else 3 * len(each), is_alone=True)
        # A class that is apart covers nothing for others, but it can choose a path of its own.
        cheap = (n for n, work in self._least_work.items() if work <= self._effort.room)
        on_paths = [n for n in cheap if self._factor[n] in self._paths]
        for apart in (n for n in on_paths if self._class[n].is_apart):
            others = (n for n in on_paths if n in common and self._factor[n] != self._factor[apart])
            yield from (_Goal(frozenset([apart, n]), 1, is_alone=True) for n in others)

    def _add_variations(self, layer: Mapping[str, str]) -> None:
        """The layer, with each common class of each factor that is no size."""
        held = self._of(
            n for n, c in enumerate(self._class) if layer.get(self._factor[n]) == c.label
        )
        if held.keys() != layer.keys() & self._numbers.keys():
            return  # this kernel does not take one of its classes
        varied = [
            number
            for name, numbers in self._numbers.items()
            if name not in held and all(self._class[n].smallest is None for n in numbers)
            for number in numbers[:_COMMON]
            if number != self._typical[name] and not self._class[number].is_apart
        ]
        for own in (Choice(), *(self._of([number]) for number in varied)):
            combination = frozenset((held | own).values())
            if combination <= self._enablers.keys():
                self._add_around(_Goal(combination, 1, is_alone=True), self._effort.largest)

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

    def _add_around(self, goal: _Goal, largest: float) -> None:
        """Adds a row that holds the combination, if there is one that is not too costly."""
        combination, room = goal.combination, self._effort.room
        held = self._of(combination)
        needed = {name: n for each in combination for name, n in self._enablers[each].items()}
        # The other factors give way one by one, and then the classes take their smallest values.
        if goal.is_alone:
            attempts = [(self._typical, False, _ALONE * room), (self._usual, True, _ALONE * room)]
        else:
            attempts = [(self._usual, False, 2 * room)]
        if len(combination) == 1 and not goal.is_alone:
            attempts.append((self._least, False, largest))
        for others, is_smallest, most in [*attempts, (self._least, True, math.inf)]:
            most = most if others is self._least else min(most, largest)
            if draft := self._drafted(others | needed | held, held, most, is_smallest):
                break
        if draft is None or draft.work > largest:
            if draft and not goal.is_alone:
                self.unreached.append(combination)
            elif not goal.is_alone:  # no program can hold it
                self.wanted -= self._is_missing(combination)
                self._strike(combination)
            return
        if not (goal.is_alone or any(self._class[number].is_apart for number in combination)):
            limit = min(_GROWTH * draft.work, largest) if others is self._least else room
            draft = self._completed(draft, held, max(limit, room, draft.work))
        self._add(draft)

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
                if not (
                    found := self._drafted(
                        draft.choice | own, taken | own, limit, draft.is_smallest
                    )
                ):
                    refused.add(number)
                    return False
                draft = found
            note(self._factor[number], number)
            return True

        gains.update(dict.fromkeys(self._completing[frozenset()], _NEW_CLASS))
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
        self,
        choice: Choice,
        held: Iterable[str] = (),
        limit: float = math.inf,
        is_smallest: bool = False,
    ) -> _Draft | None:
        """None if it is invalid or too costly, or if a factor that is `held` does not matter."""

        def chosen(name: str) -> tuple[Class, int]:
            number = choice[name]
            found = self._class[number]
            if is_smallest and found.smallest is not None:
                return found, found.smallest
            return found, self._first_turn[number] + self._uses[number]

        point = Point(chosen, self._fixed)
        work = self._work(point)
        if work is None or work > limit or not all(name in point for name in held):
            return None
        return _Draft(choice, point, work, is_smallest)

    def _add(self, draft: _Draft) -> None:
        numbers = [draft.choice[name] for name in draft.point]
        classes = {self._factor[number]: self._class[number] for number in numbers}
        self.rows.append(Row(draft.point, classes, draft.work))
        self._spent += draft.work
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

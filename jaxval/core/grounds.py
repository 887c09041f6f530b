"""The one rule for ok: nothing failed, and enough was judged for that to mean something.

`check`, `check_function`, `compare`, `audit`, `judge`, `sweep`, shards and tests all ask it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from jaxval.core import result as marks
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, JUDGED, PASS, UNSUPPORTED, Grade, Result

Named = Mapping[str, Iterable[str]]
"""What the user asked for by name, under the field of a result that holds it: `dtype`, say."""

AUDIT = "audit"
"""The suite that the header of an audit names."""
OTHER_INPUTS = "Give it other inputs, like those that it really gets, or smaller ones."

LEAST_SHARE_JUDGED = 1 / 10
# The second judge takes one or two of a program's fills, where the bound may decide no other.
_STATISTICAL, _CASES_THAT_ONE_STANDS_FOR = "statistical", 10
_NARROW = (
    "Narrow the check to what the kernel takes: list its dtypes (--dtype), pin attributes (--pin), "
    "take out of its signature those that it declines, or give check_function sizes, not names."
)
_SHORTEN = (
    "Rounding alone may change this result too much, or a step may overflow. Check a smaller part "
    "or smaller sizes, give inputs like the real ones, keep the spec's steps in float32, or go a "
    "step at a time with jaxval.audit."
)
_TRIVIAL = "An output of nothing but zeros, NaN or saturated values says too little."


class Gap(NamedTuple):
    """A reason why results without a failure are still not ok."""

    what: str
    advice: str = ""


@dataclass
class _Part:
    """What the cases show of one output or branch."""

    marks: set[str] = field(default_factory=set)
    ordinary_marks: set[str] = field(default_factory=set)
    constants: tuple[float, float] = (-math.inf, math.inf)
    """The lowest and the highest constant that would pass every case. They cross if none would."""
    cases: int = 0

    def add(self, grade: Grade, is_ordinary: bool) -> None:
        self.marks.add(grade.mark)
        self.cases += 1
        if is_ordinary:
            self.ordinary_marks.add(grade.mark)
        if grade.allowed:
            lows, highs = zip(self.constants, grade.allowed)
            self.constants = max(lows), min(highs)

    def is_judged(self, has_declined: bool) -> bool:
        if marks.SHOWN in self.marks:
            return True
        no_constant_passes = marks.SHARP in self.marks or self.constants[0] > self.constants[1]
        # An output may really be constant, and a single case cannot show that it is not. Accept
        # that only if nothing was declined: the declined cases may be those in which it varies.
        unquestioned = {marks.TIGHT, marks.FLAT} if self.cases == 1 else {marks.TIGHT}
        is_constant = self.ordinary_marks <= unquestioned and not has_declined
        return bool(self.ordinary_marks - {marks.WIDE}) and (no_constant_passes or is_constant)


class Grounds:
    """Takes results one at a time, in memory that does not grow with them.

    Args:
        due: how many results make the run complete.
        pooled: the results are a shard, or an audit's steps. These hold too few cases of each
            operator and dtype for each to stand alone, so they count together.
        advice: what to say of any gap in the results, in place of the advice for a check.
    """

    def __init__(
        self, named: Named | None = None, due: int = 0, pooled: bool = False, advice: str = ""
    ) -> None:
        self._due, self._pooled, self._advice = due, pooled, advice
        self._counts: Counter[str] = Counter()
        self._named: dict[tuple[str, str], Counter[str]] = {
            (kind, name): Counter() for kind, names in (named or {}).items() for name in names
        }
        self._subjects: dict[str, dict[str, _Part]] = {}
        """The parts of each operator in each dtype."""
        self._declined: set[str] = set()
        self._others: dict[Gap, None] = {}

    def add(self, *results: Result) -> Self:
        for result in results:
            if result.grades and result.grades[0].mark == marks.MOVED:
                self._due -= 1
                continue
            is_weighty = result.is_statistical and result.status in JUDGED
            counted = [result.status, _STATISTICAL] if is_weighty else [result.status]
            self._counts.update(counted)
            for key in (("op", result.op), ("dtype", result.dtype), ("layout", result.layout)):
                if key in self._named:
                    self._named[key].update(counted)
            subject = "" if self._pooled else f"{result.op} ({result.dtype})"
            if result.status in (PASS, INCONCLUSIVE):
                parts = self._subjects.setdefault(subject, defaultdict(_Part))
                for grade in result.all_grades:
                    if grade.mark != marks.EMPTY:
                        parts[grade.part].add(grade, result.ordinary)
            elif result.status == UNSUPPORTED:
                self._declined.add(subject)
        return self

    def ask_for(self, kind: str, name: str) -> None:
        """As if it had been `named`, from the next result on."""
        self._named.setdefault((kind, name), Counter())

    def add_gap(self, gap: Gap) -> None:
        """For something that had to be judged, and has no result at all."""
        self._others[gap] = None

    @property
    def failed(self) -> bool:
        return bool(self._counts[FAIL] or self._counts[ERROR])

    @property
    def is_complete(self) -> bool:
        return _total(self._counts) >= self._due

    @property
    def gaps(self) -> list[Gap]:
        """Why the results are not ok even if none failed, with the most basic reason first."""
        found = (*self._wide_bounds(), *self._shortfalls())
        return [*self._others, *(Gap(gap.what, self._advice or gap.advice) for gap in found)]

    @property
    def covers_enough(self) -> bool:
        """Whether enough cases were judged, be it as passes or as failures."""
        return self.is_complete and not (self._others or any(self._shortfalls()))

    @property
    def trivial(self) -> list[str]:
        """The operators and dtypes in which no ordinary case says anything."""
        return [name for name, parts in self._subjects.items() if name and not _is_graded(parts)]

    @property
    def ok(self) -> bool:
        return self.is_complete and not self.failed and not self.gaps

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else 1 if self.failed else 2

    def _wide_bounds(self) -> Iterator[Gap]:
        graded = {name: parts for name, parts in self._subjects.items() if _is_graded(parts)}
        if not graded:
            is_trivial = self._subjects and not self._declined
            yield Gap("nothing passed on ordinary inputs", _TRIVIAL if is_trivial else "")
        for subject, parts in graded.items():
            has_declined = subject in self._declined
            doubted = [name for name, part in parts.items() if not part.is_judged(has_declined)]
            if not doubted:
                continue
            prefix, names = f"{subject}: " if len(self._subjects) > 1 else "", listing(doubted, 3)
            if all(parts[name].ordinary_marks == {marks.TIGHT} for name in doubted):
                what = f"a constant would pass for {names} in every case that was judged"
                yield Gap(prefix + what, _NARROW)
            else:
                yield Gap(f"{prefix}the bound is too wide to judge {names}", _SHORTEN)

    def _shortfalls(self) -> Iterator[Gap]:
        """Where too few cases were judged. If one name covers the whole run, it is told once."""
        short = {
            (kind, name): counts
            for (kind, name), counts in self._named.items()
            if _is_short(counts) and not (kind == "op" and counts == self._counts)
        }
        for (_, name), counts in short.items():
            if counts:
                yield _shortfall(counts, f"{name} was asked for, but ", "its ")
            elif not self._pooled:
                yield Gap(f"{name} was asked for, but the suite has no case for it")
        if self._counts and _is_short(self._counts) and self._counts not in short.values():
            yield _shortfall(self._counts, "", "the ")


def gap_lines(gaps: Iterable[Gap]) -> list[str]:
    """A line for each gap, and then each piece of advice once."""
    listed = list(gaps)
    advice = dict.fromkeys(gap.advice for gap in listed if gap.advice)
    return [*(f"not ok: {gap.what}" for gap in listed), *advice]


def listing(names: Iterable[str], most: int = 4) -> str:
    """`a, b and c`, or the first few and how many more."""
    items = list(names)
    if len(items) > most + 1:
        items[most:] = [f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _is_graded(parts: dict[str, _Part]) -> bool:
    """Whether an ordinary case says anything of them."""
    return any(part.ordinary_marks for part in parts.values())


def _judged(counts: Counter[str]) -> int:
    # They stand for inconclusive cases only, and never for those that the kernel declined.
    extra = min((_CASES_THAT_ONE_STANDS_FOR - 1) * counts[_STATISTICAL], counts[INCONCLUSIVE])
    return sum(counts[status] for status in JUDGED) + extra


def _total(counts: Counter[str]) -> int:
    return counts.total() - counts[_STATISTICAL]


def _is_short(counts: Counter[str]) -> bool:
    return _judged(counts) < max(LEAST_SHARE_JUDGED * _total(counts), 1)


def _shortfall(counts: Counter[str], opening: str, whose: str) -> Gap:
    judged, cases = _judged(counts), f"{whose}{_total(counts)} cases"
    what = f"under a tenth of {cases} were judged" if judged else f"none of {cases} was judged"
    what = what if _total(counts) > 1 else f"{whose}one case was not judged"
    return Gap(opening + what, _SHORTEN if counts[INCONCLUSIVE] > counts[UNSUPPORTED] else _NARROW)

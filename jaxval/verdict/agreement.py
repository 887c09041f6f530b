"""What can be said of a failure only once the kernel's other failures are known.

A trait of the kernel shows in most of its wrong outputs, and a coincidence in few.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from jaxval.catalog import Operator
from jaxval.core.case import FINITE
from jaxval.core.result import Mismatch, Result
from jaxval.core.trades import Cover, Need, Way, as_cause

AS_ZEROS, WITH_WRONG_SIGN = "as zeros", "with the wrong sign"
_AT_SPECIAL_VALUES = "at NaN, infinity or the sign of zero"
_LEAST_SHARE_EXPLAINED = 1 / 4


def reconciled(results: list[Result], operator: Operator) -> list[Result]:
    """All the results of one program, with their failures' causes, symptoms and inputs settled."""
    if not any(result.failed for result in results):
        return results
    agreed = _with_symptom(_without_rare_causes(results))
    return [replace(r, inputs=_inputs_in_words(r, operator)) if r.failed else r for r in agreed]


@dataclass
class _Cell:
    """The failures of one operator in one dtype."""

    wrong: int = 0
    explained: Counter[str] = field(default_factory=Counter)
    """By cause, other than a trade."""
    traded: int = 0
    cover: Cover = field(default_factory=Cover)

    def is_rare(self, count: int) -> bool:
        return 0 < count < _LEAST_SHARE_EXPLAINED * self.wrong

    @property
    def trades(self) -> Way:
        """The least trades for the failures that a trade fits. Empty if faults explain most."""
        has_fault = self.explained.total() > self.traded / 2
        return () if has_fault or self.is_rare(self.traded) else self.cover.least


class Causes:
    """What explains the failures of a whole run, in which the trades `allowed` are declared."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._cells: dict[tuple[str, str], _Cell] = defaultdict(_Cell)
        self._cover, self._are_all_traded = Cover(), True
        self._allowed = set(allowed)
        self._excesses: dict[bool, Counter[float]] = defaultdict(Counter)
        """By whether the inputs were ordinary."""

    def add(self, failure: Result) -> None:
        cell = self._cells[failure.op, failure.dtype]
        if failure.cause and not failure.needs:
            cell.explained[failure.cause] += 1
        cell.wrong += failure.mismatch is not None
        if not (imprecision := failure.imprecision):
            self._are_all_traded = False
            return
        cell.traded += 1
        cell.cover.add(imprecision)
        self._cover.add(imprecision)
        self._allowed.update(imprecision.allowed)
        if imprecision.excess:
            self._excesses[failure.ordinary][imprecision.excess] += 1

    def vetted(self, result: Result) -> Result:
        """`result` with the trade of its operator and dtype as its cause, or less a rare cause."""
        if not (result.failed and (cell := self._cells.get((result.op, result.dtype)))):
            return result
        if found := result.imprecision:
            if way := next((way for way in found.ways if {*way} <= {*cell.trades}), ()):
                return replace(
                    result, cause=as_cause(way), imprecision=found._replace(upheld=(way,))
                )
            if found.upheld:
                return replace(result, cause="", imprecision=found._replace(upheld=()))
        # A cause in memory is found by trial, and each step of an audit has had to stand alone.
        is_guess = result.cause and not (result.handover or result.source)
        is_chance = is_guess and cell.is_rare(cell.explained[result.cause])
        return replace(result, cause="") if is_chance else result

    @property
    def need(self) -> Need | None:
        """What accounts for every failure, if rounding does. Its excess is the median one."""
        if not (self._are_all_traded and all(cell.trades for cell in self._cells.values())):
            return None
        excesses = self._excesses[True] or self._excesses[False]
        median = statistics.median_high(excesses.elements()) if excesses else 0.0
        return Need(self._cover.least, tuple(self._allowed), median) if self._cells else None


def _without_rare_causes(results: list[Result]) -> list[Result]:
    """A cause must explain more of the wrong outputs than are left unexplained."""
    counts = Counter(result.cause for result in results if result.mismatch)
    rare = {cause for cause, count in counts.items() if cause and count <= counts[""]}
    return [replace(r, cause="") if r.cause in rare and not r.handover else r for r in results]


def _with_symptom(results: list[Result]) -> list[Result]:
    """If all the outputs go wrong in one telling way, that sets them apart from other failures."""
    symptoms = {_symptom(result.mismatch) for result in results if result.mismatch}
    if len(symptoms) > 1:
        symptoms.discard(_AT_SPECIAL_VALUES)  # a fault on finite values shows on special ones too
    if len(symptoms) != 1:
        return results
    (shared,) = symptoms
    return [
        replace(r, symptom=f"{r.symptom} {shared}".strip()) if r.mismatch else r for r in results
    ]


def _symptom(mismatch: Mismatch) -> str:
    actual, expected = mismatch.actual, mismatch.expected
    if actual == expected or not math.isfinite(actual - expected):
        return _AT_SPECIAL_VALUES
    if actual == 0:
        return AS_ZEROS
    return WITH_WRONG_SIGN if abs(actual + expected) <= mismatch.bound else ""


def _inputs_in_words(result: Result, operator: Operator) -> str:
    assert result.case
    fill, shapes = result.case.fill.name, result.case.program.shapes
    lines = []
    if sizes := operator.describe_sizes(shapes):
        lines.append(f"sizes: {sizes}")
    if meaning := operator.describe_fill(fill, shapes, result.dtype):
        is_finite = FINITE in result.case.program.variants
        lines.append(f"fill {fill}: {meaning}" + ", made finite" * is_finite)
    return "\n".join(lines)

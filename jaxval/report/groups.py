"""Sorts failures into groups, so that one fault is told once and no fault is told as another."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxval.cases.generate import ORDINARY_FILLS
from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.encoding import compact
from jaxval.core.result import Mismatch, Result

_EXAMPLES = 10
_DTYPES = (*FLOATS, *QUANTIZED, "int32")
_AT_SPECIAL_VALUES = "at NaN, infinity or the sign of zero"
_ZEROS, _FLIPPED = "as zeros", "with the wrong sign"


def dtype_order(dtype: str) -> tuple[int, str]:
    return _DTYPES.index(dtype) if dtype in _DTYPES else len(_DTYPES), dtype


class Fault(NamedTuple):
    """What the failures of one group have in common."""

    op: str
    reason: str
    cause: str
    symptom: str
    on_codes: bool
    """Codes take a path of their own through a kernel. One cause or exception may span both."""

    @classmethod
    def of(cls, result: Result) -> "Fault":
        if result.cause:
            return cls(result.op, result.reason, result.cause, "", False)
        on_codes = result.mismatch is not None and result.dtype in QUANTIZED
        return cls(result.op, result.reason, "", result.symptom, on_codes)

    @classmethod
    def roughly(cls, result: Result) -> "Fault":
        """Without what may show in one program and not in the next: a cause, zeros, a sign."""
        symptom = result.symptom.removesuffix(_ZEROS).removesuffix(_FLIPPED).rstrip()
        return cls.of(replace(result, cause="", symptom=symptom))


def agreed_causes(results: list[Result]) -> list[Result]:
    """The results of one program, less any cause that fits too few of its wrong outputs.

    A trait of the kernel shows on every fill that goes wrong, and a coincidence on one.
    """
    counts = Counter(result.cause for result in results if result.mismatch)
    doubted = {cause for cause, count in counts.items() if cause and count <= counts[""]}
    return [replace(r, cause="") if r.cause in doubted else r for r in results]


def with_symptoms(results: list[Result]) -> list[Result]:
    """The results of one program. If all go wrong in one telling way, that is its own fault."""
    manners = {_manner(result.mismatch) for result in results if result.mismatch}
    # A fault that shows on finite values shows on special ones too.
    (manner, *others) = manners - {_AT_SPECIAL_VALUES} or manners or {""}
    if others or not manner:
        return results
    return [
        replace(r, symptom=f"{r.symptom} {manner}".lstrip()) if r.mismatch else r for r in results
    ]


def _manner(mismatch: Mismatch) -> str:
    actual, expected = mismatch.actual, mismatch.expected
    if actual == expected or not math.isfinite(actual - expected):
        return _AT_SPECIAL_VALUES
    if abs(actual + expected) <= mismatch.bound and actual:
        return _FLIPPED
    return "" if actual else _ZEROS


@dataclass(frozen=True)
class Group:
    """The failures that are taken for one fault."""

    leader: Result
    """The plainest of them."""
    count: int
    dtypes: set[str]
    shared: set[tuple[str, Any]]
    """What all of their cases have in common."""
    examples: list[str]
    """The first few ids."""
    pictured: Result | None
    """The one whose picture shows most. The plainest is often too small to show anything."""

    @classmethod
    def of(cls, result: Result) -> "Group":
        traits = set()
        if result.case:
            attrs = result.case.program.attrs
            traits = {("fill", result.case.fill.name), *(a for a in attrs if a[0] != "out_qinfo")}
        pictured = result if result.mismatch and result.mismatch.picture else None
        return cls(result, 1, {result.dtype}, traits, [result.id], pictured)

    def merged(self, other: "Group") -> "Group":
        pictured = [each for each in (self.pictured, other.pictured) if each is not None]
        return Group(
            min(self.leader, other.leader, key=_plainness),
            self.count + other.count,
            self.dtypes | other.dtypes,
            self.shared & other.shared,
            sorted([*self.examples, *other.examples])[:_EXAMPLES],
            max(pictured, key=_clarity, default=None),
        )

    @property
    def key(self) -> Fault:
        return Fault.of(self.leader)

    @property
    def title(self) -> str:
        cases = f"{self.count} case{'s' * (self.count > 1)}"
        dtypes = ", ".join(sorted(self.dtypes, key=dtype_order))
        symptom = self.key.symptom and f", {self.key.symptom}"
        return f"{self.leader.op} ({dtypes}): {self.leader.reason} in {cases}{symptom}"

    @property
    def pattern(self) -> str:
        if not self.shared or self.count < 3:
            return ""
        return "all with " + ", ".join(sorted(f"{name}={compact(v)}" for name, v in self.shared))


def gather(groups: dict[Any, Group], key: Any, group: Group) -> None:
    groups[key] = groups[key].merged(group) if key in groups else group


def _plainness(result: Result) -> tuple[bool, int, int, str]:
    fill, size = (result.case.fill.name, result.case.program.elements) if result.case else ("", 0)
    rank = ORDINARY_FILLS.index(fill) if fill in ORDINARY_FILLS else 0
    return not result.ordinary, size, rank, result.id


def _clarity(result: Result) -> tuple[bool, bool, int, int, str]:
    assert result.mismatch and result.mismatch.picture
    picture = result.mismatch.picture
    strips = [strip for _, _, strip in picture.axes]
    side = min(len(picture.rows), len(picture.rows[0])) if picture.rows else 0
    has_gaps = any("0" in line for line in (*picture.rows, *strips))
    return result.ordinary, has_gaps, side, sum(map(len, strips)), result.id


def ranked(groups: list[Group]) -> list[Group]:
    """One group of each kind before a second of any, so that a frequent cause hides no other.

    Within a turn, those with a likely cause come first, and then the largest.
    """
    turns: Counter[tuple[Any, ...]] = Counter()
    placed = []
    for group in sorted(groups, key=lambda g: (not g.leader.cause, -g.count, g.leader.id)):
        kind = group.key[1:]
        turns[kind] += 1
        placed.append((turns[kind], group))
    return [group for _, group in sorted(placed, key=lambda pair: pair[0])]

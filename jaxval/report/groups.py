"""Sorts failures into groups, so that one fault is told once and no fault is told as another."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxval.cases.generate import ORDINARY_FILLS
from jaxval.core.dtypes import CODE_TYPES, FLOATS
from jaxval.core.encoding import compact
from jaxval.core.grounds import listing
from jaxval.core.result import IMPRECISE, Result
from jaxval.verdict.agreement import AS_ZEROS, WITH_WRONG_SIGN

_EXAMPLES = 10
_DTYPES = (*FLOATS, *CODE_TYPES, "int32")
_FEWEST_FOR_A_PATTERN = 3


def dtype_order(dtype: str) -> tuple[int, str]:
    return _DTYPES.index(dtype) if dtype in _DTYPES else len(_DTYPES), dtype


class Fault(NamedTuple):
    """What the failures of one group have in common."""

    op: str
    reason: str
    cause: str
    symptom: str
    on_codes: bool
    """Wrong codes and wrong floats come from different paths, unless one cause explains both."""

    @classmethod
    def of(cls, result: Result) -> "Fault":
        if result.cause:
            return cls(result.op, result.reason, result.cause, "", False)
        on_codes = result.mismatch is not None and result.dtype in CODE_TYPES
        return cls(result.op, result.reason, "", result.symptom, on_codes)

    @classmethod
    def roughly(cls, result: Result) -> "Fault":
        """The fault without its cause and symptom, which one program may show and another not."""
        symptom = result.symptom.removesuffix(AS_ZEROS).removesuffix(WITH_WRONG_SIGN).rstrip()
        return cls.of(replace(result, cause="", symptom=symptom))


@dataclass(frozen=True)
class Group:
    """The failures that are taken for one fault."""

    leader: Result
    """The plainest of them or, in an audit, the first."""
    count: int
    dtypes: set[str]
    shared: set[tuple[str, object]]
    """What all of their cases have in common."""
    examples: list[str]
    """The first few ids."""
    pictured: Result | None
    """The one whose picture shows most. The plainest is often too small to show anything."""
    sources: dict[str, None]
    """In an audit, the places of their steps, in order."""

    @classmethod
    def of(cls, result: Result) -> "Group":
        traits = set()
        if result.case:
            attrs = result.case.program.attrs
            traits = {("fill", result.case.fill.name), *(a for a in attrs if a[0] != "out_qinfo")}
        pictured = result if result.mismatch and result.mismatch.picture else None
        return cls(result, 1, {result.dtype}, traits, [result.id], pictured, {result.source: None})

    def merged(self, other: "Group") -> "Group":
        pictured = [each for each in (self.pictured, other.pictured) if each is not None]
        return Group(
            self.leader if self.leader.source else min(self.leader, other.leader, key=_plainness),
            self.count + other.count,
            self.dtypes | other.dtypes,
            self.shared & other.shared,
            sorted([*self.examples, *other.examples])[:_EXAMPLES],
            max(pictured, key=_clarity, default=None),
            self.sources | other.sources,
        )

    @property
    def key(self) -> Fault:
        return Fault.of(self.leader)

    @property
    def title(self) -> str:
        cases = f"{self.count} cases" if self.count > 1 else "1 case"
        dtypes = ", ".join(sorted(self.dtypes, key=dtype_order))
        symptom = self.key.symptom and f", {self.key.symptom}"
        kind = f"{IMPRECISE} values" if self.leader.needs else self.leader.reason
        return f"{self.leader.op} ({dtypes}): {kind} in {cases}{symptom}"

    @property
    def pattern(self) -> str:
        """What the cases have in common, in words."""
        if self.leader.source:
            places = listing(list(self.sources), _EXAMPLES)
            return f"the steps are at {places}" if len(self.sources) > 1 else ""
        if not self.shared or self.count < _FEWEST_FOR_A_PATTERN:
            return ""
        return "all with " + ", ".join(sorted(f"{name}={compact(v)}" for name, v in self.shared))


def gather[Key](groups: dict[Key, Group], key: Key, group: Group) -> None:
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
    turns: Counter[Fault] = Counter()
    placed = []
    for group in sorted(groups, key=lambda g: (not g.leader.cause, -g.count, g.leader.id)):
        kind = group.key._replace(op="")
        turns[kind] += 1
        placed.append((turns[kind], group))
    return [group for _, group in sorted(placed, key=lambda pair: pair[0])]

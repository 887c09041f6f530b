"""Counts and groups of failures, kept in memory that does not grow with the results."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from jaxval.core.encoding import compact
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, PASS, STATUSES, Result


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    worst_share: float = 0.0

    def add(self, result: Result) -> None:
        self.counts[result.status] += 1
        if result.status != INCONCLUSIVE:
            self.worst_share = max(self.worst_share, result.share)

    def __str__(self) -> str:
        parts = [f"{self.counts[status]} {status}" for status in STATUSES if self.counts[status]]
        return ", ".join(parts) or "no results"


@dataclass
class Group:
    """The failures of one operator that have the same reason and likely cause."""

    leader: Result
    """The plainest of them."""
    count: int = 0
    dtypes: set[str] = field(default_factory=set)
    shared: set[tuple[str, Any]] | None = None
    """What all of their cases have in common."""

    def add(self, result: Result) -> None:
        self.count += 1
        self.dtypes.add(result.dtype)
        self.leader = min(self.leader, result, key=_plainness)
        traits = set()
        if result.case:
            attrs = result.case.program.attrs
            traits = {("fill", result.case.fill.name), *(a for a in attrs if a[0] != "out_qinfo")}
        self.shared = traits if self.shared is None else self.shared & traits

    @property
    def title(self) -> str:
        cases = f"{self.count} case{'s' * (self.count > 1)}"
        return (
            f"{self.leader.op} ({', '.join(sorted(self.dtypes))}): {self.leader.reason} in {cases}"
        )

    @property
    def pattern(self) -> str:
        if not self.shared or self.count < 3:
            return ""
        return "all with " + ", ".join(sorted(f"{name}={compact(v)}" for name, v in self.shared))


def _plainness(result: Result) -> tuple[bool, int, str]:
    return not result.ordinary, result.case.program.elements if result.case else 0, result.id


class Summary:
    def __init__(self) -> None:
        self.total = Tally()
        self.cells: dict[tuple[str, str], Tally] = {}
        """By operator and dtype."""
        self.notes: Counter[str] = Counter()
        """Remarks on the results that did not fail."""
        self._groups: dict[tuple[str, str, str], Group] = {}
        self._passed_ordinary = False

    def add(self, result: Result) -> None:
        self.total.add(result)
        self.cells.setdefault((result.op, result.dtype), Tally()).add(result)
        self._passed_ordinary |= result.status == PASS and result.ordinary
        if result.failed:
            key = result.op, result.reason, result.cause
            self._groups.setdefault(key, Group(result)).add(result)
        else:
            self.notes.update(result.notes)

    @property
    def groups(self) -> list[Group]:
        """Those with a likely cause first, then the largest."""
        return sorted(
            self._groups.values(), key=lambda g: (not g.leader.cause, -g.count, g.leader.id)
        )

    @property
    def failed(self) -> bool:
        return bool(self.total.counts[FAIL] or self.total.counts[ERROR])

    @property
    def ok(self) -> bool:
        return not self.failed and self._passed_ordinary

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else 1 if self.failed else 2

    @property
    def verdict(self) -> str:
        if self.ok or self.failed:
            return f"{'ok' if self.ok else 'FAILED'}: {self.total}"
        return f"NOT OK: nothing passed on ordinary inputs ({self.total})"

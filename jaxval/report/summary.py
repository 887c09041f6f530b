"""Counts and groups of failures, kept in memory that does not grow with the results."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxval.core.encoding import compact
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, KNOWN, PASS, STATUSES, Result
from jaxval.runner.known import KnownFailure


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
    def key(self) -> tuple[str, str, str]:
        return self.leader.op, self.leader.reason, self.leader.cause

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
    def __init__(self, known: Iterable[Sequence[str]] = ()) -> None:
        self.known: dict[KnownFailure, Tally] = {KnownFailure(*entry): Tally() for entry in known}
        """The results that each entry matches."""
        self.total = Tally()
        self.cells: dict[tuple[str, str], Tally] = {}
        """By operator and dtype."""
        self.notes: Counter[str] = Counter()
        """Remarks on the results that did not fail."""
        self._groups: dict[tuple[str, str, str], Group] = {}
        self._passed_ordinary = False

    @classmethod
    def of(cls, results: Iterable[Result], known: Iterable[Sequence[str]] = ()) -> "Summary":
        summary = cls(known)
        for result in results:
            summary.add(result)
        return summary

    def add(self, result: Result) -> None:
        self.total.add(result)
        for entry, tally in self.known.items():
            if entry.matches(result.id):
                tally.add(result)
        self.cells.setdefault((result.op, result.dtype), Tally()).add(result)
        self._passed_ordinary |= result.status == PASS and result.ordinary
        if result.failed:
            group = Group(result)
            self._groups.setdefault(group.key, group).add(result)
        else:
            self.notes.update(result.notes)

    @property
    def groups(self) -> list[Group]:
        """Those with a likely cause first, then the largest."""
        return sorted(
            self._groups.values(), key=lambda g: (not g.leader.cause, -g.count, g.leader.id)
        )

    @property
    def stale(self) -> list[KnownFailure]:
        """The known failures whose cases now pass."""
        return [e for e, t in self.known.items() if t.counts[PASS] and not t.counts[KNOWN]]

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

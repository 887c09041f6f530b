"""Counts and groups of failures, kept in memory that does not grow with the results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxval.core.grounds import Grounds, Named
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, KNOWN, PASS, STATUSES, UNSUPPORTED, Result
from jaxval.report.groups import Fault, Group, gather, ranked
from jaxval.runner.known import KnownFailure, KnownIndex

_TELLING_SHARE = 1 / 4
_REASONS_KEPT = 64


def named_in(settings: Mapping[str, Any]) -> Named:
    """What the user asked for by name, from the `settings` of `run.json`."""
    keys = {"op": "named_ops", "dtype": "dtypes", "layout": "layouts"}
    return {kind: settings.get(key, ()) for kind, key in keys.items()}


@dataclass
class Agreement:
    """How the codes of some results stand to the named arithmetics."""

    judged: int = 0
    matched: Counter[str] = field(default_factory=Counter)
    refuted: set[str] = field(default_factory=set)

    def add(self, result: Result) -> None:
        self.judged += bool(result.digest) or result.status == FAIL
        self.matched.update(result.arithmetics)
        self.refuted.update(result.refuted)

    @property
    def exact(self) -> tuple[str, ...]:
        """Those that give every code of every judged case."""
        return tuple(sorted(name for name, count in self.matched.items() if count == self.judged))

    def __str__(self) -> str:
        partial = sorted(self.matched.keys() - self.refuted - set(self.exact))
        told = [", ".join(self.exact) + " exactly"] * bool(self.exact) + [
            f"{name} exactly in the {self.matched[name]} of {self.judged} cases that it defines"
            for name in partial
        ]
        return f"matches arithmetic {'; '.join(told)}" if told else "matches no named arithmetic"


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    worst_share: float = 0.0
    agreement: Agreement = field(default_factory=Agreement)

    def add(self, result: Result) -> None:
        self.agreement.add(result)
        self.counts[result.status] += 1
        if result.status != INCONCLUSIVE:
            self.worst_share = max(self.worst_share, result.share)

    @property
    def failed(self) -> bool:
        return bool(self.counts[FAIL] or self.counts[ERROR])

    @property
    def status(self) -> str:
        """The most telling of the statuses that occur."""
        ranked = (FAIL, ERROR, KNOWN, PASS, INCONCLUSIVE)
        return next((status for status in ranked if self.counts[status]), UNSUPPORTED)

    def __str__(self) -> str:
        parts = [f"{self.counts[status]} {status}" for status in STATUSES if self.counts[status]]
        return ", ".join(parts) or "no results"


class Summary:
    def __init__(self, header: Mapping[str, Any] | None = None) -> None:
        """`header` is what `run.json` holds."""
        settings = header["settings"] if header else {}
        self._due = header.get("cases", 0) if header else 0
        self._is_shard = (settings.get("shard") or (1, 1))[1] > 1
        self.grounds = Grounds(named_in(settings), self._due, pooled=self._is_shard)
        self.left_out: list[str] = header.get("left_out", []) if header else []
        """What no case tries."""
        self._unexplained = ""
        self.declined: Counter[str] = Counter()
        """The kernel's reasons, the first few of them."""
        self.known = {KnownFailure(*entry): Tally() for entry in settings.get("known", ())}
        """The results that each entry matches."""
        self._known_index = KnownIndex(self.known)
        self.total = Tally()
        self.cells: dict[tuple[str, str], Tally] = {}
        """By operator and dtype."""
        self.layout_cells: dict[tuple[str, str, str], Tally] = defaultdict(Tally)
        """By operator, layout and dtype."""
        self.notes: Counter[str] = Counter()
        """Remarks on the results that did not fail."""
        self._groups: dict[tuple[Fault, str, str], Group] = {}
        """By dtype and symptom too, until their causes have been vetted."""
        self._causes: Counter[tuple[str, str, str]] = Counter()
        self._wrong: Counter[tuple[str, str]] = Counter()

    @classmethod
    def of(cls, results: Iterable[Result], header: Mapping[str, Any] | None = None) -> "Summary":
        summary = cls(header)
        for result in results:
            summary.add(result)
        return summary

    def add(self, result: Result) -> None:
        self.total.add(result)
        for entry in self._known_index.matching(result.id):
            self.known[entry].add(result)
        self.cells.setdefault((result.op, result.dtype), Tally()).add(result)
        self.layout_cells[result.op, result.layout, result.dtype].add(result)
        self.grounds.add(result)
        if result.status == UNSUPPORTED:
            self._unexplained = self._unexplained or result.id * (not result.detail)
            reason = (
                result.detail.partition("\n")[0] or f"no reason given, as for {self._unexplained}"
            )
            if reason in self.declined or len(self.declined) < _REASONS_KEPT:
                self.declined[reason] += 1
        if result.failed:
            group = Group.of(result)
            gather(self._groups, (group.key, result.dtype, result.symptom), group)
            self._causes[result.op, result.dtype, result.cause] += 1
            self._wrong[result.op, result.dtype] += result.mismatch is not None
        else:
            self.notes.update(result.notes)

    def vetted(self, result: Result) -> Result:
        """`result`, less a cause that fits so few of the kernel's wrong outputs as to be chance."""
        count = self._causes[result.op, result.dtype, result.cause]
        is_rare = 0 < count < _TELLING_SHARE * self._wrong[result.op, result.dtype]
        return replace(result, cause="") if result.cause and is_rare else result

    @property
    def groups(self) -> list[Group]:
        merged: dict[Fault, Group] = {}
        for group in self._groups.values():
            vetted = replace(group, leader=self.vetted(group.leader))
            gather(merged, vetted.key, vetted)
        return ranked(list(merged.values()))

    @property
    def stale(self) -> list[KnownFailure]:
        """The known failures whose cases now pass."""
        return [e for e, t in self.known.items() if t.counts[PASS] and not t.counts[KNOWN]]

    @property
    def verdict(self) -> str:
        """The last line of a report."""
        grounds = self.grounds
        if not grounds.is_complete and not grounds.failed:
            return f"INCOMPLETE: {self.total.counts.total()} of {self._due} cases ({self.total})"
        if not grounds.is_complete:
            return f"INCOMPLETE and FAILED: {self.total}, of {self._due} cases"
        if grounds.failed:
            return f"FAILED: {self.total}"
        if gaps := grounds.gaps:
            return f"NOT OK: {gaps[0].what} ({self.total})"
        return f"ok: {self.total}" + " in this shard" * self._is_shard

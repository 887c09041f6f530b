"""Counts and groups of failures, kept in memory that does not grow with the results."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from jaxval.core.encoding import JsonObject
from jaxval.core.grounds import AUDIT, OTHER_INPUTS, Gap, Grounds
from jaxval.core.result import (
    ERROR,
    FAIL,
    IMPRECISE,
    INCONCLUSIVE,
    KNOWN,
    PASS,
    RIGHT,
    STATUSES,
    UNJUDGED,
    UNSUPPORTED,
    WRONG,
    Result,
)
from jaxval.core.trades import Need
from jaxval.report.groups import Fault, Group, gather, ranked
from jaxval.report.resolution import Resolution
from jaxval.report.steps import StepError
from jaxval.runner.known import KnownFailure, KnownIndex
from jaxval.verdict.agreement import Causes

_REASONS_KEPT = 64


def _grounds_of(header: JsonObject, is_shard: bool) -> Grounds:
    """The rule for ok, as it applies to the run that `header` describes."""
    settings, due = header.get("settings", {}), header.get("cases", 0)
    keys = {"op": "named_ops", "dtype": "dtypes", "layout": "layouts"}
    named = {kind: settings.get(key, ()) for kind, key in keys.items()}
    is_audit = settings.get("suite") == AUDIT
    grounds = Grounds(named, due, is_shard or is_audit, OTHER_INPUTS if is_audit else "")
    for gap in header.get("gaps", ()):
        grounds.add_gap(Gap(*gap))
    return grounds


@dataclass
class Matches:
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
        told = [f"{', '.join(self.exact)} exactly"] if self.exact else []
        for name in partial:
            share = f"{self.matched[name]} of {self.judged}"
            told.append(f"{name} exactly in the {share} cases that it defines")
        return f"matches arithmetic {'; '.join(told)}" if told else "matches no named arithmetic"


@dataclass
class Tally:
    """Some results, counted by status."""

    counts: Counter[str] = field(default_factory=Counter)
    worst_share: float = 0.0
    matches: Matches = field(default_factory=Matches)

    def add(self, result: Result) -> None:
        self.matches.add(result)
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
    def __init__(self, header: JsonObject | None = None) -> None:
        """`header` is what `run.json` holds."""
        self.header = header = header or {}
        settings, self._due = header.get("settings", {}), header.get("cases", 0)
        self._is_shard = bool(settings.get("shard")) and settings["shard"][1] > 1
        self.grounds = _grounds_of(header, self._is_shard)
        self.left_out: list[str] = header.get("left_out", [])
        """What no case tries."""
        self._first_declined_silently = ""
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
        self._groups: dict[tuple[Fault, str, str, object], Group] = {}
        """By dtype, symptom and trades too, until their causes have been vetted."""
        self.causes = Causes(settings.get("model", {}).get("allow", ()))
        self.resolution = Resolution()
        self.steps: list[StepError] = []
        """Only an audit has any."""

    @classmethod
    def of(cls, results: Iterable[Result], header: JsonObject | None = None) -> "Summary":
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
        self.resolution.add(result)
        if result.source:
            self.steps.append(StepError.of(result))
        if result.status == UNSUPPORTED:
            self._count_declined(result)
        if result.failed:
            group = Group.of(result)
            trades = result.imprecision and result.imprecision.ways
            gather(self._groups, (group.key, result.dtype, result.symptom, trades), group)
            self.causes.add(result)
        else:
            self.notes.update(result.notes)

    def _count_declined(self, result: Result) -> None:
        if not (result.detail or self._first_declined_silently):
            self._first_declined_silently = result.id
        reason = result.detail.partition("\n")[0]
        reason = reason or f"no reason given, as for {self._first_declined_silently}"
        if reason in self.declined or len(self.declined) < _REASONS_KEPT:
            self.declined[reason] += 1

    @property
    def groups(self) -> list[Group]:
        merged: dict[Fault, Group] = {}
        for group in self._groups.values():
            vetted = replace(group, leader=self.causes.vetted(group.leader))
            gather(merged, vetted.key, vetted)
        # Those of an audit stay in the order of the model.
        return list(merged.values()) if self.steps else ranked(list(merged.values()))

    @property
    def stale(self) -> list[KnownFailure]:
        """The known failures whose cases now pass."""
        return [e for e, t in self.known.items() if t.counts[PASS] and not t.counts[KNOWN]]

    @property
    def need(self) -> Need | None:
        """What would make the run ok, if all that it lacks is a declaration."""
        return self.causes.need if self.grounds.covers_enough else None

    @property
    def verdict(self) -> str:
        if self.grounds.failed and not self.causes.need:
            return WRONG
        return IMPRECISE if self.need else RIGHT if self.grounds.ok else UNJUDGED

    @property
    def last_line(self) -> str:
        grounds = self.grounds
        if not grounds.is_complete and not grounds.failed:
            return f"INCOMPLETE: {self.total.counts.total()} of {self._due} cases ({self.total})"
        if not grounds.is_complete:
            return f"INCOMPLETE and FAILED: {self.total}, of {self._due} cases"
        if grounds.failed:
            return f"FAILED{f', but only {IMPRECISE}' if self.need else ''}: {self.total}"
        if gaps := grounds.gaps:
            return f"NOT OK: {gaps[0].what} ({self.total})"
        return f"ok: {self.total} in this shard" if self._is_shard else f"ok: {self.total}"

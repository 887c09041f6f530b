"""Counts and groups of failures, kept in memory that does not grow with the results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jaxval.core.dtypes import FLOATS, QUANTIZED
from jaxval.core.encoding import compact
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, KNOWN, PASS, STATUSES, UNSUPPORTED, Result
from jaxval.runner.known import KnownFailure, KnownIndex

_EXAMPLES = 10
_TELLING_SHARE = 1 / 4
_DTYPES = (*FLOATS, *QUANTIZED, "int32")


def dtype_order(dtype: str) -> tuple[int, str]:
    return _DTYPES.index(dtype) if dtype in _DTYPES else len(_DTYPES), dtype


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


@dataclass(frozen=True)
class Group:
    """The failures of one operator that have the same reason and likely cause."""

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
        return Group(
            min(self.leader, other.leader, key=_plainness),
            self.count + other.count,
            self.dtypes | other.dtypes,
            self.shared & other.shared,
            sorted([*self.examples, *other.examples])[:_EXAMPLES],
            max(filter(None, [self.pictured, other.pictured]), key=_clarity, default=None),
        )

    @property
    def key(self) -> tuple[str, str, str]:
        return self.leader.op, self.leader.reason, self.leader.cause

    @property
    def title(self) -> str:
        cases = f"{self.count} case{'s' * (self.count > 1)}"
        dtypes = ", ".join(sorted(self.dtypes, key=dtype_order))
        return f"{self.leader.op} ({dtypes}): {self.leader.reason} in {cases}"

    @property
    def pattern(self) -> str:
        if not self.shared or self.count < 3:
            return ""
        return "all with " + ", ".join(sorted(f"{name}={compact(v)}" for name, v in self.shared))


def _gather(groups: dict[tuple[str, ...], Group], key: tuple[str, ...], group: Group) -> None:
    groups[key] = groups[key].merged(group) if key in groups else group


def _plainness(result: Result) -> tuple[bool, int, str]:
    return not result.ordinary, result.case.program.elements if result.case else 0, result.id


def _clarity(result: Result) -> tuple[bool, bool, int, int, str]:
    assert result.mismatch and result.mismatch.picture
    picture = result.mismatch.picture
    strips = [strip for _, _, strip in picture.axes]
    side = min(len(picture.rows), len(picture.rows[0])) if picture.rows else 0
    has_gaps = any("0" in line for line in (*picture.rows, *strips))
    return result.ordinary, has_gaps, side, sum(map(len, strips)), result.id


class Summary:
    def __init__(self, header: Mapping[str, Any] | None = None) -> None:
        """`header` is what `run.json` holds."""
        settings = header["settings"] if header else {}
        self._due = header.get("cases", 0) if header else 0
        self._is_shard = bool(settings.get("shard"))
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
        self._groups: dict[tuple[str, ...], Group] = {}
        self._wrong: Counter[tuple[str, str]] = Counter()
        self._passed_ordinary = False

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
        self._passed_ordinary |= result.status == PASS and result.ordinary
        if result.failed:
            group = Group.of(result)
            _gather(self._groups, (*group.key, result.dtype), group)
            self._wrong[result.op, result.dtype] += result.mismatch is not None
        else:
            self.notes.update(result.notes)

    def vetted(self, result: Result) -> Result:
        """`result`, less a cause that fits so few of the kernel's wrong outputs as to be chance."""
        group = self._groups.get((result.op, result.reason, result.cause, result.dtype))
        is_rare = group and group.count < _TELLING_SHARE * self._wrong[result.op, result.dtype]
        return replace(result, cause="") if result.cause and is_rare else result

    @property
    def groups(self) -> list[Group]:
        """Those with a likely cause first, then the largest."""
        merged: dict[tuple[str, ...], Group] = {}
        for group in self._groups.values():
            vetted = replace(group, leader=self.vetted(group.leader))
            _gather(merged, vetted.key, vetted)
        return sorted(merged.values(), key=lambda g: (not g.leader.cause, -g.count, g.leader.id))

    @property
    def stale(self) -> list[KnownFailure]:
        """The known failures whose cases now pass."""
        return [e for e, t in self.known.items() if t.counts[PASS] and not t.counts[KNOWN]]

    @property
    def failed(self) -> bool:
        return self.total.failed

    @property
    def is_complete(self) -> bool:
        return self.total.counts.total() >= self._due

    @property
    def ok(self) -> bool:
        # Whether anything passed on ordinary inputs is a question for all the shards together.
        is_judged = self._passed_ordinary or self._is_shard
        return self.is_complete and not self.failed and is_judged

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else 1 if self.failed else 2

    @property
    def verdict(self) -> str:
        if not self.is_complete:
            return f"INCOMPLETE: {self.total.counts.total()} of {self._due} cases ({self.total})"
        if self.ok or self.failed:
            return f"{'ok' if self.ok else 'FAILED'}: {self.total}"
        return f"NOT OK: nothing passed on ordinary inputs ({self.total})"

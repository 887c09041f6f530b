"""What changed between two runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxval.core.errors import require
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, KNOWN, PASS, UNSUPPORTED, Result
from jaxval.report import text
from jaxval.report.summary import Summary
from jaxval.runner.stored import StoredRun, differences

NEW, LOST, FIXED, OTHER, BITS = KINDS = (
    "new failures",
    "no longer judged",
    "fixed",
    "other changes of status",
    "bits changed within bounds",
)
_IN_BOUNDS, _FAILING = (PASS, INCONCLUSIVE), (FAIL, ERROR, KNOWN)


class _Before(NamedTuple):
    status: str
    digest: str
    seed: int | None


class Diff:
    """Reads both runs once. The text calls the old one A and the new one B."""

    def __init__(self, old: StoredRun, new: StoredRun) -> None:
        self._old, self._new = old, new
        self.changes: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """By kind, the ids of the cases with a remark on each."""
        self._compared: Counter[tuple[str, str]] = Counter()
        self._changed: Counter[tuple[str, str]] = Counter()
        self._common = self._reseeded = 0
        self._summaries = Summary(old.header), Summary(new.header)
        before = {}
        for result in old.results():
            self._summaries[0].add(result)
            before[result.id] = _Before(result.status, result.digest, _seed(result))
        for result in new.results():
            self._summaries[1].add(result)
            if result.id in before:
                self._compare(before.pop(result.id), result)
            elif result.failed:
                self.changes[NEW].append((result.id, _remark("missing", result)))
        self.changes[LOST] += [
            (name, "pass -> missing") for name, r in before.items() if r.status == PASS
        ]
        require(self._common, f"{old.folder} and {new.folder} have no case in common")

    @property
    def exit_status(self) -> int:
        """1 if B is worse. 2 if it is no worse, but too little of it was judged to tell."""
        if self.changes[NEW] or self.changes[LOST]:
            return 1
        grounds = self._summaries[1].grounds
        return 0 if grounds.ok or (grounds.failed and grounds.is_complete) else 2

    def paragraphs(self, most: int | None) -> Iterator[str]:
        """`most` cases of each kind are listed, or all."""
        sides = {"A": self._old, "B": self._new}
        yield "\n".join(
            f"{side}: {run.folder}, " + text.heading(run.header).replace("\n", ", ")
            for side, run in sides.items()
        )
        if changed := differences(self._old.header, self._new.header, ("cases",)):
            yield "\n".join(changed)
        for kind in KINDS:
            if self.changes[kind]:
                yield "\n".join(self._listing(kind, most))
        if self._changed:
            yield "Outputs whose bits changed, of those within bounds in both runs:"
            ops = {op for op, _ in self._changed}
            keys = {key for key in self._compared if key[0] in ops}
            yield text.grid(keys, lambda key: f"{self._changed[key]}/{self._compared[key]}")
        told = (NEW, LOST, FIXED, BITS) if self.changes[LOST] else (NEW, FIXED, BITS)
        counts = ", ".join(f"{len(self.changes[kind])} {kind}" for kind in told)
        yield "\n".join([*self._caveats(), f"{text.counted(self._common)} compared: {counts}"])

    def _compare(self, old: _Before, new: Result) -> None:
        self._common += 1
        if old.status != new.status:
            self.changes[_kind(old.status, new)].append((new.id, _remark(old.status, new)))
        if old.seed != _seed(new):
            self._reseeded += 1
        elif old.status in _IN_BOUNDS and new.status in _IN_BOUNDS:
            self._compared[new.op, new.dtype] += 1
            if old.digest != new.digest:
                self._changed[new.op, new.dtype] += 1
                self.changes[BITS].append((new.id, ""))

    def _listing(self, kind: str, most: int | None) -> Iterator[str]:
        changes = sorted(self.changes[kind])
        yield f"{kind} ({len(changes)}):"
        for name, remark in changes[:most]:
            yield f"  {name}\n    {remark}".rstrip()
        if most and len(changes) > most:
            yield f"  and {len(changes) - most} more, which --all lists"

    def _caveats(self) -> Iterator[str]:
        for side, run, summary in zip("AB", (self._old, self._new), self._summaries):
            size = summary.total.counts.total()
            if not summary.grounds.is_complete:
                yield f"{side} is incomplete: it has {size} of {run.header['cases']} results"
            elif not (summary.grounds.ok or summary.grounds.failed):
                yield f"{side} is {summary.last_line}"
            if size > self._common:
                yield f"only in {side}: {text.counted(size - self._common)}"
        if self._reseeded:
            yield "the seeds differ, and so do the inputs: bits are not compared"


def _seed(result: Result) -> int | None:
    return result.case.seed if result.case else None


def _kind(old: str, new: Result) -> str:
    if new.failed and old not in _FAILING:
        return NEW
    if old == PASS and new.status == UNSUPPORTED:
        return LOST
    return FIXED if old in _FAILING and new.status in _IN_BOUNDS else OTHER


def _remark(old: str, new: Result) -> str:
    return ": ".join(filter(None, [f"{old} -> {new.status}", new.reason, new.cause]))

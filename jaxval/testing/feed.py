"""Turns the results of each program into the outcome of its test."""

import tempfile
import unittest
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jaxval.core.case import Series
from jaxval.core.grounds import Gap, Grounds, gap_lines
from jaxval.core.result import KNOWN, PASS, Result
from jaxval.report import text
from jaxval.report.groups import Fault, Group
from jaxval.report.summary import Summary
from jaxval.runner.journal import save_failure
from jaxval.runner.plan import Plan, left_out
from jaxval.runner.settings import Settings
from jaxval.targets.naming import kernel_name
from jaxval.testing.supply import Supply

__unittest = True  # unittest leaves this module's frames out of a failure's traceback

AddCleanup = Callable[[Callable[[], None]], object]


class KnownToFail(unittest.SkipTest):
    """An expected failure under pytest. unittest has no way to declare one as a test runs."""


@dataclass(frozen=True, eq=False)
class ProgramTest:
    feed: "Feed"
    series: Series

    @property
    def id(self) -> str:
        return self.series.program.id

    def __repr__(self) -> str:
        return self.id


class Feed:
    """The tests of one kernel or suite. Nothing starts until the first of them runs."""

    def __init__(self, settings: Settings, isolate: bool) -> None:
        self.supply = Supply(settings, isolate)
        plan = self.supply.plan
        self.tests = [ProgramTest(self, series) for group in plan.groups for series in group]
        self._name = kernel_name(settings.kernel or settings.target or "jaxval.ops")
        omitted = left_out(settings, plan.interfaces)
        self._declared = {"model": settings.model.declared()}
        header = {"settings": {"known": settings.known, **self._declared}, "left_out": omitted}
        self._summary = Summary(header)
        self._coverage = Coverage(settings, plan)
        self._claims: dict[str, str] = {}
        self._tested: set[str] = set()
        self._has_cleanup = False

    @property
    def closing_lines(self) -> list[str]:
        """The verdict on the tests that have run in this process, and what they leave out."""
        if not self.supply.heading:
            return []
        lines = [f"left out: {line}" for line in text.omissions(self._summary)]
        lines += text.verdict(self._summary).split("\n") if self._tested else []
        return [f"{self._name} {line}" for line in lines]

    def run(self, test: ProgramTest, add_cleanup: AddCleanup) -> None:
        """The body of a test. `add_cleanup` stops the workers even if the tests stop early."""
        __tracebackhide__ = True
        if not self._has_cleanup:
            self._has_cleanup = True
            add_cleanup(self._clean_up)
        results = self._take(test)
        summary = Summary.of(results, {"settings": self._declared})
        try:
            if summary.grounds.failed:
                messages = map(self._describe, summary.groups)
                raise AssertionError(
                    "\n\n".join([summary.last_line, *messages, text.verdict(summary)])
                )
            self._require_grounds(test)
        finally:
            if not self.supply.selected:
                self.supply.close()
        if summary.total.counts[KNOWN]:
            raise KnownToFail(next(r.notes[-1] for r in results if r.status == KNOWN))
        if not summary.total.counts[PASS]:
            raise unittest.SkipTest(f"{results[0].status}: {results[0].detail}")

    def _clean_up(self) -> None:
        self._has_cleanup = False
        self.supply.close()

    def _take(self, test: ProgramTest) -> list[Result]:
        supply = self.supply
        if test.id in self._tested:  # again, so the kernel may have changed, as in a notebook
            supply.finish()
            for earlier in (self._tested, self._claims, supply.ready):
                earlier.clear()
            self._coverage = Coverage(supply.settings, supply.plan)
        self._tested.add(test.id)
        try:
            results = supply.results(test.series)
        finally:
            supply.selected.discard(test.id)
        del supply.ready[test.id]
        for result in results:
            self._summary.add(result)
        self._coverage.add(test.series, results)
        if self._summary.total.counts.total() == supply.plan.size:
            for remark in text.stale_entries(self._summary):
                warnings.warn(remark, stacklevel=1)
        return results

    def _require_grounds(self, test: ProgramTest) -> None:
        """Fails one test if `jaxval.check` would say that too little was judged.

        A process may see only some of the tests, and any may be its last. So whenever the results
        so far are too few, other programs run until they are enough, or until none is left.
        """
        __tracebackhide__ = True
        gaps = self._coverage.gaps(
            test.series,
            lambda program: program in self.supply.selected or program in self._tested,
            self.supply.results,
        )
        if gaps and self._claim("grounds", test.id) == test.id:
            lines = ["NOT OK, taking all the tests together", *gap_lines(gaps)]
            raise AssertionError("\n".join(lines))

    def _describe(self, group: Group) -> str:
        """The first test that a fault fails tells it in full, and the others refer to that one."""
        leader = group.leader
        fault = Fault.roughly(leader)
        first = self._claim(repr(fault), leader.id)
        if leader.cause and self._claim(repr((fault, "cause")), leader.cause) != leader.cause:
            first = self._claim(repr(group.key), leader.id)  # it looks alike, but has another cause
        if first != leader.id:
            cause = leader.cause and f" ({leader.cause})"
            return f"{group.title}{cause}: see the test of {first.rpartition('/')[0]}"
        saved = self.supply.open().shrunk(leader)
        path = save_failure(Path(tempfile.mkdtemp(prefix="jaxval-")), saved)
        return text.group_text(text.Failure(group, saved, text.commands_for(saved, path)))

    def _claim(self, subject: str, claimant: str) -> str:
        """Whoever was the first to claim `subject`, in any xdist worker."""
        if subject not in self._claims:
            sharing = self.supply.sharing
            self._claims[subject] = sharing.claim(subject, claimant) if sharing else claimant
        return self._claims[subject]


class Coverage:
    """Holds the tests of one kernel to the rule for ok, although each sees a single program."""

    def __init__(self, settings: Settings, plan: Plan) -> None:
        self._not_run = {series: None for group in plan.groups for series in group}
        self._failed: set[str] = set()
        programs = [series.program for series in self._not_run]
        self._named = {"op": settings.named_ops or (), "dtype": settings.dtypes}
        # A named operator or dtype counts as asked for only once a test here has met it, since its
        # tests may go to another process. One that has no test at all counts from the start.
        planned = {"op": {p.op for p in programs}, "dtype": {p.dtype for p in programs}}
        self._grounds = Grounds({kind: set(self._named[kind]) - planned[kind] for kind in planned})

    def add(self, series: Series, results: list[Result]) -> None:
        if series in self._not_run:
            del self._not_run[series]
            for kind, names in self._named.items():
                if (name := getattr(series.program, kind)) in names:
                    self._grounds.ask_for(kind, name)
            self._grounds.add(*results)
            if any(result.failed for result in results):
                self._failed.add(series.program.id)

    def gaps(
        self, after: Series, has_test: Callable[[str], bool], run: Callable[[Series], list[Result]]
    ) -> list[Gap]:
        """Runs more programs, those most like `after` first, and returns the gaps that remain.

        There are none to tell once a program that `has_test` has failed: its test says enough.
        """

        def distance(series: Series) -> tuple[bool, bool, bool]:
            program, last = series.program, after.program
            return program.op != last.op, program.dtype != last.dtype, not has_test(program.id)

        def remaining() -> list[Gap]:
            return [] if any(map(has_test, self._failed)) else self._grounds.gaps

        if not remaining():
            return []
        for series in sorted(self._not_run, key=distance):
            self.add(series, run(series))
            if not remaining():
                break
        return remaining()

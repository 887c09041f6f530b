"""Hands results to tests one program at a time, while the programs still run in batches."""

import os
import tempfile
import unittest
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from jaxval.core.case import Series
from jaxval.core.errors import UsageError, require
from jaxval.core.grounds import gap_lines
from jaxval.core.result import KNOWN, PASS, Result
from jaxval.report import text
from jaxval.report.failures import Failure, commands_for, group_text
from jaxval.report.groups import Fault, Group
from jaxval.report.summary import Summary
from jaxval.runner.health import ADVICE
from jaxval.runner.journal import save_failure
from jaxval.runner.omissions import left_out
from jaxval.runner.plan import Plan, make_plan
from jaxval.runner.run import IsolatedRun, LocalRun, Run
from jaxval.runner.session import kernel_interfaces
from jaxval.runner.settings import Settings
from jaxval.targets import configuration
from jaxval.targets.naming import kernel_name
from jaxval.testing.coverage import Coverage
from jaxval.testing.sharing import Sharing

__unittest = True  # unittest leaves this module's frames out of a failure's traceback


class KnownToFail(unittest.SkipTest):
    pass


class ProgramTest:
    def __init__(self, feed: "Feed", series: Series) -> None:
        self.feed, self.series, self.id = feed, series, series.program.id

    def __repr__(self) -> str:
        return self.id

    def select(self) -> None:
        """Says that this test is going to run."""
        self.feed.select(self.id)

    def run(self) -> None:
        __tracebackhide__ = True
        results = self.feed.take(self)
        summary = Summary.of(results)
        try:
            if summary.grounds.failed:
                messages = [self.feed.describe(group) for group in summary.groups]
                raise AssertionError("\n\n".join([summary.verdict, *messages]))
            self.feed.require_grounds(self)
        finally:
            if not self.feed.selected:
                self.feed.close()
        if summary.total.counts[KNOWN]:
            raise KnownToFail(next(r.notes[-1] for r in results if r.status == KNOWN))
        if not summary.total.counts[PASS]:
            raise unittest.SkipTest(f"{results[0].status}: {results[0].detail}")


class Feed:
    """The tests of one kernel or suite. Nothing starts until the first of them runs."""

    _in_use: ClassVar["Feed | None"] = None
    """Only one holds workers, and so the device's memory, at a time."""

    def __init__(self, settings: Settings, isolate: bool) -> None:
        self.settings, self._isolate = settings, isolate
        self._plan = make_plan(settings, kernel_interfaces(settings))
        self.tests = [ProgramTest(self, series) for group in self._plan.groups for series in group]
        self.selected: set[str] = set()
        """The programs whose tests have yet to run."""
        self.heading = ""
        """The kernel, device and versions, once it has been opened."""
        self._name = kernel_name(settings.kernel or settings.target or "jaxval.ops")
        self._batches: Plan | None = None
        self._sharing: Sharing | None = None
        self._is_parallel = False
        self._run: Run | None = None
        self._refusal: UsageError | None = None
        self._stream: Iterator[Result] = iter(())
        self._ready: dict[str, list[Result]] = defaultdict(list)
        omitted = left_out(settings, self._plan.interfaces)
        self._summary = Summary({"settings": {"known": settings.known}, "left_out": omitted})
        self._coverage = Coverage(settings, self._plan)
        self._claims: dict[str, str] = {}
        self._taken: set[str] = set()
        self._will_close = False

    @property
    def omissions(self) -> list[str]:
        """What the tests that have run here leave out."""
        return [f"{self._name} left out: {line}" for line in text.omissions(self._summary)]

    def select(self, program: str) -> None:
        if program not in self.selected:
            self.selected.add(program)
            self._batches = None

    def run_beside_others(self, sharing: Sharing | None) -> None:
        """For an xdist worker, which is not told ahead which of the selected tests are its own."""
        self._is_parallel, self._sharing = True, sharing
        self.settings = replace(self.settings, workers=1)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def open(self, only_to_ask: bool = False) -> Run:
        if self._refusal:
            raise self._refusal
        # A fixture may have set a switch since the run was opened to name its device.
        switches = configuration.current()
        if self._run and self._run.settings.switches != switches:
            self._finish()
        if self._run is None:
            if Feed._in_use:
                Feed._in_use._finish()
            settings = replace(self.settings, workers=1) if only_to_ask else self.settings
            settings = replace(settings, switches=switches)
            try:
                self._run = (IsolatedRun if self._isolate else LocalRun)(settings, self._due())
            except UsageError as refusal:
                self._refusal = refusal
                raise
            Feed._in_use, self.heading = self, text.heading(self._run.header)
        return self._run

    def take(self, test: ProgramTest) -> list[Result]:
        """The results of one program. Asked again, it runs the program again."""
        if test.id in self._taken:
            self._start_afresh()
        self._taken.add(test.id)
        try:
            self._fetch(test)
        finally:
            self.selected.discard(test.id)
        results = self._ready.pop(test.id)
        for result in results:
            self._summary.add(result)
        self._coverage.add(test.series, results)
        if self._summary.total.counts.total() == self._plan.size:
            for remark in text.stale_entries(self._summary):
                warnings.warn(remark, stacklevel=1)
        return results

    def require_grounds(self, test: ProgramTest) -> None:
        """Fails one test if `jaxval.check` would call the kernel not ok for want of grounds.

        No process need see every test, and any may be the last. So whenever the results so far
        are too few, other programs run until they are enough, or until none is left.
        """
        __tracebackhide__ = True
        gaps = self._coverage.gaps(
            test.series,
            lambda program: program in self.selected or program in self._taken,
            lambda series: self._fetch(ProgramTest(self, series)),
        )
        if gaps and self._claim("grounds", test.id) == test.id:
            raise AssertionError(
                "\n".join(["NOT OK, taking all the tests together", *gap_lines(gaps)])
            )

    def describe(self, group: Group) -> str:
        """The first test that a fault fails tells it in full, and the others refer to that one."""
        leader = group.leader
        plain = Fault.roughly(leader)
        first = self._claim(repr(plain), leader.id)
        if leader.cause and self._claim(repr((plain, "cause")), leader.cause) != leader.cause:
            first = self._claim(repr(group.key), leader.id)
        if first != leader.id:
            cause = leader.cause and f" ({leader.cause})"
            return f"{group.title}{cause}: see the test of {first.rpartition('/')[0]}"
        saved = self.open().shrunk(leader)
        path = save_failure(Path(tempfile.mkdtemp(prefix="jaxval-")), saved)
        return group_text(Failure(group, saved, commands_for(saved, path)))

    def close_by(self, register: Callable[[Callable[[], None]], Any]) -> None:
        """Has the test framework stop the workers, even if it stops early itself."""
        if not self._will_close:
            self._will_close = True
            register(self.close)

    def close(self) -> None:
        self._stream, self._will_close = iter(()), False
        if self._run:
            self._run.close()
            self._run = Feed._in_use = None

    def _start_afresh(self) -> None:
        """The kernel may have changed since, as in a notebook."""
        self._finish()
        for earlier in (self._taken, self._ready, self._claims):
            earlier.clear()
        self._coverage = Coverage(self.settings, self._plan)

    def _claim(self, subject: str, claimant: str) -> str:
        """Whoever was the first to claim `subject`."""
        if subject not in self._claims:
            self._claims[subject] = (
                self._sharing.claim(subject, claimant) if self._sharing else claimant
            )
        return self._claims[subject]

    def _fetch(self, test: ProgramTest) -> list[Result]:
        try:
            if not self._await(test) and not self._ready.get(test.id):
                self._start(test)
                self._await(test)
        except BaseException:
            # A test's time limit, say. The next test must not queue behind a hung worker.
            self.close()
            raise
        results = self._ready[test.id]
        # A program stops short only at a case that has left the process unusable.
        require(
            results, f"an earlier case has left this process unable to run the kernel. {ADVICE}"
        )
        return results

    def _finish(self) -> None:
        for result in self._stream:
            self._keep(result)
        self.close()

    def _await(self, test: ProgramTest) -> bool:
        while len(self._ready.get(test.id, ())) < len(test.series.fills):
            result = next(self._stream, None)
            if result is None:
                return False
            self._keep(result)
        return True

    def _keep(self, result: Result) -> None:
        assert result.case
        self._ready[result.case.program.id].append(result)

    def _due(self) -> Plan:
        """The batches of the selected programs. xdist workers must agree on them, so they stay."""
        if self._batches is None:
            self._batches = self._plan.only(lambda program: program.id in self.selected)
        return self._batches

    def _start(self, test: ProgramTest) -> None:
        is_selected = test.id in self.selected
        if self._isolate and is_selected and not self._is_parallel:
            self._ready.clear()
            self._batches = None
            self._stream = self.open().results(self._due().batches())
            return
        groups = (self._due() if is_selected else self._plan).groups
        group = next(group for group in groups if test.series in group)
        batch = replace(self._plan, groups=(group,))

        def compute() -> list[Result]:
            return list(self.open().results(batch.batches()))

        for series in group:
            self._ready.pop(series.program.id, None)
        self._stream = iter(self._sharing.results(batch, compute) if self._sharing else compute())

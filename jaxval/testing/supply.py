"""Hands out results one program at a time, while the programs still run in batches."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from jaxval.core.case import Series
from jaxval.core.errors import UsageError, require
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.runner.health import ADVICE
from jaxval.runner.journal import lock
from jaxval.runner.plan import Plan, make_plan
from jaxval.runner.run import IsolatedRun, LocalRun, Run
from jaxval.runner.session import kernel_interfaces
from jaxval.runner.settings import Settings
from jaxval.targets import configuration


class Sharing(NamedTuple):
    """The files that the xdist workers of one session leave for each other, for one feed."""

    folder: Path
    name: str

    def results(self, batch: Plan, compute: Callable[[], list[Result]]) -> list[Result]:
        """The first worker that asks for a batch computes it. The others wait, and read it."""
        path = self._path(*(case.id for case in batch.cases()))
        with path.with_suffix(".lock").open("w") as file:
            lock(file, wait=True)
            if not path.exists():
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps([result.to_json() for result in compute()]))
                draft.replace(path)
        return [Result.from_json(each) for each in json.loads(path.read_text())]

    def claim(self, subject: str, claimant: str) -> str:
        """The first claimant of `subject`, among all the workers."""
        with self._path(subject).open("a+", encoding="utf-8") as file:
            lock(file, wait=True)
            file.write(f"{claimant}\n")
            file.seek(0)
            return file.readline().rstrip("\n")

    def _path(self, *words: str) -> Path:
        self.folder.mkdir(exist_ok=True)
        return self.folder / hashlib.sha256("\n".join([self.name, *words]).encode()).hexdigest()


class Supply:
    """The run behind the tests of one kernel. It is opened when the first result is wanted."""

    _in_use: ClassVar["Supply | None"] = None
    """Only one holds workers, and so the device's memory, at a time."""

    def __init__(self, settings: Settings, isolate: bool) -> None:
        self.settings, self._isolate = settings, isolate
        self.plan = make_plan(settings, kernel_interfaces(settings))
        self.selected: set[str] = set()
        """The ids of the programs whose tests have yet to run."""
        self.ready: dict[str, list[Result]] = defaultdict(list)
        """By program, the results that have come and that no test has taken."""
        self.heading = ""
        """The kernel, device and versions, once the run has been opened."""
        self.sharing: Sharing | None = None
        self._is_under_xdist = False
        self._selection: Plan | None = None
        self._run: Run | None = None
        self._refusal: UsageError | None = None
        self._stream: Iterator[Result] = iter(())

    def select(self, program: str) -> None:
        """Says that the test of this program is going to run."""
        if program not in self.selected:
            self.selected.add(program)
            self._selection = None

    def run_under_xdist(self, sharing: Sharing | None) -> None:
        """An xdist worker is not told which of the tests are its own, so it cannot work ahead."""
        self._is_under_xdist, self.sharing = True, sharing
        self.settings = replace(self.settings, workers=1)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def open(self, only_to_ask: bool = False) -> Run:
        """`only_to_ask` for the heading, one worker is enough."""
        if self._refusal:
            raise self._refusal
        switches = configuration.current()
        if self._run and self._run.settings.switches == switches:  # a fixture may have set one
            return self._run
        if Supply._in_use:
            Supply._in_use.finish()
        workers = 1 if only_to_ask else self.settings.workers
        settings = replace(self.settings, switches=switches, workers=workers)
        kind = IsolatedRun if self._isolate else LocalRun
        try:
            self._run = kind(settings, self._selected_plan())
        except UsageError as refusal:
            self._refusal = refusal
            raise
        Supply._in_use, self.heading = self, text.heading(self._run.header)
        return self._run

    def results(self, series: Series) -> list[Result]:
        """Those of one program, which is run if they are neither `ready` nor on their way."""
        program = series.program.id
        try:
            self._await(series)
            if not self.ready[program]:
                self._start(series)
                self._await(series)
        except BaseException:
            # A test's time limit, say. The next test must not queue behind a hung worker.
            self.close()
            raise
        lost = f"an earlier case has left this process unable to run the kernel. {ADVICE}"
        require(self.ready[program], lost)
        return self.ready[program]

    def finish(self) -> None:
        """Keeps the results that are on their way, and closes."""
        while self._receive():
            pass
        self.close()

    def close(self) -> None:
        self._stream = iter(())
        if self._run:
            self._run.close()
            self._run = Supply._in_use = None

    def _await(self, series: Series) -> None:
        while len(self.ready[series.program.id]) < len(series.fills) and self._receive():
            pass

    def _receive(self) -> bool:
        """False if no more results are on their way."""
        result = next(self._stream, None)
        if result is None:
            return False
        assert result.case
        self.ready[result.case.program.id].append(result)
        return True

    def _selected_plan(self) -> Plan:
        """It does not shrink as tests run, since xdist workers must agree on its batches."""
        if self._selection is None:
            self._selection = self.plan.only(lambda program: program.id in self.selected)
        return self._selection

    def _start(self, series: Series) -> None:
        """Has workers run all that is selected, or else runs the one batch that holds `series`."""
        is_selected = series.program.id in self.selected
        if self._isolate and is_selected and not self._is_under_xdist:
            self.ready.clear()
            self._selection = None
            self._stream = self.open().results(self._selected_plan().batches())
            return
        groups = (self._selected_plan() if is_selected else self.plan).groups
        group = next(group for group in groups if series in group)
        batch = replace(self.plan, groups=(group,))

        def compute() -> list[Result]:
            return list(self.open().results(batch.batches()))

        for member in group:
            self.ready.pop(member.program.id, None)
        self._stream = iter(self.sharing.results(batch, compute) if self.sharing else compute())

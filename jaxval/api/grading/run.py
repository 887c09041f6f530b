"""The run of one task, from the side that reports. `stages.py` is the worker's side."""

import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from typing import Any, Self

from jaxval.api.grading import stages
from jaxval.api.grading.sites import Site
from jaxval.api.grading.stages import Stages
from jaxval.api.grading.task import Task
from jaxval.cases.generate import is_ordinary
from jaxval.cases.saved import SavedCase
from jaxval.core.case import Case
from jaxval.core.encoding import JsonObject
from jaxval.core.errors import UsageError
from jaxval.core.result import ERROR, Result
from jaxval.runner.known import KnownIndex, load_known
from jaxval.runner.plan import Batch, Plan
from jaxval.runner.pool import START_SECONDS
from jaxval.runner.process import CRASH, Crash, WorkerProcess, wait_for_any
from jaxval.runner.relay import Relay

UNLOADABLE = "unloadable"


class KernelFault(Exception):
    """The kernel has ended its worker, or could not be loaded."""

    def __init__(self, reason: str, detail: str, doing: str = "") -> None:
        super().__init__(f"{detail}, while {doing}" if doing else detail)
        self.reason, self.detail = reason, detail


class GradedRun:
    """Has what is needed of a `Run`. It raises a KernelFault, or for any other fault a UsageError.

    It ends at the first case that kills the worker, as the verdict is then settled.
    """

    def __init__(self, task: Task, site: Site, may_resume: bool = False) -> None:
        self._task, self._site = task, site
        self._process: WorkerProcess | None = None
        self._has_died = self._has_kernel = False
        self.workers: dict[str, JsonObject] = {}
        self._relay = Relay()
        try:
            self.header, self.plan = self._open()
            if may_resume:
                self.header["kernel_source"] = self._ask("reading the sources", Stages.source)
        except BaseException:
            self.close()
            raise

    def results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        known = KnownIndex(load_known(self._task.options["known"]))
        for batch in batches:
            while batch:
                results, batch = self._attempt(batch)
                results = list(map(known.excused, results))
                yield from results
                if not self._process and results[-1].failed:
                    return

    def shrunk(self, failure: Result) -> SavedCase | None:
        # Once the kernel has killed a worker it is not called again: a hang would cost more time.
        return (not self._has_died and self._saved(failure, True)) or self.unshrunk(failure)

    def unshrunk(self, failure: Result) -> SavedCase | None:
        return self._saved(failure, False)

    def close(self) -> None:
        self._end_worker()
        self._relay.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> tuple[JsonObject, Plan]:
        self._load_spec()
        name, self._has_kernel = self._task.kernel_name, True
        try:
            self._ask(f"importing {name}", Stages.import_kernel)
            self._ask(f"building {name}", Stages.build_kernel)
            return self._ask("tracing the spec", Stages.open)
        except KernelFault:
            # No kernel is wrong by a spec that is refused, so the spec is tried by itself.
            self._load_spec()
            try:
                self._ask("tracing the spec", Stages.open)
            except KernelFault as fault:
                raise UsageError(str(fault)) from None
            raise

    def _load_spec(self) -> None:
        self._end_worker()
        site, name = self._site, self._task.spec_name
        self._process = WorkerProcess(site.variables, site.start, self._relay.descriptor)
        self._has_kernel = False
        self._call("starting a worker", START_SECONDS, stages.start, self._task)
        self._ask(f"importing {name}", Stages.import_spec)
        self._ask(f"building {name} and its inputs", Stages.build_spec)

    def _attempt(self, batch: Batch) -> tuple[list[Result], Batch]:
        """Some results, and the cases that are left."""
        if not self._process:
            self._open()
        process = self._process
        assert process
        try:
            results, is_usable = self._ask("judging a case", Stages.results, batch)
        except KernelFault as fault:
            index = process.case or 0
            return [_blamed(batch[index], fault)], batch[:index] + batch[index + 1 :]
        if not is_usable:
            self._lose_worker()
        return results, batch[len(results) :]

    def _saved(self, failure: Result, is_shrunk: bool) -> SavedCase | None:
        try:
            if not self._process:
                self._open()
            saved, is_usable = self._ask("saving a case", Stages.saved, failure, is_shrunk)
        except (KernelFault, UsageError):
            return None
        if not is_usable:
            self._lose_worker()
        return saved

    def _ask[T](self, doing: str, stage: Callable[..., T], *args: object) -> T:
        return self._call(doing, self._task.own_seconds, stages.perform, stage, *args)

    def _call(self, doing: str, seconds: float, function: Callable[..., Any], *args: object) -> Any:
        """Makes a call in the worker, and decides whose fault it is if that fails."""
        process = self._process
        assert process
        process.begin(seconds, function, *args)
        while not process.is_done():
            if self._site.stop.is_set():
                raise CancelledError
            wait_for_any([process])
        try:
            return process.outcome()
        except UsageError as error:
            if process.is_in_kernel:
                raise KernelFault(UNLOADABLE, str(error)) from None
            raise
        except Crash as crash:
            # A kernel may leave a thread or a damaged heap behind. SIGKILL is for lack of memory.
            is_fatal = crash.reason == CRASH and process.exit_code != -signal.SIGKILL
            self._lose_worker()
            if process.is_in_kernel or (is_fatal and self._has_kernel):
                raise KernelFault(crash.reason, str(crash), doing) from None
            raise UsageError(f"{crash}, while {doing}") from None

    def _lose_worker(self) -> None:
        self._has_died = True
        self._end_worker()

    def _end_worker(self) -> None:
        if self._process:
            self._process.close()
            self._process = None


def _blamed(case: Case, fault: KernelFault) -> Result:
    program = case.program
    blank = Result(case.id, program.op, program.dtype, ERROR, ordinary=is_ordinary(case), case=case)
    return replace(blank, reason=fault.reason, detail=fault.detail)

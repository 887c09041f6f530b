"""Several worker processes, so that compiles run side by side and a crash costs one case.

The pool hands out batches and replaces the workers that die. `process.py` controls one process,
`tasks.py` has what runs in it, and `cluster.py` keeps a pool in each Dask worker.
"""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import cloudpickle

from jaxval.core.errors import UsageError
from jaxval.core.result import Result
from jaxval.runner import tasks
from jaxval.runner.machine import worker_variables
from jaxval.runner.plan import Batch
from jaxval.runner.process import Crash, WorkerProcess, wait_for_any
from jaxval.runner.settings import Settings
from jaxval.runner.tasks import Description
from jaxval.targets import module_state
from jaxval.targets.device import Environment
from jaxval.verdict.agreement import reconciled
from jaxval.verdict.outcomes import pending

START_SECONDS = 300
"""The least time that a worker gets to import the kernel and open the device."""


class Job(NamedTuple):
    batch: Batch
    pack: bool = True
    """False for what is left after a crash, so that another can be pinned on one case."""


class Delivery(NamedTuple):
    """The results of a job, and where they were made."""

    worker: int
    environment: Environment
    results: list[Result]


class Pool:
    """Workers go by their index. They take turns at `gpus`: values for CUDA_VISIBLE_DEVICES."""

    def __init__(self, settings: Settings, gpus: Sequence[str] = ()) -> None:
        self._settings, self._gpus = settings, gpus
        self._pickled_settings = pickled_settings(settings)
        self._workers: list[WorkerProcess] = []
        self._descriptions: dict[int, Description] = {}
        self._engaged = 0
        """How many of the workers `results` is using."""

    def grow(self, count: int) -> None:
        """Starts workers until there are `count`, and does not wait for them."""
        while len(self._workers) < count:
            self._workers.append(self._started(len(self._workers)))

    def description(self, index: int = 0) -> Description:
        """Waits until that worker has opened its session."""
        self.grow(index + 1)
        if index not in self._descriptions:
            if not self._workers[index].is_busy:  # it has failed to open before
                self._replace(index)
            try:
                self._descriptions[index] = self._workers[index].outcome()
            except Crash as crash:
                message = f"a worker could not load the kernel or the device: {crash}"
                raise UsageError(message) from None
        return self._descriptions[index]

    def results(self, batches: Iterable[Batch]) -> Iterator[Delivery]:
        """One result for each case, in no set order."""
        self.grow(1)
        self._engaged = len(self._workers)
        try:
            yield from self._results(map(Job, batches))
        finally:
            self._engaged = 0

    def with_session[T](self, function: Callable[..., T], *args: object) -> T:
        """`function(session, *args)` in a worker. Raises Crash if that does not survive it."""
        index = self._engaged  # the first that `results` leaves free
        self.description(index)
        self._workers[index].begin(self._settings.timeout, tasks.with_session, function, *args)
        try:
            value, is_usable = self._workers[index].outcome()
        except Crash:
            self._replace(index)
            raise
        if not is_usable:
            self._replace(index)
        return value

    def close(self) -> None:
        """Ends the workers. The pool starts new ones if it is used again."""
        for process in self._workers:
            process.kill()  # all first, since each may take a while to let go of a GPU
        while self._workers:
            self._workers.pop().close()

    def _results(self, jobs: Iterator[Job]) -> Iterator[Delivery]:
        waiting = deque(itertools.islice(jobs, 1))
        running: dict[int, Job] = {}
        while waiting or running:
            finished = []
            for index, job in list(running.items()):
                if self._workers[index].is_done():
                    del running[index]
                    finished.append(self._collect(index, job, waiting))
            for index in range(self._engaged):
                if waiting and index not in running and self._is_ready(index):
                    running[index] = job = waiting.popleft()
                    self._workers[index].begin(self._settings.timeout, tasks.run_batch, *job)
                    if not waiting:
                        waiting.extend(itertools.islice(jobs, 1))
            # Only now, so that the workers are busy while the caller is.
            yield from (delivery for delivery in finished if delivery.results)
            awaited = range(self._engaged) if waiting else running
            if awaited:
                wait_for_any(self._workers[index] for index in awaited)

    def _is_ready(self, index: int) -> bool:
        process = self._workers[index]
        if process.is_busy and not process.is_done():
            return False
        self.description(index)
        return True

    def _collect(self, index: int, job: Job, waiting: deque[Job]) -> Delivery:
        """Takes the results of a finished job. Whatever it has left undone goes to `waiting`."""
        process, environment = self._workers[index], self.description(index).environment
        try:
            results, is_usable = process.outcome()
            undone = [job.batch[len(results) :]]
        except Crash as crash:
            is_usable = False
            if process.case is None and job.pack:  # in the pack, where no one case is to blame
                results, undone = [], [job.batch]
            else:
                case = process.case or 0
                results = self._blamed(job.batch, case, crash)
                # Two jobs, so that the next crash does not cost the earlier cases again.
                undone = [job.batch[:case], job.batch[case + 1 :]]
        waiting.extend(Job(rest, pack=False) for rest in undone if rest)
        if not is_usable:
            self._replace(index)
        return Delivery(index, environment, results)

    def _blamed(self, batch: Batch, case: int, crash: Crash) -> list[Result]:
        operator = self._settings.operators()[batch[case].program.op]
        result = replace(pending(operator, batch[case]), reason=crash.reason, detail=str(crash))
        return reconciled([result], operator)

    def _replace(self, index: int) -> None:
        self._workers[index].close()
        self._workers[index] = self._started(index)

    def _started(self, index: int) -> WorkerProcess:
        """A new worker, which has begun to open its session."""
        self._descriptions.pop(index, None)
        process = WorkerProcess(self._variables(index))
        arguments = sys.argv, self._settings.switches, self._pickled_settings
        process.begin(max(self._settings.timeout, START_SECONDS), tasks.open_session, *arguments)
        return process

    def _variables(self, index: int) -> dict[str, str]:
        return worker_variables(self._settings.device, self._gpus, index)


def pickled_settings(settings: Settings) -> bytes:
    """cloudpickle can send closures, and the functions of a script."""
    if settings.module_state is None:
        settings = replace(settings, module_state=module_state.read_by(settings.kernel))
    try:
        return cloudpickle.dumps(settings)
    except Exception as error:
        raise UsageError(
            f"the kernel cannot be sent to another process ({error}): "
            "define it in a module and name it as 'MODULE:FUNCTION'"
        ) from error

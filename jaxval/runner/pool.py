"""Worker processes, so that compiles run side by side and a crash costs one case."""

import itertools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from jaxval.core.result import Result
from jaxval.runner import worker
from jaxval.runner.plan import Batch
from jaxval.runner.process import POLL_SECONDS, Crash, Worker
from jaxval.runner.settings import Settings
from jaxval.verdict.judge import pending, reconciled


class Job(NamedTuple):
    batch: Batch
    is_retry: bool = False
    """A retry is not packed, so that a crash can be pinned on one case."""


class Delivery(NamedTuple):
    """The results of a job, and where they were made."""

    worker: int
    environment: dict[str, Any]
    results: list[Result]


class Pool:
    """Workers take turns at the `gpus`, which are values for CUDA_VISIBLE_DEVICES."""

    def __init__(self, settings: Settings, gpus: Sequence[str] = ()) -> None:
        self._settings, self._gpus = settings, gpus
        self._workers: list[Worker] = []
        self._engaged = 0
        """How many of them `results` is using."""

    def grow(self, count: int) -> None:
        while len(self._workers) < count:
            self._workers.append(self._new_worker(len(self._workers)))

    def description(self, index: int = 0) -> Any:
        """What `worker.open_session` returns."""
        self.grow(index + 1)
        return self._workers[index].description()

    def results(self, batches: Iterable[Batch]) -> Iterator[Delivery]:
        self.grow(1)
        self._engaged = len(self._workers)
        try:
            yield from self._results(batches)
        finally:
            self._engaged = 0

    def with_session(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(session, *args)` in a worker. Raises Crash if that does not survive it."""
        self.description(self._engaged)
        member = self._workers[self._engaged]
        try:
            value, is_usable = member.outcome(member.submit(worker.with_session, function, *args))
        except Crash:
            self._replace(member)
            raise
        if not is_usable:
            self._replace(member)
        return value

    def close(self) -> None:
        for member in self._workers:
            member.kill()
        while self._workers:
            self._workers.pop().close()

    def _results(self, batches: Iterable[Batch]) -> Iterator[Delivery]:
        fresh = map(Job, batches)
        waiting = deque(itertools.islice(fresh, 1))
        running: dict[Future[Any], tuple[Worker, Job | None]] = {
            member.opened: (member, None) for member in self._workers
        }
        while waiting or any(job for _, job in running.values()):
            wait(running, POLL_SECONDS, FIRST_COMPLETED)
            finished = []
            for future, (member, job) in list(running.items()):
                if not future.done():
                    member.enforce_limits()
                    continue
                del running[future]
                if job is None:
                    member.description()
                    continue
                results, is_usable = self._collect(member, future, job, waiting)
                finished.append(
                    Delivery(self._workers.index(member), member.description()[1], results)
                )
                if not is_usable:
                    successor = self._replace(member)
                    running[successor.opened] = successor, None
            busy = {member for member, _ in running.values()}
            for member in self._workers[: self._engaged]:
                if waiting and member not in busy:
                    due = waiting.popleft()
                    future = member.submit(worker.run_batch, due.batch, not due.is_retry)
                    running[future] = member, due
                    waiting.extend(itertools.islice(fresh, not waiting))
            # Only now, so that the workers are busy while the caller is.
            yield from (each for each in finished if each.results)

    def _collect(
        self, member: Worker, future: Future[Any], job: Job, waiting: deque[Job]
    ) -> tuple[list[Result], bool]:
        """The results of a finished job. Whatever it left undone goes to `waiting`."""
        try:
            results, is_usable = member.outcome(future)
            undone = [job.batch[len(results) :]]
        except Crash as crash:
            index, is_usable = member.heartbeat.case, False
            if index == worker.NO_CASE and not job.is_retry:
                results, undone = [], [job.batch]
            else:
                index = max(index, 0)
                case = job.batch[index]
                operator = self._settings.operators()[case.program.op]
                blamed = replace(pending(operator, case), reason=crash.reason, detail=str(crash))
                results = reconciled([blamed], operator)
                # Apart, so that the next crash does not cost the earlier cases again.
                undone = [job.batch[:index], job.batch[index + 1 :]]
        waiting.extend(Job(rest, is_retry=True) for rest in undone if rest)
        return results, is_usable

    def _replace(self, member: Worker) -> Worker:
        member.close()
        index = self._workers.index(member)
        self._workers[index] = self._new_worker(index)
        return self._workers[index]

    def _new_worker(self, index: int) -> Worker:
        # Workers share the cores and the GPU's memory.
        shared = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        environment = {name: value for name, value in shared.items() if name not in os.environ}
        jax = sys.modules.get("jax")
        if jax and (platforms := jax.config.jax_platforms):
            environment["JAX_PLATFORMS"] = platforms
        if self._settings.device == "cpu":
            environment["JAX_PLATFORMS"] = "cpu"
        elif self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = self._gpus[index % len(self._gpus)]
        return Worker(self._settings, environment)

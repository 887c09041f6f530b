"""Worker processes, so that compiles run side by side and a crash costs one case."""

import itertools
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle

from jaxval.core.errors import UsageError
from jaxval.core.result import Result
from jaxval.runner import worker
from jaxval.runner.judge import pending
from jaxval.runner.plan import Batch
from jaxval.runner.settings import Settings

_POLL_SECONDS = 0.2
_START_SECONDS = 300


class Job(NamedTuple):
    batch: Batch
    pack: bool = True


class Crash(Exception):
    """A worker died, or was killed for taking too long."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Worker:
    """One process. An executor of its own lets it die without breaking the others."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        self._timeout, self._timed_out = settings.timeout, False
        self._heartbeat = tempfile.NamedTemporaryFile(prefix="jaxval-", buffering=0)  # noqa: SIM115
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        known = set(multiprocessing.active_children())
        self._executor.submit(worker.start, environment, self._heartbeat.name)
        (self._process,) = set(multiprocessing.active_children()) - known
        self.opened = self.submit(worker.open_session, cloudpickle.dumps(settings))

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        self._write_heartbeat()
        try:
            return self._executor.submit(function, *args)
        except BrokenProcessPool as error:
            broken: Future[Any] = Future()
            broken.set_exception(error)
            return broken

    def heartbeat(self) -> tuple[int, float]:
        return worker.HEARTBEAT.unpack(os.pread(self._heartbeat.fileno(), worker.HEARTBEAT.size, 0))

    def kill_if_overdue(self) -> None:
        limit = self._timeout if self.opened.done() else max(self._timeout, _START_SECONDS)
        if time.time() - self.heartbeat()[1] > limit:
            self._timed_out = True
            self._process.kill()

    def outcome(self, future: Future[Any]) -> Any:
        """Waits for `future`. Raises Crash if the process does not live to finish it."""
        while not wait([future], _POLL_SECONDS).done:
            self.kill_if_overdue()
        try:
            return future.result()
        except BrokenProcessPool:
            self._executor.shutdown()
        if self._timed_out:
            raise Crash("timeout", f"timed out: no answer within {self._timeout:g} s")
        code = self._process.exitcode or 0
        if code >= 0:
            raise Crash("crash", f"the process exited with status {code}")
        name = signal.Signals(-code).name if -code in signal.valid_signals() else -code
        hint = ", as happens when memory runs out" * (-code == signal.SIGKILL)
        raise Crash("crash", f"the process was killed by signal {name}{hint}")

    def description(self) -> Any:
        try:
            return self.outcome(self.opened)
        except Crash as crash:
            raise UsageError(f"a worker could not load the kernel or the device: {crash}") from None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._executor.shutdown(cancel_futures=True)
        self._heartbeat.close()

    def _write_heartbeat(self) -> None:
        os.pwrite(self._heartbeat.fileno(), worker.HEARTBEAT.pack(worker.NO_CASE, time.time()), 0)


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: list[Worker] = []
        self._engaged = 0
        """How many of them `results` is using."""

    def grow(self, count: int) -> None:
        while len(self._workers) < count:
            self._workers.append(Worker(self._settings, self._environment()))

    def description(self) -> Any:
        """What `worker.open_session` returns."""
        self.grow(1)
        return self._workers[0].description()

    def results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        self._engaged = len(self._workers)
        try:
            yield from self._results(batches)
        finally:
            self._engaged = 0

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        fresh = map(Job, batches)
        waiting = deque(itertools.islice(fresh, 1))
        running: dict[Future[Any], tuple[Worker, Job | None]] = {
            member.opened: (member, None) for member in self._workers
        }
        idle: list[Worker] = []
        while waiting or any(job for _, job in running.values()):
            while idle and waiting:
                member, due = idle.pop(), waiting.popleft()
                running[member.submit(worker.run_batch, *due)] = member, due
                waiting.extend(itertools.islice(fresh, not waiting))
            done, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
            for future, (member, job) in list(running.items()):
                if future not in done:
                    member.kill_if_overdue()
                    continue
                del running[future]
                if job is None:
                    member.description()
                    idle.append(member)
                    continue
                results, is_usable = self._collect(member, future, job, waiting)
                if is_usable:
                    idle.append(member)
                else:
                    successor = self._replace(member)
                    running[successor.opened] = successor, None
                yield from results

    def with_session(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(session, *args)` in a worker. Raises Crash if that does not survive it."""
        self.grow(self._engaged + 1)
        member = self._workers[self._engaged]
        member.description()
        try:
            return member.outcome(member.submit(worker.with_session, function, *args))
        except Crash:
            self._replace(member)
            raise

    def close(self) -> None:
        for member in self._workers:
            member.kill()
        while self._workers:
            self._workers.pop().close()

    def _collect(
        self, member: Worker, future: Future[Any], job: Job, waiting: deque[Job]
    ) -> tuple[list[Result], bool]:
        """The results of a finished job. Whatever it left undone goes to `waiting`."""
        try:
            results, is_usable = member.outcome(future)
            rest = job.batch[len(results) :]
        except Crash as crash:
            index, is_usable = member.heartbeat()[0], False
            if index == worker.NO_CASE and job.pack:
                results, rest = [], job.batch
            else:
                case = job.batch[max(index, 0)]
                blank = pending(self._settings.operators()[case.program.op], case)
                results = [replace(blank, reason=crash.reason, detail=str(crash))]
                rest = tuple(other for other in job.batch if other is not case)
        if rest:
            waiting.append(Job(rest, pack=False))
        return results, is_usable

    def _replace(self, member: Worker) -> Worker:
        member.close()
        successor = Worker(self._settings, self._environment())
        self._workers[self._workers.index(member)] = successor
        return successor

    def _environment(self) -> dict[str, str]:
        # Workers share the cores and the GPU's memory.
        shared = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        device = {"JAX_PLATFORMS": "cpu"} if self._settings.device == "cpu" else {}
        return {name: value for name, value in shared.items() if name not in os.environ} | device

"""One worker process, as its parent sees it."""

import contextlib
import itertools
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from types import ModuleType
from typing import Any

import cloudpickle
import psutil

import jaxval
from jaxval.core.errors import UsageError
from jaxval.core.privacy import public
from jaxval.runner import worker
from jaxval.runner.machine import worker_memory_limit
from jaxval.runner.settings import Settings
from jaxval.targets import module_state

POLL_SECONDS = 0.2
CRASH, TIMEOUT, OUT_OF_MEMORY = DEATHS = ("crash", "timeout", "out of memory")
_START_SECONDS = 300
_FRAMES_TOLD = 12
_PACKAGE = os.path.dirname(jaxval.__file__) + os.sep
_spawning = threading.Lock()


class Crash(Exception):
    """A worker died, was killed for taking too much, or raised what no case should."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(public(detail))
        self.reason = reason


class Worker:
    """An executor of its own lets the process die without breaking the others."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        pickled = pickled_settings(settings)
        self._timeout, self._memory_limit = settings.timeout, worker_memory_limit()
        self._stopped: Crash | None = None
        self._is_killed = False
        context = multiprocessing.get_context("spawn")
        self.heartbeat = context.RawValue(worker.Heartbeat)
        self._last_words, theirs = context.Pipe(duplex=False)
        with _spawning, _free_to_spawn(), theirs:
            known = set(multiprocessing.active_children())
            self._executor = ProcessPoolExecutor(
                1, context, worker.start, (environment, self.heartbeat, theirs)
            )
            self.opened = self.submit(worker.open_session, settings.switches, pickled)
            (self._process,) = set(multiprocessing.active_children()) - known

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        self.heartbeat.beat(worker.NO_CASE)
        try:
            return self._executor.submit(function, *args)
        except BrokenProcessPool as error:
            broken: Future[Any] = Future()
            broken.set_exception(error)
            return broken

    def enforce_limits(self) -> None:
        """Kills a busy process that has taken too much time or memory."""
        seconds = self._timeout if self.opened.done() else max(self._timeout, _START_SECONDS)
        if time.monotonic() - self.heartbeat.since > seconds:
            self._stop(Crash(TIMEOUT, f"timed out: no answer within {seconds:g} s"))
        elif self._memory() > self._memory_limit:
            limit = f"{self._memory_limit // 2**20} MB (JAXVAL_WORKER_MB)"
            self._stop(Crash(OUT_OF_MEMORY, f"out of memory: the process grew past {limit}"))

    def outcome(self, future: Future[Any]) -> Any:
        """Waits for `future`. Raises Crash if the process does not live to finish it."""
        while not wait([future], POLL_SECONDS).done:
            self.enforce_limits()
        error = future.exception()
        if error is None or isinstance(error, UsageError):
            return future.result()
        if not isinstance(error, BrokenProcessPool):
            # Its cause holds the traceback from the other process.
            raise Crash(type(error).__name__, str(error.__cause__ or error).strip('\n"'))
        self._executor.shutdown()
        cause = _cause_of_death(self._process.exitcode or 0)
        raise self._stopped or Crash(CRASH, "\n".join([*self._last_frames(), cause]))

    def description(self) -> Any:
        try:
            return self.outcome(self.opened)
        except Crash as crash:
            raise UsageError(f"a worker could not load the kernel or the device: {crash}") from None

    def kill(self) -> None:
        """With all that the kernel has started, in the worker's process group or out of it."""
        if self._is_killed:
            return
        self._is_killed, descendants = True, []
        with contextlib.suppress(psutil.Error):
            if self._process.is_alive():
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        with contextlib.suppress(OSError):
            assert self._process.pid
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.kill()
        self._executor.shutdown(cancel_futures=True)
        self._last_words.close()

    def _stop(self, why: Crash) -> None:
        self._stopped = self._stopped or why
        self.kill()

    def _last_frames(self) -> list[str]:
        """Where the kernel was when a fatal signal came, outermost first, from faulthandler."""
        dump = os.read(self._last_words.fileno(), 2**16) if self._last_words.poll() else b""
        frames = re.findall(r'^  File ".*', dump.decode(errors="replace"), re.MULTILINE)
        inner = itertools.takewhile(lambda frame: _PACKAGE not in frame, frames[:_FRAMES_TOLD])
        return [frame.strip() for frame in inner][::-1]

    def _memory(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0


def pickled_settings(settings: Settings) -> bytes:
    if settings.module_state is None:
        settings = replace(settings, module_state=module_state.read_by(settings.kernel))
    try:
        return cloudpickle.dumps(settings)
    except Exception as error:
        raise UsageError(
            f"the kernel cannot be sent to another process ({error}): "
            "define it in a module and name it as 'MODULE:FUNCTION'"
        ) from error


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else -code
    hint = ", as happens when memory runs out" * (-code == signal.SIGKILL)
    return f"the process was killed by signal {name}{hint}"


@contextlib.contextmanager
def _free_to_spawn() -> Iterator[None]:
    """Lifts two rules of multiprocessing that workers have no need of.

    They get the kernel by cloudpickle, so they need not run the user's script again. They die with
    their parent, so that may be a daemon, as a Dask worker is.
    """
    parent = multiprocessing.current_process()
    main, is_daemon = sys.modules["__main__"], parent.daemon
    sys.modules["__main__"], parent.daemon = ModuleType("__main__"), False
    try:
        yield
    finally:
        sys.modules["__main__"], parent.daemon = main, is_daemon

"""One worker process, as its parent sees it. `worker.py` is the other side.

It is a plain subprocess, unless `forking.py` starts it. Unlike those of `multiprocessing`, it does
not run the user's script again, and its parent may be a daemon, as a Dask worker is. Three pipes
lead to it:

- the channel carries each call there, and its answer back;
- progress has the index of each case as the worker takes it up, and the kernel's turns;
- last words are the Python frames that `faulthandler` writes on a fatal signal.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from io import FileIO
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Protocol

import psutil

from jaxval.core.errors import UsageError, require
from jaxval.core.privacy import public
from jaxval.runner import worker
from jaxval.runner.machine import worker_memory_limit

CRASH, TIMEOUT, OUT_OF_MEMORY = DEATHS = ("crash", "timeout", "out of memory")
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 5
"""How long a process that has closed its channel may take to exit by itself."""
_FRAMES_TOLD = 12
_PACKAGE = Path(__file__).parents[1]
try:
    _FIRST_FOLDER = os.getcwd()
except FileNotFoundError:
    _FIRST_FOLDER = ""
# This shell leads the worker's process group and waits on a pipe, the lifeline, that closes when
# the parent ends in any way. It then kills the group, even if a hung kernel holds the GIL.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -s KILL 0")
_lifelines: weakref.WeakSet[FileIO] = weakref.WeakSet()


class Crash(Exception):
    """A worker died, was killed for taking too much, or raised what no case should."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(public(detail))
        self.reason = reason


class Child(Protocol):
    """What is needed of a `subprocess.Popen`."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def kill(self) -> None: ...


Starter = Callable[[tuple[int, ...], dict[str, str], int, int | None], Child]
"""Takes the descriptors for `worker.serve`, more variables, a process group and any output."""


def spawned(
    descriptors: tuple[int, ...], environment: dict[str, str], group: int, output: int | None
) -> Child:
    return subprocess.Popen(
        _command(descriptors),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=os.environ | environment,
        pass_fds=descriptors,
        process_group=group,
    )


class WorkerProcess:
    """Makes one call at a time: `begin` it, then take its `outcome`.

    What it prints goes to the descriptor `output`, or else where this process prints.
    """

    def __init__(
        self, environment: dict[str, str], start: Starter = spawned, output: int | None = None
    ) -> None:
        require(os.name == "posix", "worker processes need Linux or macOS")
        self.is_busy = False
        """Whether the outcome of a call has yet to be taken."""
        self.case: int | None = None
        """The index of the last case that this call has announced."""
        self._timeout = self._kernel_seconds = self._last_heard = 0.0
        self._memory_limit = worker_memory_limit()
        self._why_killed: Crash | None = None
        self.channel, their_channel = Pipe()
        self._progress, their_progress = _pipe()
        self._last_words, their_last_words = _pipe()
        watched, self._lifeline = _pipe(blocking=True)
        _lifelines.add(self._lifeline)
        with their_channel, their_progress, their_last_words, watched:
            theirs = their_channel.fileno(), their_progress.fileno(), their_last_words.fileno()
            # A new group, which whatever the kernel starts will be in too.
            self._watchdog = subprocess.Popen(_WATCHDOG, stdin=watched, process_group=0)
            self._process = start(theirs, environment, self._watchdog.pid, output)

    @property
    def is_in_kernel(self) -> bool:
        """Whether the last that was heard of this call is the start of a `kernel_turn`."""
        return self._kernel_seconds > 0

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def begin(self, timeout: float, function: Callable[..., object], *args: object) -> None:
        """Starts a call, which has `timeout` seconds for each case that it announces."""
        if self.is_busy:  # with a call that nobody waits for any more
            with contextlib.suppress(Crash):
                self.outcome()
        self._progress.read()
        with contextlib.suppress(ConnectionError):  # it is dead, as `outcome` will say
            self.channel.send((function, args))
        self.is_busy, self.case, self._kernel_seconds = True, None, 0.0
        self._timeout, self._last_heard = timeout, time.monotonic()

    def is_done(self) -> bool:
        """Whether it has answered or died. Kills it if it has taken too much time or memory."""
        is_done = self.channel.poll() or self._process.poll() is not None
        # Once it has been killed, what it was doing when its time ran out stands.
        if not self._why_killed and (announced := self._progress.read()):
            case, self._kernel_seconds = worker.PROGRESS.unpack(announced[-worker.PROGRESS.size :])
            self.case = None if case == worker.NO_CASE else case
            self._last_heard = time.monotonic()
        if not is_done and not self._why_killed and (excess := self._excess()):
            self._why_killed = excess
            self.kill()
        return is_done

    def outcome(self) -> Any:
        """Waits for what the call returns. Raises its UsageError, or a Crash for anything else."""
        while not self.is_done():
            wait_for_any([self])
        self.is_busy = False
        try:
            if self._why_killed or not self.channel.poll():
                raise self._death()
            answer = self.channel.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if not isinstance(answer, worker.Raised):
            return answer
        crash = Crash(answer.name, answer.traceback)
        if answer.usage_message is None:
            raise crash
        raise UsageError(answer.usage_message) from crash

    def kill(self) -> None:
        """Kills it with all that the kernel has started, in its process group or out of it."""
        if self._lifeline.closed:
            return
        descendants = []
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        with contextlib.suppress(OSError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._lifeline.close()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._watchdog.wait()
        for pipe in (self.channel, self._progress, self._last_words):
            pipe.close()

    def _excess(self) -> Crash | None:
        seconds = self._kernel_seconds or self._timeout
        if time.monotonic() - self._last_heard > seconds:
            return Crash(TIMEOUT, f"timed out: no answer within {seconds:g} s")
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).memory_info().rss > self._memory_limit:
                limit = f"{self._memory_limit // 2**20} MB (JAXVAL_WORKER_MB)"
                return Crash(OUT_OF_MEMORY, f"out of memory: the process grew past {limit}")
        return None

    def _death(self) -> Crash:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        cause = _cause_of_death(self._process.wait())
        return self._why_killed or Crash(CRASH, "\n".join([*self._last_frames(), cause]))

    def _last_frames(self) -> list[str]:
        """Where the kernel was when a fatal signal came, outermost frame first."""
        dump = (self._last_words.read() or b"").decode(errors="replace")
        frames = re.findall(r'^  (File ".*)', dump, re.MULTILINE)[:_FRAMES_TOLD]
        return [*itertools.takewhile(lambda frame: f"{_PACKAGE}/" not in frame, frames)][::-1]


def wait_for_any(processes: Iterable[WorkerProcess]) -> None:
    """Returns once one of them answers or dies, or when it is time to check their limits again."""
    wait([process.channel for process in processes], _POLL_SECONDS)


def _command(descriptors: tuple[int, ...]) -> list[str]:
    """This interpreter, with its options (-O, -W and so on) and its import path."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry for entry in sys.path if isinstance(entry, str)]
    if "" in path:  # the working directory, which may have changed since the imports
        path.insert(path.index("") + 1, _FIRST_FOLDER)
    script = (
        f"import sys; sys.path[:] = {[*path, str(_PACKAGE.parent)]!a}; "
        f"from {worker.__name__} import serve; serve(*{descriptors})"
    )
    # Unbuffered, or what a kernel prints would be lost when its worker is killed.
    return [sys.executable, *options, "-u", "-c", script]


def _pipe(blocking: bool = False) -> tuple[FileIO, FileIO]:
    """The reading and the writing end. Unless `blocking`, a read takes whatever is there."""
    reader, writer = os.pipe()
    os.set_blocking(reader, blocking)
    return FileIO(reader, "r"), FileIO(writer, "w")


def _cause_of_death(code: int) -> str:
    if code >= 0:
        return f"the process exited with status {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else -code
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"the process was killed by signal {name}{hint}"


def _drop_lifelines() -> None:
    """A fork of this process must not keep the workers alive."""
    for lifeline in _lifelines:
        lifeline.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_lifelines)

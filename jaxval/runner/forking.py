"""Starts workers as forks of one server, so that the libraries are imported once for all.

The server never runs a kernel or opens a device, so each fork is as fresh as a new process.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait

from jaxval.runner import worker
from jaxval.runner.process import Starter, spawned

# Starting a process polls all the others, and of two threads that poll one, one gets a wrong code.
_polling = threading.Lock()


def preloading(modules: Sequence[str], environment: dict[str, str]) -> Starter:
    """Those of `modules` that are installed are imported under `environment`.

    That becomes this process's too, since the server can only inherit its variables.
    """
    if sys.platform != "linux":  # the system libraries of macOS do not survive a fork
        return spawned
    os.environ.update(environment, PYTHONUNBUFFERED="1")
    multiprocessing.set_forkserver_preload([__name__, *modules])
    return _Fork


class _Fork:
    def __init__(
        self,
        descriptors: tuple[int, ...],
        environment: dict[str, str],
        group: int,
        output: int | None,
    ) -> None:
        # A connection is the form in which multiprocessing hands a descriptor over.
        shared = [*descriptors, *((1, 2) if output is None else (output, output))]
        ends = [Connection(os.dup(each)) for each in shared]
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_serve, args=(ends, environment, group))
        with _polling:
            self._process.start()
        for end in ends:
            end.close()
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        with _polling:
            return self._process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        wait([self._process.sentinel], timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired("a worker", timeout or 0)
        return code

    def kill(self) -> None:
        if self.poll() is None:
            self._process.kill()


def _serve(ends: list[Connection], environment: dict[str, str], group: int) -> None:
    gc.freeze()  # or a collection would copy every page that holds an object of the server's
    os.setpgid(0, group)
    os.environ.update(environment)
    *pipes, stdout, stderr = ends
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    descriptors = [os.dup(pipe.fileno()) for pipe in pipes]
    for end in ends:
        end.close()
    worker.serve(*descriptors)

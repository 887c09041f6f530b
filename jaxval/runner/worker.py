"""What runs inside a worker process. It imports little until its environment is set."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxval.core.result import Result
    from jaxval.runner.plan import Batch
    from jaxval.runner.session import Session
    from jaxval.runner.settings import Settings
    from jaxval.targets.configuration import Configuration

NO_CASE = -1
_PR_SET_PDEATHSIG = 1


class Heartbeat(ctypes.Structure):
    """The index of the case in hand, or NO_CASE, and since when. The parent shares its memory."""

    _fields_ = (("case", ctypes.c_int64), ("since", ctypes.c_double))

    def beat(self, case: int) -> None:
        self.case, self.since = case, time.monotonic()


_heartbeat: Heartbeat
_session: "Session"
_held = contextlib.ExitStack()


def start(environment: dict[str, str], heartbeat: Heartbeat, last_words: Connection) -> None:
    global _heartbeat
    _heartbeat = heartbeat
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable(_held.enter_context(last_words).fileno(), all_threads=False)
    _lead_a_process_group()
    _die_with_parent()
    # If memory runs out, the system should take a worker and spare the run.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def open_session(switches: "Configuration", pickled_settings: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns the kernel's interfaces and a description of the environment."""
    global _session
    import cloudpickle

    from jaxval.runner.session import Session
    from jaxval.targets import configuration, module_state

    # Unpickling imports the kernel's module. It may read the switches, and it may set some that the
    # caller has changed again since.
    configuration.adopt(switches)
    settings = cloudpickle.loads(pickled_settings)
    configuration.adopt(switches)
    module_state.restore(settings.module_state or {})
    _session = Session(settings)
    _held.enter_context(_session.surroundings())
    return _session.interfaces, _session.environment | _source_digest(settings)


def run_batch(batch: "Batch", pack: bool) -> "tuple[list[Result], bool]":
    """The results, and whether the process is still usable. If not, they stop short."""
    from jaxval.runner.session import Prepared

    prepared = _session.prepare(batch) if pack and _session.packs(batch) else Prepared({})
    if _session.health.is_lost:
        return [], False
    results = list(_session.judged(batch, prepared, _heartbeat.beat))
    return results, not _session.health.is_lost


def with_session(function: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
    """What `function` returns, and whether the process is still usable."""
    return function(_session, *args), not _session.health.is_lost and _session.device.is_healthy()


def _source_digest(settings: "Settings") -> dict[str, str]:
    """For a kernel or operators that were given by name, as those of a run to resume are."""
    from jaxval.runner.sources import source_digest
    from jaxval.targets.naming import split_name

    # The recorded name may have lost a path or a value of the environment, so it is no identity.
    module, *member = split_name(settings.kernel) if isinstance(settings.kernel, str) else ("",)
    modules = list(filter(None, [module, *settings.loaded]))
    return {"kernel_source": source_digest(modules, repr(member))} if modules else {}


def _lead_a_process_group() -> None:
    """So that whatever the kernel starts can be ended with the worker, however that dies."""
    os.setpgid(0, 0)
    # Outside the terminal's own group, printing to it may stop a process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    ending = ["/bin/sh", "-c", "read _; kill -s KILL 0"]
    _held.enter_context(subprocess.Popen(ending, stdin=subprocess.PIPE))


def _die_with_parent() -> None:
    if sys.platform == "linux":
        # The kernel does it, even if a hung call never releases the interpreter.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        parent = parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

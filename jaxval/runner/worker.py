"""What runs inside a worker process. It imports little until its environment is set."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import parent_process
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxval.core.result import Result
    from jaxval.runner.plan import Batch
    from jaxval.runner.session import Session

HEARTBEAT = struct.Struct("qd")
"""The index of the case in hand, or NO_CASE, and when it was taken up."""
NO_CASE = -1
_PR_SET_PDEATHSIG = 1

_heartbeat = -1
_session: "Session"
_held = contextlib.ExitStack()


def start(environment: dict[str, str], heartbeat_path: str) -> int:
    """Returns the process id."""
    global _heartbeat
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    _die_with_parent()
    _heartbeat = os.open(heartbeat_path, os.O_WRONLY)
    return os.getpid()


def open_session(pickled_settings: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns the kernel's interfaces and a description of the environment."""
    global _session
    import cloudpickle

    from jaxval.runner.session import Session

    _session = Session(cloudpickle.loads(pickled_settings))
    _held.enter_context(_session.caching())
    return _session.interfaces, _session.environment()


def run_batch(batch: "Batch", pack: bool) -> "tuple[list[Result], bool]":
    """The results, and whether the device is still usable. If not, they stop short."""
    from jaxval.core.result import ERROR
    from jaxval.runner.session import Prepared

    _beat(NO_CASE)
    packs = pack and _session.packs(batch)
    prepared = _session.prepare(batch) if packs else Prepared({})
    if packs and len(prepared.packed) < len(batch) and not _session.device.is_healthy():
        return [], False
    results: list[Result] = []
    for result in _session.judged(batch, prepared, lambda case: _beat(len(results))):
        results.append(result)
        if result.status == ERROR and not _session.device.is_healthy():
            return results, False
    return results, True


def with_session(function: Callable[..., Any], *args: Any) -> Any:
    _beat(NO_CASE)
    return function(_session, *args)


def _beat(index: int) -> None:
    os.pwrite(_heartbeat, HEARTBEAT.pack(index, time.time()), 0)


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

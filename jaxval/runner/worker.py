"""What runs inside a worker process. It imports little until its environment is set."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxval.core.result import Result
    from jaxval.runner.plan import Batch
    from jaxval.runner.session import Session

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
    _die_with_parent()
    # If memory runs out, the system should take a worker and spare the run.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def open_session(pickled_settings: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns the kernel's interfaces and a description of the environment."""
    global _session
    import cloudpickle

    from jaxval.runner.session import Session

    _session = Session(cloudpickle.loads(pickled_settings))
    _held.enter_context(_session.surroundings())
    return _session.interfaces, _session.environment | _source_digest(_session.settings.kernel)


def run_batch(batch: "Batch", pack: bool) -> "tuple[list[Result], bool]":
    """The results, and whether the device is still usable. If not, they stop short."""
    from jaxval.core.result import ERROR
    from jaxval.runner.session import Prepared

    packs = pack and _session.packs(batch)
    prepared = _session.prepare(batch) if packs else Prepared({})
    if packs and len(prepared.packed) < len(batch) and not _session.device.is_healthy():
        return [], False
    results: list[Result] = []
    for result in _session.judged(batch, prepared, _heartbeat.beat):
        results.append(result)
        if result.status == ERROR and not _session.device.is_healthy():
            return results, False
    return results, True


def with_session(function: Callable[..., Any], *args: Any) -> tuple[Any, bool]:
    """What `function` returns, and whether the device is still usable."""
    return function(_session, *args), _session.device.is_healthy()


def _source_digest(kernel: Any) -> dict[str, str]:
    """A checksum of the file that a named kernel comes from, to tell that it has been edited."""
    from jaxval.targets.naming import load_module

    if not isinstance(kernel, str):
        return {}
    try:
        source = Path(load_module(kernel.rpartition(":")[0]).__file__).read_bytes()
    except (AttributeError, TypeError, OSError):
        return {}
    return {"kernel_source": f"{zlib.crc32(source):08x}"}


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

"""The main loop of a worker process: it makes the calls that its parent sends, one at a time.

`process.py` is the parent's side, and `pool.py` has the functions that are called. This module
imports little, so that the parent need not wait to hand over a large first call.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import struct
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from jaxval.core.errors import UsageError
from jaxval.core.progress import listening

PROGRESS = struct.Struct("qd")
"""What goes through the progress pipe: the index of a case, and any seconds of a `kernel_turn`."""
NO_CASE = -1
_FIRST_TO_BE_KILLED = "1000"
_progress_pipe: int
_case = NO_CASE


class Raised(NamedTuple):
    """The answer to a call that raised. The exception itself might not survive pickling."""

    name: str
    traceback: str
    usage_message: str | None


def serve(channel_fd: int, progress_fd: int, last_words_fd: int) -> None:
    """Answers each (function, arguments) that comes through the channel, until that is closed."""
    global _progress_pipe
    _progress_pipe, channel = progress_fd, Connection(channel_fd)
    # The parent learns of this process's death when the channel closes, so no child may hold it.
    os.register_at_fork(after_in_child=channel.close)
    for descriptor in (channel_fd, progress_fd, last_words_fd):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(last_words_fd, all_threads=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a terminal may stop a background printer
    with contextlib.suppress(OSError):  # if memory runs out, Linux should spare the parent
        Path("/proc/self/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
    # Each block of a large case restarts the clock, or the kernel would be blamed for our time.
    with contextlib.suppress(EOFError, ConnectionError), listening(lambda *_: _announce(0)):
        while True:
            channel.send_bytes(_answer(channel.recv_bytes()))


def announce_case(index: int) -> None:
    """Tells the parent which case to blame for a crash, and restarts its clock."""
    global _case
    _case = index
    _announce(0)


@contextlib.contextmanager
def kernel_turn(seconds: float, *handled: type[BaseException]) -> Iterator[None]:
    """Tells the parent that the kernel's code runs, and for how long it may.

    An exception that is not `handled` leaves the turn open, so that the kernel is blamed for it.
    """
    _announce(seconds)
    try:
        yield
    except handled:
        _announce(0)
        raise
    _announce(0)


def _announce(seconds: float) -> None:
    os.write(_progress_pipe, PROGRESS.pack(_case, seconds))


def _answer(request: bytes) -> bytes:
    global _case
    _case = NO_CASE
    try:
        function, arguments = pickle.loads(request)
        return pickle.dumps(function(*arguments))
    except BaseException as error:
        message = str(error) if isinstance(error, UsageError) else None
        return pickle.dumps(Raised(type(error).__name__, traceback.format_exc().strip(), message))

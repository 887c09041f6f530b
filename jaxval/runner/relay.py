"""Passes on what a worker prints, in such a way that it cannot spoil the lines of others."""

import contextlib
import os
import sys
import threading

_MOST_BYTES = 2**20
_DRAIN_SECONDS = 1
printing = threading.Lock()
"""Whoever holds it can write a line whole, even if both streams lead to the same place."""


class Relay:
    """Whatever is written to `descriptor` goes to standard error in whole lines, until `close`."""

    def __init__(self) -> None:
        reader, self.descriptor = os.pipe()
        self._room = _MOST_BYTES
        self._thread = threading.Thread(target=self._pass_on, args=(reader,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self.descriptor)
        self._thread.join(_DRAIN_SECONDS)  # a daemon of the kernel's may hold the pipe for ever
        with printing:
            self._room = 0

    def _pass_on(self, reader: int) -> None:
        with open(reader, "rb") as pipe:
            while line := pipe.readline(_MOST_BYTES):
                with printing, contextlib.suppress(OSError):
                    if self._room > 0:
                        self._room -= len(line)
                        rest = "" if self._room > 0 else "jaxval: further output is dropped\n"
                        text = line.decode(errors="replace").removesuffix("\n")
                        sys.stderr.write(f"{text}\n{rest}")
                        sys.stderr.flush()

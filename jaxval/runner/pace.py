"""Says how far a slow program is. Its results come only once all of its cases are judged."""

import sys
import time

from jaxval.core.case import Program

_PAUSE = 10
"""In seconds, before the first line and between lines."""


class Pace:
    def __init__(self, program: Program, cases: int) -> None:
        self._name, self._cases = f"{program.op} in {program.dtype}", cases
        self._case, self._last_time = 0, time.monotonic()

    def next_case(self) -> None:
        self._case += 1
        self._say("")

    def blocks_done(self, done: int, total: int) -> None:
        self._say(f", block {done:,} of {total:,}")

    def _say(self, detail: str) -> None:
        if time.monotonic() - self._last_time >= _PAUSE:
            self._last_time = time.monotonic()
            line = f"judging {self._name}: case {self._case} of {self._cases}{detail}"
            print(line, file=sys.stderr, flush=True)

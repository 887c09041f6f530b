"""Runs a script in this process, to see whether it fails as the kernel did."""

import contextlib
import enum
import io
import linecache
import runpy
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.core.result import ERROR
from jaxval.targets import configuration
from jaxval.targets.direct import no_skipping


class Outcome(enum.Enum):
    FAILS_ALIKE = enum.auto()
    FAILS_OTHERWISE = enum.auto()
    PASSES = enum.auto()


def outcome_of(text: str, saved: SavedCase) -> Outcome:
    printed, result = io.StringIO(), saved.result
    with _as_script(text) as path, contextlib.redirect_stdout(printed), np.errstate(all="ignore"):
        try:
            configuration.adopt(saved.configuration)
            with no_skipping():
                main = runpy.run_path(path, run_name="reproducer")["main"]
        except (Exception, SystemExit):
            return Outcome.FAILS_OTHERWISE
        try:
            with no_skipping():
                if main():
                    return Outcome.PASSES
            is_alike = result.status != ERROR
            if result.mismatch:  # as many elements must be wrong as were before
                count = f"\n{result.mismatch.wrong} of {result.mismatch.size} "
                is_alike = count in f"\n{printed.getvalue()}"
        except SystemExit:  # a check other than that of the values
            is_alike = not result.mismatch
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            is_alike = result.status == ERROR and result.reason in kinds
    return Outcome.FAILS_ALIKE if is_alike else Outcome.FAILS_OTHERWISE


@contextlib.contextmanager
def _as_script(text: str) -> Iterator[str]:
    """The path of a file that holds `text`. What a script changes is put back afterwards."""
    arguments, places, switches = sys.argv, list(sys.path), configuration.current()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reproducer.py")
        path.write_text(text, "utf-8")
        sys.argv = [str(path)]
        try:
            yield str(path)
        finally:
            sys.argv, sys.path[:] = arguments, places
            configuration.adopt(switches)
            for name in [name for name in [*sys.modules] if name.startswith("<copy of ")]:
                del sys.modules[name]
                linecache.cache.pop(name, None)

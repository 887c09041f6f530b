"""Picks the most self-contained reproducer that really shows the failure."""

import contextlib
import enum
import io
import linecache
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.core.handovers import REPEATS
from jaxval.core.result import ERROR
from jaxval.reproducer.kernels import KernelSource, by_name, copied, exported, spelled
from jaxval.reproducer.script import fits, recorded_script, script_text
from jaxval.targets import configuration
from jaxval.targets.direct import Target, no_skipping

Way = Callable[[Target, SavedCase], KernelSource]
# The shapes of a model's layer are not shrunk, so its script may have to be larger.
_MOST_ELEMENTS_OF_A_LAYER = 2**23


class _Outcome(enum.Enum):
    FAILS_ALIKE = enum.auto()
    FAILS_OTHERWISE = enum.auto()
    PASSES = enum.auto()


def tested_script(target: Target, saved: SavedCase) -> str:
    """For a process that may call the kernel. Empty if there is no way to write one."""
    if getattr(target.kernel, "spelling", None):
        return _spelled_script(target, saved, may_call=True)
    if not fits(target.operator, saved):
        return ""
    if saved.result.handover and saved.result.handover.kind in REPEATS:
        return recorded_script(target.operator, saved)
    ways: list[Way] = [exported, by_name] if target.interface.own else [copied, by_name, exported]
    while ways:
        way = ways.pop(0)
        if not (source := _source(way, target, saved)):
            continue
        text = script_text(target.operator, saved, source, target.device)
        # Importing the kernel again would prove nothing: it is the same object.
        outcome = _Outcome.FAILS_ALIKE if way is by_name else _outcome_of(text, saved)
        if outcome is _Outcome.FAILS_ALIKE and source.is_public:
            return text
        if outcome is _Outcome.PASSES and way is copied:
            ways.remove(by_name)  # the fault is in state that a fresh import would lack too
    return recorded_script(target.operator, saved)


def untested_script(target: Target, saved: SavedCase) -> str:
    """For a process that must not call the kernel, and may know it only by name."""
    if getattr(target.kernel, "spelling", None):
        return _spelled_script(target, saved, may_call=False)
    if not fits(target.operator, saved):
        return ""
    ways: list[Way] = [exported, by_name] if target.interface.own else [by_name]
    if callable(target.kernel):
        ways.append(copied)
    for way in ways:
        if (source := _source(way, target, saved)) and source.is_public:
            source = replace(source, is_doubtful=way is copied)
            return script_text(target.operator, saved, source, target.device)
    return ""


def _spelled_script(target: Target, saved: SavedCase, may_call: bool) -> str:
    if not fits(target.operator, saved, _MOST_ELEMENTS_OF_A_LAYER):
        return ""

    def text(is_recorded: bool) -> str:
        source = spelled(target, saved, is_recorded)
        return script_text(target.operator, saved, source, target.device)

    if target.kernel.spelling.is_standalone:  # type: ignore[attr-defined]
        calling = text(is_recorded=False)
        if not may_call or _outcome_of(calling, saved) is _Outcome.FAILS_ALIKE:
            return calling
    return text(is_recorded=True)


def _source(way: Way, target: Target, saved: SavedCase) -> KernelSource | None:
    # A kernel may hold any object at all, and the next way may still work.
    with contextlib.suppress(Exception):
        return way(target, saved)
    return None


def _outcome_of(text: str, saved: SavedCase) -> _Outcome:
    """Runs a script in this process, to see whether it fails as the kernel did."""
    printed, result = io.StringIO(), saved.result
    with _as_script(text) as path, contextlib.redirect_stdout(printed), np.errstate(all="ignore"):
        try:
            configuration.adopt(saved.configuration)
            with no_skipping():
                main = runpy.run_path(path, run_name="reproducer")["main"]
        except (Exception, SystemExit):
            return _Outcome.FAILS_OTHERWISE
        try:
            with no_skipping():
                if main():
                    return _Outcome.PASSES
            is_alike = result.status != ERROR
            # As many elements must be wrong as before. The second judge's count depends on blocks.
            if result.mismatch and not result.is_statistical:
                count = f"\n{result.mismatch.wrong} of {result.mismatch.size} "
                is_alike = count in f"\n{printed.getvalue()}"
        except SystemExit:  # a check other than that of the values
            is_alike = not result.mismatch
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            is_alike = result.status == ERROR and result.reason in kinds
    return _Outcome.FAILS_ALIKE if is_alike else _Outcome.FAILS_OTHERWISE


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

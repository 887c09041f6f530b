"""Picks the most self-contained reproducer that really shows the failure."""

import contextlib
import io
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.core.result import ERROR
from jaxval.reproducer import kernels
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.script import fits, recorded_script, script_text
from jaxval.targets.device import describe_environment
from jaxval.targets.direct import Target

Way = Callable[[Target, SavedCase], KernelSource]


def tested_script(target: Target, saved: SavedCase) -> str:
    """For a process that may call the kernel. Empty if the case is too large for a script."""
    if not fits(target.operator, saved):
        return ""
    fallbacks: list[Way] = [kernels.by_name, kernels.exported]
    for way in (kernels.embedded, *(fallbacks[::-1] if target.interface.own else fallbacks)):
        text = _written(way, target, saved)
        # Importing the kernel again would prove nothing: it is the same object.
        if text and (way is kernels.by_name or _fails_alike(text, saved)):
            return text
    return recorded_script(target.operator, saved)


def untested_script(target: Target, saved: SavedCase) -> str:
    """For a process that must not call the kernel, and may know it only by name."""
    if not fits(target.operator, saved):
        return ""
    ways: list[Way] = [kernels.exported] if target.interface.own else []
    ways += [kernels.by_name, *[kernels.embedded] * callable(target.kernel)]
    return next(filter(None, (_written(way, target, saved) for way in ways)), "")


def _written(way: Way, target: Target, saved: SavedCase) -> str:
    try:
        source = way(target, saved)
    except Exception:  # a kernel may hold any object at all, and the next way may still work
        return ""
    device, environment = target.device, describe_environment(target.device)
    facts = [f"{name} {version}" for name, version in environment["versions"].items()]
    facts += [f"{name}={value}" for name, value in environment["flags"].items()]
    setting = f"{device.name}\n{', '.join(facts)}"
    return script_text(target.operator, saved, source, device.platform, setting)


def _fails_alike(text: str, saved: SavedCase) -> bool:
    """Runs the script. A copy that lacks some of the kernel's state fails otherwise, or not."""
    printed, result = io.StringIO(), saved.result
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reproducer.py")
        path.write_text(text, "utf-8")
        arguments, sys.argv = sys.argv, [str(path)]
        try:
            with contextlib.redirect_stdout(printed), np.errstate(all="ignore"):
                runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            count = f"{result.mismatch.wrong} of " if result.mismatch else ""
            return bool(stop.code) and count in printed.getvalue()
        except Exception as error:
            return result.status == ERROR and type(error).__name__ == result.reason
        finally:
            sys.argv = arguments
    return False

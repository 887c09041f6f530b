"""Chooses the library that screens large cases, if any is faster than the host."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable

import numpy as np

from jaxval.core.accelerator import Accelerator, Screener
from jaxval.core.errors import choose
from jaxval.targets.device import find_device

VARIABLE = "JAXVAL_SCREEN"
_LIBRARIES = ("torch", "jax")
_TILES = {"gpu": 2**24, "cpu": 2**18}
# In elements of work: a case that repays loading a library.
LEAST_WORK, _LEAST_TO_IMPORT = 2**24, 2**28
_TIMED_SIZE = 1024


def screeners_for(platform: str, kernel_library: str) -> Callable[[float], Screener | None]:
    """From the work of a case to what screens it. Nothing is loaded until a case needs it."""
    wanted = choose(
        VARIABLE, os.environ.get(VARIABLE, "auto").lower(), ("auto", "off", *_LIBRARIES)
    )

    def screener(work: float) -> Screener | None:
        if wanted in _LIBRARIES:
            return opened(wanted, platform)
        if wanted == "off" or platform != "gpu" or work < LEAST_WORK:
            return None
        may_load = "torch" in sys.modules or work >= _LEAST_TO_IMPORT
        # PyTorch has nothing to compile. JAX would take most of the GPU from a kernel of another.
        found = _if_fast("torch") if may_load else None
        found = found or (_if_fast("jax") if kernel_library == "jax" else None)
        return found if found and work >= found.least_work else None

    return screener


@functools.cache
def opened(library: str, platform: str | None) -> Screener:
    device = find_device(platform, library)
    if library == "torch":
        from jaxval.targets.screeners.in_torch import InTorch

        return InTorch(device.handle, _TILES[device.platform])
    from jaxval.targets.screeners.in_jax import InJax

    return InJax(device.handle, _TILES[device.platform])


@functools.cache
def _if_fast(library: str) -> Screener | None:
    """None if the library has no GPU, or if the host multiplies faster in float64."""
    with contextlib.suppress(Exception):
        screener, matrix = opened(library, "gpu"), np.ones((_TIMED_SIZE, _TIMED_SIZE))
        with Accelerator.opened(screener, 0) as accelerator:
            return screener if _seconds(accelerator.put(matrix)) < _seconds(matrix) else None
    return None


def _seconds(matrix: np.ndarray) -> float:
    np.max(matrix @ matrix)  # the first call loads or compiles
    started = time.perf_counter()
    np.max(matrix @ matrix)
    return time.perf_counter() - started

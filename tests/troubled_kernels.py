"""NumPy kernels for `abs` that misbehave on one case, and the means to choose that case."""

import ctypes
import itertools
import os
import signal
import time
import zlib
from pathlib import Path

import numpy as np

# They fill three batches.
_OF_X = (
    *((size,) for size in (1, 2, 7, 16, 33, 64, 259, 1031, 4099, 131075)),
    *((rows, 5) for rows in (1, 3, 8, 17, 65)),
    *((513, 2), (2, 3, 4), (2, 3, 5, 7), (2, 1, 3, 2, 3)),
)
SHAPES = tuple((shape,) for shape in _OF_X)
SELECTION = (
    *("--op", "abs", "--dtype", "float32"),
    *(f"--shape={'x'.join(map(str, shape))}" for shape in _OF_X),
)


def right(x):
    return np.abs(x)


def wrong(x):
    """Wrong on vectors of over 1000 elements."""
    return np.abs(x) + np.float32(x.ndim == 1 and x.size > 1000)


def _hoard():
    held = []
    for _ in range(100):
        held.append(np.ones(2**21))
        time.sleep(0.02)
    time.sleep(600)


def _wait_for_gate():
    """Says where it is, then hangs in C code while a file is there."""
    gate = Path(os.environ["GATE"])
    if gate.exists():
        gate.with_suffix(".reached").write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(600)


def _poison():
    """As after an illegal access on a GPU, the device and every later call are lost."""
    from jaxval.targets.device import Device

    Device.is_healthy = lambda self: False
    globals()["wrong"] = lambda x: _raise(RuntimeError("illegal access"))


def _raise(error):
    raise error


TROUBLES = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(3),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: ctypes.PyDLL(None).sleep(600),
    "hoard": _hoard,
    "refused": lambda: np.empty(2**60, np.uint8),
    "interrupt": lambda: _raise(KeyboardInterrupt),
    "poison": _poison,
    "gate": _wait_for_gate,
}


def checksum(x):
    return str(zlib.crc32(np.asarray(x).tobytes()))


def troubled(x):
    """`wrong`, but for the inputs that TROUBLE lists, as `checksum=trouble` words."""
    chosen = dict(word.split("=") for word in os.environ.get("TROUBLE", "").split())
    if checksum(x) in chosen:
        TROUBLES[chosen[checksum(x)]]()
    return wrong(x)


def victims(*troubles):
    """Cases that `wrong` passes, from the middle of the run on, and TROUBLE's value for them."""
    from jaxval import catalog
    from jaxval.cases.generate import make_call
    from jaxval.runner.plan import make_plan
    from jaxval.runner.session import kernel_interfaces
    from jaxval.runner.settings import Settings

    settings = Settings(ops=("abs",), kernel=troubled, dtypes=("float32",), shapes=SHAPES)
    cases = list(make_plan(settings, kernel_interfaces(settings)).cases())
    inputs = [make_call(catalog.lookup("abs"), case).inputs[0] for case in cases]
    sums = list(map(checksum, inputs))
    fitting = (
        i
        for i in range(len(cases) // 2, len(cases))
        if 30 < inputs[i].size <= 1000 and sums.count(sums[i]) == 1
    )
    chosen = list(itertools.islice(fitting, len(troubles)))
    words = [f"{sums[i]}={trouble}" for i, trouble in zip(chosen, troubles, strict=True)]
    return [cases[i].id for i in chosen], " ".join(words)

"""The corpus's two lists, and how a kernel gets onto them."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Entry:
    """Run as `jaxval.check(e.op, e.kernel, dtypes=[e.dtype], arrays=e.arrays, **e.pins)`."""

    name: str
    op: str
    dtype: str
    kernel: Callable = field(repr=False)
    arrays: str = "numpy"
    pins: dict = field(default_factory=dict, hash=False)
    kind: str = ""


FAULTY = []
RIGHT = []


@dataclass(frozen=True)
class Registrar:
    """Lists kernels of one operator. A kernel is a function or a `Kernel` subclass."""

    op: str
    arrays: str = "numpy"

    def add_faulty(self, kind, dtype, name, kernel, /, **pins):
        FAULTY.append(self._entry(dtype, name, kernel, pins, kind))

    def add_right(self, dtype, name, kernel, /, **pins):
        RIGHT.append(self._entry(dtype, name, kernel, pins))

    def faulty(self, kind, dtype, /, **pins):
        return _decorator(functools.partial(self.add_faulty, kind, dtype, **pins))

    def right(self, dtype, /, **pins):
        return _decorator(functools.partial(self.add_right, dtype, **pins))

    def _entry(self, dtype, name, kernel, pins, kind=""):
        full_name = f"{self.op}-{dtype}-{self.arrays}-{name}"
        return Entry(full_name, self.op, dtype, _as_function(kernel), self.arrays, pins, kind)


def _decorator(add):
    def add_under_its_own_name(kernel):
        add(re.sub(r"(?<!^)(?=[A-Z])", "_", kernel.__name__).lower(), kernel)
        return kernel

    return add_under_its_own_name


def _as_function(kernel):
    def function(*arrays, **attributes):
        with np.errstate(all="ignore"):
            result = kernel(*arrays, **attributes)
            return result.run() if inspect.isclass(kernel) else result

    # The signature decides which attributes the kernel is asked for.
    function.__signature__ = inspect.signature(kernel)
    return function

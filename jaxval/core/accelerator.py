"""A device on which large cases are screened. It decides nothing: NumPy has the last word."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from jaxval.core import resident
from jaxval.core.call import Shape


class ScreenError(Exception):
    """The device cannot be relied on for this case, so the host judges all of it."""


class Screener(resident.Library, Protocol):
    name: str
    least_work: float
    """In elements. On less than that, the host is as fast."""
    tile: int
    """The size of tensor on which a step runs fastest."""

    def free_bytes(self) -> int: ...
    def in_use(self) -> contextlib.AbstractContextManager[object]:
        """Afterwards, the memory is free for the kernel again."""


class Accelerator:
    """A `screener`, for as long as it works on one case. `seed` picks what NumPy audits."""

    def __init__(self, screener: Screener, seed: int) -> None:
        self.tile, self.free_bytes = screener.tile, screener.free_bytes()
        self._screener, self._seed = screener, seed
        self._kept: dict[int, tuple[np.ndarray, Any]] = {}

    @classmethod
    @contextlib.contextmanager
    def opened(cls, screener: Screener, seed: int) -> Iterator["Accelerator"]:
        with screener.in_use():
            accelerator = cls(screener, seed)
            try:
                yield accelerator
            finally:
                accelerator._kept.clear()

    def fits(self, estimate: float) -> bool:
        """Beside all that it holds by now."""
        return estimate <= self._screener.free_bytes()

    def put(self, x: Any) -> Any:
        """A scalar stays on the host."""
        is_due = isinstance(x, np.ndarray) and x.ndim and x.size
        return resident.put(x, self._screener) if is_due else x

    def kept(self, array: np.ndarray) -> Any:
        """As `put`, but an array travels only once."""
        if id(array) not in self._kept:
            self._kept[id(array)] = array, self.put(array)
        return self._kept[id(array)][1]

    def random_position(self, key: int, shape: Shape) -> Shape:
        """The same for the same `key`."""
        rng = np.random.default_rng([self._seed, abs(key)])
        return tuple(int(rng.integers(max(size, 1))) for size in shape)

"""A request for one input tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxval.core.call import Shape


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator
    shape: Shape
    dtype: str
    terms: int = 1
    """How many elements go into one output."""
    factors: int = 1
    """How many of them are multiplied in one term."""
    axes: tuple[int, ...] = ()
    """The axes that are reduced whole."""
    span: tuple[float, float] = (-8.0, 8.0)
    """The values over which the operator does something of interest."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def signs(self) -> np.ndarray:
        return self.rng.integers(0, 2, self.shape, np.int8) * 2.0 - 1.0

    def scattered(self, per_output: float) -> np.ndarray:
        """Flat positions, about `per_output` among each output's terms, and at least one."""
        count = min(per_output / self.terms, 0.5) * self.size
        return self.rng.integers(0, self.size, max(round(count), 1))

    def planted(self, base: np.ndarray, values: Any, per_output: float) -> np.ndarray:
        """`base` with `values` strewn in, each at least once if there is room."""
        at = self.scattered(per_output)
        base.flat[at] = np.resize(self.rng.permutation(values), len(at))
        return base

    def balanced(self, values: np.ndarray, remainder: int) -> np.ndarray:
        """Integers like `values`, whose sums over `axes` cancel to within ±`remainder`."""
        last = range(-len(self.axes), 0)
        moved = np.moveaxis(values, self.axes, last)
        rows = moved.reshape(-1, self.terms).copy()
        half = self.terms // 2
        rows[:, half : 2 * half] = -rows[:, :half]
        rows[:, 2 * half :] = 0
        extra = self.rng.integers(1, remainder + 1, (len(rows), 1))
        rows += self.rng.choice([-1, 1], (len(rows), 1)) * (np.arange(self.terms) < extra)
        return np.moveaxis(self.rng.permuted(rows, axis=1).reshape(moved.shape), last, self.axes)

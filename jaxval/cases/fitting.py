"""Quantizations for an output, fitted to the results so that those span the codes."""

import functools
from dataclasses import dataclass

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.core.quantized import QuantInfo

# Far inside float32's normal range, so that a kernel can take the ratio of two scales.
_SCALE_LIMITS = (2.0**-100, 2.0**100)
_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class Fit:
    """The request for an output's quantization."""

    results: np.ndarray
    """The finite results, as real values. Not all of them are zero."""
    given: QuantInfo
    """The quantization of the input."""
    draw: Draw
    """It has the dtype of the output."""

    def scale(self, stretch: float | None = None) -> float:
        """The scale under which the codes cover `stretch` times the range of the results.

        By default they cover all of it, with up to 40% to spare.
        """
        (bottom, top), (low, high) = self._range, self.draw.type.integer_range
        stretch = stretch or 2 ** self.draw.rng.uniform(0.05, 0.5)
        return float(np.clip((top - bottom) * stretch / (high - low), *_SCALE_LIMITS))

    def centered(self, scale: float) -> QuantInfo:
        """`scale`, with a zero point that puts the results within 3 of the middle of the codes."""
        (bottom, top), (low, high) = self._range, self.draw.type.integer_range
        zero = round((low + high) / 2 - (top + bottom) / 2 / scale + self.draw.rng.uniform(-3, 3))
        return QuantInfo(scale, min(max(zero, low), high))

    def spanning(self) -> QuantInfo:
        return self.centered(self.scale())

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        # A few huge results must not squeeze all the others into one code, so the range ends
        # at 8 times the 90th percentile.
        sample = np.sort(np.abs(self.results[:: self.results.size // _SAMPLE_SIZE + 1]))
        reach = 8 * sample[len(sample) * 9 // 10] or np.inf
        return max(min(self.results.min(), 0), -reach), min(max(self.results.max(), 0), reach)

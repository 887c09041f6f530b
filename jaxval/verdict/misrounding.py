"""Wrong ways to round or saturate, each as the enclosure that a kernel with it would fit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import FloatGrid, grid_of
from jaxval.core.call import OutputSpec
from jaxval.core.dtypes import FLOAT16, FLOAT32, element_type
from jaxval.verdict.comparison import Rounding

# In codes: the kernel's own arithmetic may put a value this close to a whole code on either side.
_NUDGE = 1e-3
# A gate multiplies its error by an input of up to about 16, beyond which it saturates.
_ROUNDINGS_OF_AN_APPROXIMATION = 32


def truncated(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    grid = grid_of(spec.storage)
    if not isinstance(grid, FloatGrid):
        return enclosure
    largest = grid.format.max

    def cut(x: np.ndarray) -> np.ndarray:
        toward_zero = np.trunc(x / grid.spacing(x)) * grid.spacing(x)
        return np.where(np.isfinite(x), np.clip(toward_zero, -largest, largest), x)

    beyond = np.abs(enclosure.value) > largest
    nearer_zero = replace(enclosure, low=cut(enclosure.low), high=cut(enclosure.high))
    return nearer_zero.also(enclosure.low, enclosure.high, beyond)


def clamped(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    element = element_type(spec.dtype)
    largest = element.highest if element.is_float else np.inf
    for low, high, where in enclosure.spans:
        enclosure = enclosure.also(largest, largest, where & (high > largest))
        enclosure = enclosure.also(-largest, -largest, where & (low < -largest))
    return enclosure


def flushed_float16(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    may_be_subnormal = (enclosure.low < FLOAT16.tiny) & (enclosure.high > -FLOAT16.tiny)
    return enclosure.also(0.0, 0.0, may_be_subnormal)


def approximated(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    """A rational approximation errs by a few roundings of 1, however small its result is."""
    error = _ROUNDINGS_OF_AN_APPROXIMATION * FLOAT32.unit
    return enclosure.widened(lambda end: error * np.maximum(np.abs(end), 1))


def _code_truncation(whole: Callable[[np.ndarray], np.ndarray], about_zero_point: bool) -> Rounding:
    def rounding(codes: Enclosure, spec: OutputSpec) -> Enclosure:
        origin = spec.affine.zero_point if about_zero_point else 0
        low, high = (whole(codes.value - origin + nudge) + origin for nudge in (-_NUDGE, _NUDGE))
        nan = np.isnan(codes.value)
        return replace(codes, low=np.where(nan, -np.inf, low), high=np.where(nan, np.inf, high))

    return rounding


CODE_TRUNCATIONS = [
    _code_truncation(np.floor, about_zero_point=False),
    _code_truncation(np.trunc, about_zero_point=True),
    _code_truncation(np.trunc, about_zero_point=False),
]


def wrapped(codes: Enclosure, spec: OutputSpec) -> Enclosure:
    element, result = element_type(spec.dtype), codes
    period = 2**element.bits
    for end in (codes.low, codes.high):
        turns = period * np.floor((end - element.lowest + 0.5) / period)
        result = result.also(codes.low - turns, codes.high - turns, np.isfinite(end))
    return result

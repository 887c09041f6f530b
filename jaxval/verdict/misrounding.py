"""Wrong ways to round or saturate, each as the enclosure that a kernel with it would fit."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import FloatGrid, grid_of
from jaxval.core.call import OutputSpec
from jaxval.core.dtypes import FORMATS
from jaxval.verdict.examine import Rounding


def truncated(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    grid = grid_of(spec.storage)
    if not isinstance(grid, FloatGrid):
        return enclosure
    largest = grid.format.max

    def cut(x: np.ndarray) -> np.ndarray:
        return np.where(
            np.isfinite(x),
            np.clip(np.trunc(x / grid.spacing(x)) * grid.spacing(x), -largest, largest),
            x,
        )

    beyond = np.abs(enclosure.value) > largest
    nearer_zero = replace(enclosure, low=cut(enclosure.low), high=cut(enclosure.high))
    return nearer_zero.also(enclosure.low, enclosure.high, beyond)


def clamped(enclosure: Enclosure, spec: OutputSpec) -> Enclosure:
    largest = FORMATS[spec.dtype].max if spec.dtype in FORMATS else np.inf
    for low, high, where in enclosure.spans:
        enclosure = enclosure.also(largest, largest, where & (high > largest))
        enclosure = enclosure.also(-largest, -largest, where & (low < -largest))
    return enclosure


def _code_truncation(whole: Any, about_zero_point: bool) -> Rounding:
    def rounding(codes: Enclosure, spec: OutputSpec) -> Enclosure:
        origin = spec.affine.zero_point if about_zero_point else 0
        low, high = (whole(codes.value - origin + nudge) + origin for nudge in (-1e-3, 1e-3))
        nan = np.isnan(codes.value)
        return replace(codes, low=np.where(nan, -np.inf, low), high=np.where(nan, np.inf, high))

    return rounding


CODE_TRUNCATIONS = (
    _code_truncation(np.floor, False),
    _code_truncation(np.trunc, True),
    _code_truncation(np.trunc, False),
)


def wrapped(codes: Enclosure, spec: OutputSpec) -> Enclosure:
    lowest = np.iinfo(spec.storage).min
    result = codes
    for end in (codes.low, codes.high):
        turns = 256 * np.floor((end - lowest + 0.5) / 256)
        result = result.also(codes.low - turns, codes.high - turns, np.isfinite(end))
    return result

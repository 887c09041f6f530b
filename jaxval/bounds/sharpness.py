"""Whether a bound is narrow enough to tell an output from nonsense. No kernel's result counts.

docs/verdicts.md gives the reasons for these figures.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array, FloatGrid, grid_of
from jaxval.core.call import OutputSpec, Shape
from jaxval.core.result import CLOSE, FLAT, SHARP, TIGHT, WIDE, Grade

# The widest bounds, as shares of an output's spread or of its value, that earn each mark.
_SHARP_OF_SPREAD, _FLAT_OF_VALUE = 1 / 4, 1 / 8
_CLOSE_OF_SPREAD, _CLOSE_OF_VALUE = 1, 1 / 4
_ELEMENTS_REQUIRED, _REQUIRED_IF_POOLED = 9 / 10, 1 / 2
_SAMPLE = 1024
# A bound of a few roundings is as narrow as any can be. float32 may take a few hundred.
_ROUNDINGS, _LEAST_FLOOR, _MOST_FLOOR = 8, 2.0**-16, 2.0**-5
# Less than this share of a value is the reference's own rounding.
_NOISE = 2.0**-40
# A value past this stands for an infinity, and says nothing of the size of the others.
_MASK = 2.0**64
CANCELLED = 2.0**-16
"""A value below this share of its own bound is zero but for the reference's rounding."""
_GOLDEN = (math.sqrt(5) - 1) / 2
_FRACTIONS = np.arange(_SAMPLE) * _GOLDEN % 1


class Sample(NamedTuple):
    """The exact values of some elements, and how far from each a result may lie."""

    value: Array
    reach: Array
    is_pooled: bool = False
    """Whether the elements are judged together, as the second judge does."""

    def where(self, mask: Array) -> "Sample":
        return Sample(self.value[mask], self.reach[mask], self.is_pooled)

    @staticmethod
    def joined(parts: Sequence["Sample"]) -> "Sample":
        values, reaches, are_pooled = zip(*parts)
        return Sample(np.concatenate(values), np.concatenate(reaches), all(are_pooled))

    def are_most(self, chosen: Array) -> bool:
        share = _REQUIRED_IF_POOLED if self.is_pooled else _ELEMENTS_REQUIRED
        return np.count_nonzero(chosen) >= share * chosen.size


def picked(array: Array, shape: Shape, at: Array) -> Array:
    """The elements at the flat positions `at`, which is None for all, on the host."""
    whole = array if np.shape(array) == shape else np.broadcast_to(array, shape)
    return np.asarray(np.ravel(whole) if at is None else whole.flat[at])


def spaced(size: int, count: int, shift: float = 0.0) -> Array:
    """Positions that fall evenly on every axis, whatever its length. None if that is all."""
    return None if size <= count else ((_FRACTIONS[:count] + shift) % 1 * size).astype(np.intp)


def sample_positions(
    value: Array, shape: Shape, spec: OutputSpec, shift: float, is_exact: bool = False
) -> Array:
    """For a block of `shape` with that exact `value`. Each block needs a `shift` of its own."""
    size = math.prod(shape)
    count = math.ceil(_SAMPLE * size / max(math.prod(spec.shape), 1))
    at = spaced(size, count, shift)
    if at is None or is_exact or np.count_nonzero(picked(value, shape, at)) >= count / 8:
        return at
    # In a sparse output, the few elements that say anything must not be missed.
    nonzero = np.flatnonzero(np.broadcast_to(value, shape))
    return np.append(at, picked(nonzero, nonzero.shape, spaced(nonzero.size, count, shift)))


def sampled(enclosure: Enclosure, shape: Shape, spec: OutputSpec, shift: float = 0.0) -> Sample:
    """Its share of the sample of an output, for a block of `shape`.

    The enclosure's other spans do not count. They are what the operator itself leaves open. But
    where they allow NaN in place of every number, a kernel that returns only NaN would pass.
    """
    at = sample_positions(enclosure.value, shape, spec, shift, enclosure.is_exact)
    value = picked(enclosure.value, shape, at)
    nan_spans = (np.isnan(span.low) & span.where for span in enclosure.spans[1:])
    if any(picked(may_be_nan, shape, at).all() for may_be_nan in nan_spans):
        return Sample(value, np.full(value.shape, np.inf))
    if enclosure.is_exact:
        return Sample(value, np.zeros(value.shape))
    low, high = (picked(end, shape, at) for end in (enclosure.low, enclosure.high))
    if spec.qinfo:
        value, low, high = map(grid_of(spec.storage).limit, (value, low, high))
    reach = np.maximum(high - value, value - low)
    return Sample(value, np.where(np.isnan(reach), np.inf, reach))


def graded(samples: Sequence[Sample], specs: Sequence[OutputSpec]) -> list[Grade]:
    """A grade for each output of one case, under the output's name."""
    finite = [each.where(np.isfinite(each.value)) for each in samples]
    magnitudes = (np.abs(each.value) for each in finite)
    sizes = [each.max(initial=0, where=each < _MASK) for each in magnitudes]
    return [
        Grade(spec.name, TIGHT) if _is_void(sample, max(sizes)) else _grade(sample, spec)
        for sample, spec in zip(finite, specs)
    ]


def resolution(sample: Sample, spec: OutputSpec) -> float:
    """The share of its value by which a typical element must be off to fail, or 0 for any."""
    value, grid = sample.value, grid_of(spec.storage)
    size = np.abs(value - np.mean(spec.qinfo.zero_point) if spec.qinfo else value)
    counts = np.isfinite(value) & (size > 0)
    is_whole = not (spec.qinfo or isinstance(grid, FloatGrid))
    if not counts.any() or (is_whole and not sample.reach.any()):
        return 0.0
    reach = sample.reach + grid.spacing(value) / 2
    if sample.is_pooled and np.isfinite(reach[counts]).all():
        return float(np.linalg.norm(reach[counts]) / np.linalg.norm(size[counts]))
    return float(_middle((reach / size)[counts]))


def _is_void(sample: Sample, largest: float) -> bool:
    """Whether it is empty, or zero by cancellation as the gradient of a bias before a norm is.

    Such an output has no spread to hold its bound against.
    """
    if not sample.value.size:
        return True
    size = np.abs(sample.value).max()
    return bool(size < _NOISE * largest and size < CANCELLED * _middle(sample.reach))


def _grade(sample: Sample, spec: OutputSpec) -> Grade:
    (value, reach, _), grid = sample, grid_of(spec.storage)
    size = np.abs(value - np.mean(spec.qinfo.zero_point) if spec.qinfo else value)
    rounding = grid.spacing(value) / 2
    is_tight = reach <= rounding
    if isinstance(grid, FloatGrid):
        floor = min(max(_ROUNDINGS * grid.format.unit, _LEAST_FLOOR), _MOST_FLOOR)
        is_tight |= reach <= floor * size
    distance = np.abs(value - _middle(value))
    # Values that round to one number have no spread, as where an activation saturates.
    varies = distance > rounding
    low, high = np.max(value - reach - rounding), np.min(value + reach + rounding)
    allowed = float(low), float(high)
    if not varies.any():
        for mark, share in ((TIGHT, 0), (FLAT, _FLAT_OF_VALUE), (CLOSE, _CLOSE_OF_VALUE)):
            if sample.are_most(is_tight | (reach <= share * size)):
                return Grade(spec.name, mark, allowed)
        return Grade(spec.name, WIDE)
    spread = np.maximum(distance, _middle(distance[varies]))
    is_sharp = reach <= _SHARP_OF_SPREAD * spread
    # Elements that hold the usual value, such as masked zeros, must not outvote the others.
    counted = varies | ~(is_sharp | is_tight)
    if sample.are_most((is_sharp | is_tight)[counted]):
        is_telling = is_sharp[counted].mean() >= 1 / 2
        return Grade(spec.name, SHARP) if is_telling else Grade(spec.name, TIGHT, allowed)
    is_close = is_tight | (reach <= np.maximum(_CLOSE_OF_SPREAD * spread, _CLOSE_OF_VALUE * size))
    return (
        Grade(spec.name, CLOSE, allowed)
        if sample.are_most(is_close[counted])
        else Grade(spec.name, WIDE)
    )


def _middle(values: Array) -> float:
    """The median, or for an even count the element just above it."""
    return np.partition(values, values.size // 2)[values.size // 2]

"""Samples of an image at positions that a kernel works out in float32."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds.budgets import STEPS, roundings
from jaxval.bounds.enclosure import Enclosure, around, exactly
from jaxval.bounds.grid import Array, binade
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.reference.arrays import along
from jaxval.reference.resampling import Samples, interpolate, pick

BLENDING_ROUNDINGS = STEPS["blending"].amount


def position_error(samples: Samples) -> Array:
    """Zero where the step is a power of two, since every operation is then exact."""
    positions, step = samples.positions, samples.step
    if step == binade(step) and len(positions) < 2 ** (FLOAT32.precision - 2):
        return np.zeros_like(positions)
    offset = 0.5 * (positions[0] != 0)
    return roundings("position") * (np.abs(positions) + offset)


def enclose_nearest(
    x: Array, grid: Sequence[Samples], rounded: Callable[[Array], Array]
) -> Enclosure:
    """The element at the `rounded` position, or a neighbour within the position's error."""
    enclosure = exactly(pick(x, grid, [rounded(each.positions) for each in grid]), signed_zero=True)
    choices = [
        np.unique(
            [rounded(each.positions + side * position_error(each)) for side in (-1, 1)], axis=0
        )
        for each in grid
    ]
    if all(len(cells) == 1 for cells in choices):
        return enclosure
    for cells in itertools.product(*choices):
        other = pick(x, grid, cells)
        enclosure = enclosure.also(
            other, other, other.view(np.int64) != enclosure.value.view(np.int64)
        )
    return enclosure


def enclose_bilinear(
    x: Ball, grid: Sequence[Samples], format: FloatFormat, model: Model
) -> Enclosure:
    is_finite = np.isfinite(x.value)
    finite = np.where(is_finite, x.value, 0.0)
    low, high = _nearby(np.minimum, finite, grid), _nearby(np.maximum, finite, grid)
    shift = sum(along(each.axis, position_error(each), finite.ndim) for each in grid)
    peak = np.maximum(-low, high)
    radius = shift * (high - low) + BLENDING_ROUNDINGS * format.unit * peak
    radius += BLENDING_ROUNDINGS * model.underflow(format) * (peak > 0)
    if x.radius is not None:
        radius += _nearby(np.maximum, x.radius, grid)
    enclosure = around(interpolate(finite, grid), radius)
    if not is_finite.all():
        enclosure = _with_non_finite(enclosure, x.value, grid, shift)
    # Cells may be subtracted before they are weighted, and four of equal weight added up.
    overflows = 4 * (peak + radius) >= format.max
    return (
        enclosure.also(np.inf, np.inf, overflows)
        .also(-np.inf, -np.inf, overflows)
        .also_nan(overflows)
    )


def _with_non_finite(
    finite: Enclosure, x: Array, grid: Sequence[Samples], shift: Array
) -> Enclosure:
    """A cell that is not finite may be skipped if it weighs nothing, or spoil the sum as NaN."""
    value, is_special = interpolate(x, grid), ~np.isfinite(x)
    enclosure = exactly(value).also_nan(_nearby(np.maximum, is_special, grid))
    for infinity in (np.inf, -np.inf):
        enclosure = enclosure.also(
            infinity, infinity, _nearby(np.maximum, x == infinity, grid) & (shift > 0)
        )
    weighs_nothing = interpolate(is_special.astype(np.float64), grid) <= shift
    low, high = (np.where(np.isfinite(value), end, value) for end in (finite.low, finite.high))
    return replace(enclosure, low=low, high=high).also(finite.low, finite.high, weighs_nothing)


def _nearby(extreme: np.ufunc, x: Array, grid: Sequence[Samples]) -> Array:
    """The `extreme` of the cells that a kernel may read for each output."""
    for each in grid:
        positions, error = np.maximum(each.positions, 0), position_error(each)
        # On a cell, the second one may be taken from either side.
        first = np.ceil(np.minimum(positions, x.shape[each.axis] - 1) - error) - 1
        last = np.floor(positions + error) + 1
        cells = (np.minimum(first + i, last) for i in range(int((last - first).max()) + 1))
        x = functools.reduce(extreme, (pick(x, [each], [cell]) for cell in cells))
    return x

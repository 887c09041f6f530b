"""Compares one block of an output with its enclosure, element by element."""

from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure, Span
from jaxval.bounds.grid import (
    Array,
    FloatGrid,
    Grid,
    as_array,
    grid_of,
    nearest_above,
    nearest_below,
)
from jaxval.bounds.model import Model
from jaxval.bounds.picks import mispicked
from jaxval.core.call import OutputSpec


class Element(NamedTuple):
    share: float
    """Its error over its bound."""
    at: tuple[int, ...]
    actual: float
    expected: float
    bound: float


NO_ELEMENT = Element(0.0, (), 0.0, 0.0, 0.0)
_MANY = 2**11


class BlockComparison(NamedTuple):
    wrong: np.ndarray | None
    """A mask of the elements out of bounds, or None if there are none."""
    worst: Element
    zero_passes: bool
    """Whether a block of zeros would be within bounds too."""
    saturated: bool


def compare_elements(
    output: np.ndarray, enclosure: Enclosure, spec: OutputSpec, model: Model
) -> BlockComparison:
    """`output` has the dtype of `spec`. For codes, `enclosure` is in units of codes."""
    if not output.size:
        return BlockComparison(None, NO_ELEMENT, zero_passes=True, saturated=False)
    actual = output.astype(np.float64)
    if at := _closest_call(actual, enclosure, grid_of(spec.storage)):
        # All are right. This one element nearly always settles what else there is to tell.
        found = _compared(output[at], np.asarray(actual[at]), enclosure.at(at), spec, model)
        if found.wrong is None and not (found.zero_passes or found.saturated):
            return found._replace(worst=found.worst._replace(at=at))
    return _compared(output, actual, enclosure, spec, model)


def _closest_call(actual: Array, enclosure: Enclosure, grid: Grid) -> tuple[int, ...]:
    """Its index, if a few passes over a large block show that no element is wrong."""
    has_rules = enclosure.signed_zero or enclosure.picks or enclosure.integers is not None
    if actual.size < _MANY or has_rules:
        return ()
    nearest = np.minimum(np.maximum(actual, enclosure.low), enclosure.high)
    spacing = grid.spacing((actual + nearest) / 2)  # below a power of two, the finer one
    if not np.max(np.abs(actual - nearest) / spacing) <= 1 / 2:
        return ()
    shares = np.abs(actual - enclosure.value) / (enclosure.high - enclosure.low + spacing)
    at = np.unravel_index(np.argmax(shares), actual.shape)
    return tuple(
        map(int, at if shares[at] else np.unravel_index(np.argmax(actual != 0), actual.shape))
    )


def _compared(
    output: Array, actual: Array, enclosure: Enclosure, spec: OutputSpec, model: Model
) -> BlockComparison:
    grid = grid_of(spec.storage)
    ranges = allowed_ranges(enclosure, grid, model)
    right = _inside(actual, ranges)
    if enclosure.signed_zero:
        right = right & ~_wrong_zero(actual, enclosure)
    if enclosure.integers is not None:
        right = output == enclosure.integers
        right = right | _inside(actual, ranges[1:]) if enclosure.others else right
    if enclosure.picks and enclosure.picks.keys.size:
        right = right & ~mispicked(output, enclosure.value, *enclosure.picks)
    wrong = None if right.all() else ~right
    zero = grid.limit(np.float64(spec.affine.zero_point)) if spec.qinfo else 0.0
    return BlockComparison(
        None if wrong is None else np.asarray(wrong),
        _worst(actual, enclosure, grid, wrong),
        zero_passes=bool(_inside(zero, ranges).all()),
        saturated=_saturated(enclosure.value, grid, spec),
    )


def allowed_ranges(enclosure: Enclosure, grid: Grid, model: Model) -> list[Span]:
    """The enclosure's spans once they are rounded to the output's dtype."""
    ranges = [
        Span(nearest_below(low, grid), nearest_above(high, grid), where)
        for low, high, where in enclosure.spans
    ]
    if isinstance(grid, FloatGrid) and model.flushes(grid.format):
        tiny = grid.format.tiny
        for low, high, where in enclosure.spans:
            ranges.append(Span(0, 0, where & (low < tiny) & (high > -tiny)))
    return ranges


def _inside(actual: Array, ranges: list[Span]) -> np.ndarray:
    """A mask of the elements that lie in any of the `ranges`, of which there is at least one."""
    nan, inside = np.isnan(actual), None
    for low, high, where in ranges:
        hit = (low <= actual) & (actual <= high)
        if nan.any():
            hit = hit | (nan & np.isnan(low))
        hit = hit if where is True else hit & where
        inside = hit if inside is None else inside | hit
        if inside.all():
            break
    return as_array(inside)


def _wrong_zero(actual: Array, enclosure: Enclosure) -> np.ndarray:
    """A mask of the zeros with the wrong sign, where no other span leaves the sign open."""
    wrong = (actual == 0) & (enclosure.value == 0)
    for span in enclosure.others:
        wrong = wrong & ~np.asarray(span.where)
    return wrong & (np.signbit(actual) != np.signbit(enclosure.value))


def _worst(actual: Array, enclosure: Enclosure, grid: Grid, wrong: np.ndarray | None) -> Element:
    """The wrong element with the largest share of its bound or, if none is wrong, the right one."""
    value = np.broadcast_to(enclosure.value, actual.shape)
    expected = value if isinstance(grid, FloatGrid) else grid.limit(value)
    error = np.abs(actual - expected)
    edge = np.where(actual < expected, enclosure.low, enclosure.high)
    bound = np.abs(edge - value) + grid.spacing(edge) / 2
    if enclosure.is_exact:
        bound = np.where(nearest_above(value, grid) == value, 0.0, bound)
    share = error / bound
    if wrong is None:
        # A larger share, or NaN, marks an element that passed as an overflow or a flushed zero.
        share = np.where(share <= 1, share, 0.0)
    else:
        share = np.where(wrong, np.where(np.isnan(share), np.inf, share), -1.0)
    index = np.unravel_index(np.argmax(share), share.shape)
    limit = float(bound[index])
    return Element(
        float(share[index]),
        tuple(map(int, index)),
        float(actual[index]),
        float(expected[index]),
        0.0 if np.isnan(limit) else limit,
    )


def _saturated(value: Array, grid: Grid, spec: OutputSpec) -> bool:
    """Whether every exact value overflows, or rounds to the first or the last code."""
    if isinstance(grid, FloatGrid):
        return bool(np.all((np.abs(value) > grid.format.max) & np.isfinite(value)))
    inner = (value > grid.lowest + 0.5) & (value < grid.highest - 0.5)
    return spec.qinfo is not None and not inner.any()

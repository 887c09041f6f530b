"""The second judge: holds an output against random draws of what rounding does to it.

docs/second-judge.md has the method and its assumptions.
"""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawing, Drawn
from jaxval.bounds.grid import Array, FloatGrid, grid_of
from jaxval.bounds.model import Model
from jaxval.bounds.rotation import chance_of, unexplained
from jaxval.bounds.sharpness import Sample, picked, resolution, sample_positions
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.result import SHARP, TIGHT, WIDE, Grade
from jaxval.verdict.blocks import Block
from jaxval.verdict.comparison import findings
from jaxval.verdict.contract import Arrays
from jaxval.verdict.elements import NO_ELEMENT, BlockComparison, Element
from jaxval.verdict.findings import Comparison, Finding

FALSE_ALARM_RATE = 1e-9
"""For each case."""
RESTS_ON_IT = (
    "this rests on the second judge, which is statistical: "
    f"it fails a right kernel in at most 1 of {1 / FALSE_ALARM_RATE:,.0f} cases"
)
# A bound is left to itself if it resolves such a share of the values, or so many roundings.
_FINE_SHARE, _COARSE_SHARE, _FINE_ROUNDINGS = 2.0**-12, 2.0**-4, 3
_SUSPICIOUS, _MORE_DRAWS = 1 / 20, 4 * DRAWS
# At such a resolution, more draws may decide whether a pass counts.
_MARGINAL = 1 / 2, 4
# The multiples of its spread by which an output is moved, to find the least that would fail.
_MULTIPLES = (1.25 ** np.arange(1, 20)).tolist()


class Opinion(NamedTuple):
    found: Comparison
    """Its samples reach as far as an output could be moved and still pass."""
    ratio: float
    """The norm of the error over that of a draw's, in the wrong block or else in the worst."""
    draws: int


def is_needed(
    found: Comparison, grades: list[Grade], specs: tuple[OutputSpec, ...], model: Model
) -> bool:
    """Whether the sound bound of a case that it has passed is too wide to have the last word."""
    if not found.can_draw:
        return False
    if any(grade.mark not in (SHARP, TIGHT) for grade in grades):
        return True
    if any(branch.mark == WIDE for branch in found.branches):
        return True
    # A shallow function has exact fills to supply the sharpness, unless a trade has blunted them.
    share = _FINE_SHARE if found.is_deep or model.trades_precision else _COARSE_SHARE
    return any(_is_blunt(*pair, share) for pair in zip(found.joined_samples, specs))


def _is_blunt(sample: Sample, spec: OutputSpec, share: float) -> bool:
    grid = grid_of(spec.storage)
    unit = grid.format.unit if isinstance(grid, FloatGrid) else 0.0
    return resolution(sample, spec) > max(share, _FINE_ROUNDINGS * unit)


def false_alarm_share(outputs: int, spec: OutputSpec, size: int) -> float:
    """The part of the case's rate for each of two looks at `size` elements of one output."""
    return FALSE_ALARM_RATE / 2 / outputs * size / max(math.prod(spec.shape), 1)


@np.errstate(all="ignore")
def second_opinion(
    operator: Operator, call: Call, outputs: Arrays, specs: tuple[OutputSpec, ...], model: Model
) -> Opinion | None:
    """None if no spread describes what rounding does to this call."""

    def examine(block: Block, output: Array) -> Finding:
        spec = specs[block.output]
        return _examined(block, output, spec, false_alarm_share(len(specs), spec, output.size))

    every, found = list(findings(operator, call, outputs, model, examine)), Comparison()
    # A block with no opinion excuses no other block.
    failures = [each for each in every if each.is_wrong]
    if not (failures or all(each.comparison for each in every)):
        return None
    for finding in failures or every:
        found.add(finding, specs[finding.output].shape)
    if failures:
        return Opinion(found, failures[0].ratio, failures[0].draws)
    return Opinion(found, max(each.ratio for each in every), DRAWS)


def _examined(block: Block, output: Array, spec: OutputSpec, chance: float) -> Finding:
    output, drawing = output.astype(np.float64), block.drawing()
    finding = Finding(block.output, block.at, None, is_deep=drawing.is_deep)
    if not (drawn := _enough_draws(drawing, output, chance)):
        return finding
    error, errors = output - drawn.value, drawn.errors
    ratio = float(_norm(error, errors) / _norm(errors, errors))
    wrong = unexplained(error, errors, chance)
    finding = finding._replace(ratio=ratio, draws=len(errors))
    if wrong.any():
        worst = _worst(output, drawn.value, _spread(errors), np.abs(error), wrong)
        return finding._replace(comparison=BlockComparison(np.asarray(wrong), worst, True, False))
    sample = _sampled(drawn.value, errors[:DRAWS], spec, chance, block.shift)
    is_marginal = _MARGINAL[0] < resolution(sample, spec) < _MARGINAL[1]
    # An error of that size would have got the second look, so its draws give the resolution.
    if is_marginal and block.is_graded and (more := drawing.draws(_MORE_DRAWS)):
        sample = _sampled(more.value, more.errors, spec, chance, block.shift)
    spread = _spread(errors)
    closest = (
        _worst(output, drawn.value, spread, np.abs(error) / spread, spread > 0)
        if output.size
        else NO_ELEMENT
    )
    return finding._replace(comparison=BlockComparison(None, closest, True, False), sample=sample)


def _enough_draws(drawing: Drawing, output: Array, chance: float) -> Drawn | None:
    """A few draws settle most cases. More of them can tell a smaller error from bad luck."""
    if not (few := drawing.draws(DRAWS)):
        return None
    stands_out = functools.partial(unexplained, output - few.value, few.errors)
    is_open = stands_out(_SUSPICIOUS).any() and (
        drawing.has_choices or not stands_out(chance).any()
    )
    return (is_open and drawing.draws(_MORE_DRAWS)) or few


def _spread(errors: np.ndarray) -> Array:
    return np.sqrt(np.mean(errors * errors, 0))


def _norm(x: np.ndarray, errors: np.ndarray) -> np.floating:
    return np.sqrt(np.sum(x * x, where=np.isfinite(errors).all(0)) / x.size)


def _worst(output: Array, value: Array, spread: Array, scores: Array, among: Array) -> Element:
    """Its bound is two spreads, past which an element counts as standing out."""
    at = np.unravel_index(np.argmax(np.where(among, scores, -1.0)), output.shape)
    bound = 2 * spread[at]
    share = np.nan_to_num(np.abs(output[at] - value[at]) / bound, nan=np.inf, posinf=np.inf)
    return Element(float(share), tuple(map(int, at)), *map(float, (output[at], value[at], bound)))


def _sampled(
    exact: Array, errors: np.ndarray, spec: OutputSpec, chance: float, shift: float
) -> Sample:
    """The reach is the least multiple of the spread at which an error of scale would fail."""
    shape = errors.shape[1:]
    at = sample_positions(exact, shape, spec._replace(shape=shape), shift)
    value = picked(exact, shape, at).astype(np.float64)
    rows = errors.reshape(len(errors), -1)
    draws = np.asarray(rows if at is None else rows[:, at])
    spread = _spread(draws)
    is_known = np.isfinite(spread)
    # The block has only its share of the output's sample.
    kept = slice(math.ceil(value.size * math.prod(shape) / max(math.prod(spec.shape), 1)))
    if not spread[is_known].any():
        return Sample(
            value, np.where(is_known, 0.0, np.inf), is_pooled=kept.stop < value.size
        ).where(kept)
    moves = np.copysign(spread, value - np.median(value[is_known]))[is_known]

    def fails(multiple: float) -> bool:
        # The chance is shared among up to 8 ways to pool the elements.
        return chance_of(np.vstack([multiple * moves, draws[:, is_known]])) < chance / 8

    least = [*_MULTIPLES, np.inf][bisect.bisect(_MULTIPLES, False, key=fails)]
    return Sample(value, np.where(is_known, least * spread, np.inf), is_pooled=True).where(kept)

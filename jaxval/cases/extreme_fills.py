"""Fills for finding the largest element along whole axes. A minimum gets their mirror images."""

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.cases.registry import CodeForm, Codes, FillRule, Form, declare

# Every rank is negative, so that it loses to a zero from a masked lane.
_LOWEST_RANK, _LOWEST_WINNER = -60, -4


def _losers(draw: Draw) -> np.ndarray:
    return np.asarray(draw.rng.integers(_LOWEST_RANK, _LOWEST_WINNER, draw.shape))


def _last(draw: Draw) -> np.ndarray:
    """A tail that is dropped, or an index kept in a narrow type, shows only if the end wins."""
    ranks, count = _losers(draw), len(draw.axes)
    if draw.size:
        ends = np.moveaxis(ranks, draw.axes, range(count))
        ends[(-1,) * count] = draw.rng.integers(_LOWEST_WINNER, 0, ends.shape[count:])
    return ranks


def _tied(draw: Draw) -> np.ndarray:
    return draw.planted(_losers(draw), [-2, -2, -3], 5) if draw.size else _losers(draw)


def _neighbours(draw: Draw) -> np.ndarray:
    """A comparison in a narrower type takes these for equal. Narrow types get plain ranks."""
    ranks = _tied(draw)
    if draw.type.bits != 32:
        return ranks
    return 1 + ranks * draw.format.unit if draw.type.is_float else ranks + 2**30


def _as_codes(ranks: Form) -> CodeForm:
    """The ranks lie below the middle code, so they are negative as int8 too."""
    return lambda draw, zero: Codes(ranks(draw) + draw.type.integer_range[0] + 100, zero)


declare(
    FillRule("last", "each row has its winner at the end", _last, _as_codes(_last), _last),
    FillRule("tied", "each row has several equal winners", _tied, _as_codes(_tied), _tied),
    FillRule(
        "neighbours",
        "each row has rivals that differ only in their last bits",
        floats=_neighbours,
        integers=_neighbours,
    ),
)

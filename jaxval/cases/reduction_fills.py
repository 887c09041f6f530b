"""Fills for reductions: factors whose product stays in range, and ranks for a maximum to find."""

import math
from collections.abc import Sequence

import numpy as np

from jaxval.cases.code_fills import codes, integers
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import CodeForm, Codes, FillRule, Form, declare
from jaxval.core.quantized import HostTensor

# Up to so many small integers may be even, and their product still fits in an int32.
_FEW_FACTORS = 8
# Every rank is negative, so that it loses to a zero from a masked lane.
_LOWEST_RANK, _LOWEST_WINNER = -60, -4


def factors(fill: str, draw: Draw) -> HostTensor:
    """An input of a product."""
    if draw.type.is_float:
        return floats(fill, draw)
    if draw.type.is_quantized:
        # The other fills of codes are here for the sake of their output quantization.
        return codes(fill if fill.endswith("factors") else "factors", draw)
    # Even factors soon wrap a product to zero.
    may_be_even = fill == "small" and draw.terms <= _FEW_FACTORS
    return integers(fill, draw) | np.int32(0 if may_be_even else 1)


def _as_codes(draw: Draw, values: np.ndarray) -> Codes:
    low, high = draw.type.integer_range
    zero = (low + high) // 2 + int(draw.rng.integers(-9, 10))
    # With so many steps to 1, 8-bit codes reach from 2 to 4 on either side.
    one = int(draw.rng.integers(30, 60))
    return Codes(np.clip(np.rint(values * one) + zero, low, high), zero, scale=1 / one)


def _declare(name: str, description: str, form: Form, has_codes: bool = True) -> None:
    as_codes = (lambda draw, zero: _as_codes(draw, form(draw))) if has_codes else None
    declare(FillRule(name, description, form, as_codes))


def _near_one(draw: Draw) -> np.ndarray:
    # A product's exponent is then typically within ±3, and in any order stays within about ±80.
    spread = min(0.7, 3 / math.sqrt(draw.terms), 100 / draw.terms)
    return np.exp2(spread * draw.normal())


def _among_ones(name: str, words: str, values: Sequence[float], per_product: float) -> None:
    def form(draw: Draw) -> np.ndarray:
        ones = np.asarray(draw.signs())
        return draw.planted(ones, values, per_product) if draw.size else ones

    fits_codes = all(abs(value) < 4 for value in values)
    _declare(name, f"1 and -1, with {words} among them", form, fits_codes)


_declare("positive_factors", "positive values so near 1 that products stay in range", _near_one)
_declare(
    "factors",
    "values so near 1 and -1 that products stay in range",
    lambda draw: _near_one(draw) * draw.signs(),
)
_IRRATIONAL = (math.pi, 1 / math.e, math.sqrt(3), -math.log(2))
_among_ones("few_factors", "a few irrational factors", _IRRATIONAL, 3)
_among_ones("exact_factors", "a few factors of short mantissa", [2, 3, 0.5, -0.75], 4)
_among_ones("zero_factors", "zeros", [0.0, -0.0], 0.3)
_among_ones("nan_factors", "NaN", [np.nan], 0.3)
_among_ones("infinite_factors", "infinities and zeros", [np.inf, -np.inf, np.inf, 0], 0.6)
_among_ones("wide_factors", "factors near float16's limits", [6e4, 5e4, 1 / 6e4, 1 / 5e4], 4)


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


def _ranked_codes(ranks: Form) -> CodeForm:
    """The ranks lie below the middle code, so they are negative as int8 too."""
    return lambda draw, zero: Codes(ranks(draw) + draw.type.integer_range[0] + 100, zero)


declare(
    FillRule("last", "each row has its winner at the end", _last, _ranked_codes(_last), _last),
    FillRule("tied", "each row has several equal winners", _tied, _ranked_codes(_tied), _tied),
    FillRule(
        "neighbours",
        "each row has rivals that differ only in their last bits",
        floats=_neighbours,
        integers=_neighbours,
    ),
)

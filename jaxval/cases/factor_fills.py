"""Fills whose products stay in range, however many factors they have."""

import math
from collections.abc import Sequence

import numpy as np

from jaxval.cases.code_fills import codes, integers
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import Codes, FillRule, Form, declare
from jaxval.core.quantized import HostTensor

# Up to so many small integers may be even, and their product still fits in an int32.
_FEW_FACTORS = 8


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

"""Fills that have a form for codes or for integers, and some of them one for floats too."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.grid import ulp
from jaxval.cases.draw import Draw, Fit
from jaxval.cases.float_fills import nudged
from jaxval.cases.registry import CodeForm, Codes, FillRule, Mix, Output, code_fill, declare, find
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo

SMALL_INTEGERS = 9


def integers(fill: str, draw: Draw) -> np.ndarray:
    """They are `uniform` under a fill that has no form for integers."""
    form = find(fill).integers or _uniform_integers
    return np.asarray(form(draw)).astype(draw.type.storage)


def codes(fill: str, draw: Draw) -> QArray:
    """They are `uniform` under a fill that has no form for codes."""
    (low, high), margin = draw.type.integer_range, _share(draw, 1 / 8)
    form, storage = find(fill).codes or _uniform_codes, draw.type.storage
    zero = int(draw.rng.integers(low + margin, high - margin + 1))
    drawn = form(draw, 0 if draw.type.is_symmetric else zero)
    # The codes reach from a sixteenth of the operator's span to a little past it.
    whole_span = max(map(abs, draw.span)) / _share(draw, 1 / 2)
    scale = drawn.scale or whole_span * 2 ** draw.rng.uniform(-4, 0.5)
    if drawn.has_exact_scale:
        scale = 2.0 ** round(math.log2(scale))
    qinfo = QuantInfo(scale, 0 if draw.type.is_symmetric else drawn.zero_point)
    return QArray(np.asarray(drawn.values).astype(storage), qinfo)


def _share(draw: Draw, fraction: float) -> int:
    """That fraction of the number of codes."""
    return int(2**draw.type.bits * fraction)


def _near_end(draw: Draw) -> int:
    """How far from an end of the range a code still counts as near it: 40 of 256 codes."""
    return _share(draw, 5 / 32)


def _between(draw: Draw, first: int, last: int) -> np.ndarray:
    """Their type is wide enough to subtract a zero point in."""
    wide = np.int16 if draw.type.bits <= 8 else np.int32
    return np.asarray(draw.rng.integers(first, last + 1, draw.shape, wide))


def _uniform_integers(draw: Draw) -> np.ndarray:
    return draw.rng.integers(*draw.type.integer_range, draw.shape, draw.type.storage, endpoint=True)


def _small_integers(draw: Draw) -> np.ndarray:
    reach = SMALL_INTEGERS
    return draw.rng.integers(-reach, reach, draw.shape, draw.type.storage, endpoint=True)


def _uniform_codes(draw: Draw, zero: int) -> Codes:
    return Codes(_between(draw, *draw.type.integer_range), zero)


@code_fill("high", "the highest codes, with a low zero point")
def _high(draw: Draw, zero: int) -> Codes:
    low, high = draw.type.integer_range
    zero = low + int(draw.rng.integers(4))
    return Codes(_between(draw, high - _near_end(draw), high), zero)


@code_fill("low", "the lowest codes, with a high zero point")
def _low(draw: Draw, zero: int) -> Codes:
    low, high = draw.type.integer_range
    zero = high - int(draw.rng.integers(4))
    values = _between(draw, low, low + _near_end(draw))
    if draw.terms > 1:
        # Whole windows hold the lowest code, which a maximum may take for "nothing yet".
        values.reshape(-1)[: draw.size // 3] = low
    elif draw.size > 2:
        values.flat[-1] = high  # for a function that has no value below zero
    return Codes(values, zero)


@code_fill("narrow", "codes that keep close to the zero point", Mix("sparse", "narrow"))
def _narrow(draw: Draw, zero: int) -> Codes:
    return Codes(_between(draw, zero - 3, zero + 3), zero)


@code_fill("extremes", "the lowest and the highest code only", Mix("extremes", "extremes"))
def _extremes(draw: Draw, zero: int) -> Codes:
    low, high = draw.type.integer_range
    return Codes(np.where(draw.signs() > 0, high, low), zero)


@code_fill("outside", "a zero point outside the range of the codes", Mix("outside", "centered"))
def _outside(draw: Draw, zero: int) -> Codes:
    (low, high), rng, reach = draw.type.integer_range, draw.rng, _near_end(draw)
    sides = [low - rng.integers(1, reach), high + rng.integers(1, reach)]
    return _uniform_codes(draw, int(rng.choice(sides, p=[0.8, 0.2])))


@code_fill("centered", "random codes around a central zero point", Mix("centered", "centered"))
def _centered(draw: Draw, zero: int) -> Codes:
    # The zero point strays from the middle, and the codes keep clear of both ends.
    reach = _share(draw, 15 / 32)
    zero = (sum(draw.type.integer_range) + 1) // 2 + int(draw.rng.integers(-3, 4))
    values = _between(draw, zero - reach, zero + reach)
    if draw.size and draw.axes and draw.terms > 256:
        # A long sum must stay small, or one term would be less than a code of the output.
        values = zero + draw.balanced(values - zero, draw.terms // 32)
    return Codes(values, zero, has_exact_scale=True)


def _after_zeros(draw: Draw, zero: int) -> Codes:
    """A third of several outputs stay in range, whatever their scale."""
    values = _between(draw, *draw.type.integer_range)
    values.reshape(-1)[: draw.size // 3 if draw.size > draw.terms else 0] = zero
    return Codes(values, zero)


def _output_fill(
    name: str, words: str, *parts: str, form: CodeForm = _uniform_codes
) -> Callable[[Output], None]:
    """Declares a fill that is about the output's quantization. Its floats are for `quantize`."""
    floats = find("span").floats
    rule = FillRule(name, f"random values, {words}", floats, form, mix=Mix(*parts))
    return lambda output: declare(replace(rule, output=output))


@_output_fill("same", "with one quantization for all but weights", "uniform", "centered")
def _same(fit: Fit) -> QuantInfo:
    return fit.given


@_output_fill("shifted", "with an output whose zero point alone differs", "uniform", "uniform")
def _shifted(fit: Fit) -> QuantInfo:
    shift = int(fit.draw.rng.choice([-1, 1]) * fit.draw.rng.integers(1, 30))
    return QuantInfo(fit.given.scale, fit.given.zero_point + shift)


@_output_fill("coarse", "under an output scale that leaves few codes", "narrow", "narrow")
def _coarse(fit: Fit) -> QuantInfo:
    return fit.centered(fit.scale() * 2 ** fit.draw.rng.uniform(1, 4))


@_output_fill("saturating", "under an output scale that many results exceed", "centered", "uniform")
def _saturating(fit: Fit) -> QuantInfo:
    return fit.saturating(stretch=0.3)


@_output_fill(
    "overflowing",
    "whose output codes would need over 16 bits",
    "overflowing",
    "centered",
    form=_after_zeros,
)
def _overflowing(fit: Fit) -> QuantInfo:
    middle = sum(fit.draw.type.integer_range) // 2 + int(fit.draw.rng.integers(-3, 4))
    return QuantInfo(fit.scale(stretch=2.0**-10), middle)


def _at_an_end_or_the_middle(draw: Draw, zero: int) -> Codes:
    low, high = draw.type.integer_range
    zero = int(draw.rng.choice([low, (low + high + 1) // 2]))
    return Codes(_between(draw, low, high), zero, scale=max(map(abs, draw.span)) / 32)


@_output_fill(
    "customary",
    "with each zero point at an end or in the middle, as converters choose",
    *("customary", "customary"),
    form=_at_an_end_or_the_middle,
)
def _customary(fit: Fit) -> QuantInfo:
    """A softmax then has a scale of 1/256, under which a result of 1 just saturates."""
    (low, high), bottom, top = fit.draw.type.integer_range, fit.results.min(), fit.results.max()
    zero = low if bottom >= 0 else high if top <= 0 else (low + high + 1) // 2
    return QuantInfo(2.0 ** round(math.log2(fit.scale(stretch=1.1))), zero)


def _sparse_floats(draw: Draw) -> np.ndarray:
    """With few terms the bound is a few roundings, so narrowed operands stand out."""
    if draw.is_for_spec:
        return draw.strewn(2)
    values = np.zeros(draw.shape)
    at = np.append(draw.scattered(2), [0, draw.size - 1])
    values.flat[at] = draw.rng.standard_normal(len(at))
    values.flat[-1] = abs(values.flat[-1]) + 1
    return values


def _sparse_codes(draw: Draw, zero: int) -> Codes:
    dense, values = _uniform_codes(draw, zero).values, np.full(draw.shape, zero)
    if draw.size:
        at = draw.scattered(2)
        values.flat[at] = dense.flat[at]
        values.flat[[0, -1]] = draw.type.highest - 1
    return Codes(values, zero)


def _tied_floats(draw: Draw) -> np.ndarray:
    """Halves and whole numbers, up to where the format has no fractions left."""
    if element_type(draw.converted_to).is_quantized:
        # Eighths of the output scale that is fitted to them, which is a power of two.
        return draw.rng.integers(-800, 801, draw.shape) * 2.0 ** draw.rng.integers(-12, 3)
    whole = np.floor(np.exp2(draw.uniform(-2, draw.format.precision + 2)))
    halves = draw.rng.choice([0.5, 0.5, 0.5, 0.0], draw.shape)
    values = nudged(draw, draw.signs() * (whole + halves))
    # A scalar loop over the last few elements may have a tie rule of its own.
    values.flat[-3:] = -0.5, -1.5, 2.5
    return values


def _tied_output(fit: Fit) -> QuantInfo:
    """Results land on ties if the scales of the input and the output are both powers of two."""
    exponent = math.ceil(math.log2(fit.scale())) + int(fit.draw.rng.integers(2))
    return fit.centered(2.0**exponent)


def _float_limits(draw: Draw) -> np.ndarray:
    largest = draw.format.max
    values = draw.planted(draw.signs() * largest * draw.uniform(0.5, 1), [largest, -largest], 0.5)
    values.reshape(-1)[: draw.size // 3] = -largest
    return draw.anchored(values)


def _integer_limits(draw: Draw) -> np.ndarray:
    """The type's own limits, and the first integers that float32, int16 and uint16 lack."""
    low, high = draw.type.integer_range
    edges = [low, low + 1, high, 0, -1, 2**24 + 1, -(2**24) - 1, 2**15, -(2**15) - 1, 2**16 + 1]
    return np.resize(edges, draw.shape)


@np.errstate(all="ignore")
def _midpoints(draw: Draw) -> np.ndarray:
    """A tenth of the values are zero, which a cast to bool needs."""
    source, target = draw.type.format, element_type(draw.converted_to).format
    signs = draw.rng.choice([-1, 0, 1], draw.shape, p=[0.45, 0.1, 0.45])
    # From below float16's subnormals to just inside int32.
    wide = signs * np.exp2(draw.uniform(-27 if source else 0, 30))
    spacing = ulp(wide, target) if target else 1.0
    step = ulp(wide, source) if source else 1.0
    middle = (np.floor(wide / spacing) + 0.5) * spacing
    return np.where(wide == 0, 0.0, middle + step * draw.rng.integers(-1, 2, draw.shape))


declare(
    FillRule(
        "uniform",
        "random codes or integers over the whole range",
        codes=_uniform_codes,
        integers=_uniform_integers,
        mix=Mix("uniform", "uniform"),
    ),
    FillRule("small", "integers from -9 to 9", integers=_small_integers),
    FillRule("sparse", "mostly zeros, so that sums are short", _sparse_floats, _sparse_codes),
    FillRule(
        "ties",
        "values that put results on and beside the ties of rounding to a whole number or a code",
        _tied_floats,
        lambda draw, zero: _uniform_codes(draw, zero)._replace(has_exact_scale=True),
        mix=Mix("sparse", "narrow"),
        output=_tied_output,
    ),
    FillRule(
        "limits", "values at and near the limits of a type", _float_limits, None, _integer_limits
    ),
    FillRule(
        "midpoints",
        "values halfway between two of the output's dtype, and their neighbours",
        floats=_midpoints,
        integers=_midpoints,
    ),
)

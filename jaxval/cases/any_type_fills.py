"""Fills that have a form for floats, and another for codes or for integers."""

import math

import numpy as np

from jaxval.bounds.grid import ulp
from jaxval.cases.code_fills import uniform_codes
from jaxval.cases.draw import Draw
from jaxval.cases.fitting import Fit
from jaxval.cases.float_fills import nudged
from jaxval.cases.registry import Codes, FillRule, Mix, declare
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QuantInfo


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
    dense, values = uniform_codes(draw, zero).values, np.full(draw.shape, zero)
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
    return values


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
    FillRule("sparse", "mostly zeros, so that sums are short", _sparse_floats, _sparse_codes),
    FillRule(
        "ties",
        "values that put results on and beside the ties of rounding to a whole number or a code",
        _tied_floats,
        lambda draw, zero: uniform_codes(draw, zero)._replace(has_exact_scale=True),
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

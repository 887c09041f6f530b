"""Fills of floats, each built to make one kind of fault stand out from a sound bound."""

import math
from dataclasses import replace

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.cases.registry import FillRule, Mix, alike, declare, float_fill, float_form
from jaxval.core.dtypes import FLOAT32

# A float32 sum of whole numbers is exact up to 2^24. This leaves room for a bias.
_EXACT_SUMS = 2**21
# The most that a balanced sum differs from zero.
_REMAINDER = 3


def real_values(fill: str, draw: Draw) -> np.ndarray:
    """The values of a fill, before they are rounded to the dtype."""
    form = float_form(fill, draw.dtype)
    if not draw.size:
        return np.zeros(draw.shape)
    with np.errstate(all="ignore"):
        return form(draw if draw.shape else replace(draw, shape=(1,))).reshape(draw.shape)


@np.errstate(all="ignore")
def floats(fill: str, draw: Draw, scale: float = 1.0) -> np.ndarray:
    values = real_values(fill, draw)
    stored = np.asarray(values if scale == 1 else values * scale).astype(draw.type.storage)
    if fill == "special":
        # A GPU's NaN has all of its bits set, which carries over if rounding adds to them.
        every_other = np.flatnonzero(np.isnan(stored))[::2]
        stored.view(f"u{stored.itemsize}").flat[every_other] = 2 ** (draw.type.bits - 1) - 1
    return stored


def _normal(draw: Draw) -> np.ndarray:
    return draw.rng.standard_normal(draw.shape, np.float32)


def _positive(draw: Draw) -> np.ndarray:
    return draw.uniform(0.5, 1.5)


declare(
    FillRule("normal", "standard normal values", _normal),
    FillRule("offset", "small variations on a mean of 300", lambda draw: 300 + 4 * _normal(draw)),
    # Long one-signed sums stall a narrow accumulator.
    FillRule("positive", "positive values of about one size", _positive, mix=alike("positive")),
    # They lose to a zero that a kernel pads with, or starts a maximum from.
    FillRule("negative", "negative values of about one size", lambda draw: -_positive(draw)),
)


@float_fill("all_zero", "nothing but zeros, of either sign")
def _all_zero(draw: Draw) -> np.ndarray:
    return 0 * draw.signs()


@float_fill("nan", "normal values with NaN among them")
def _nan(draw: Draw) -> np.ndarray:
    return draw.planted(_normal(draw), [np.nan], 0.3)


@float_fill("near_one", "values close to 1")
def _near_one(draw: Draw) -> np.ndarray:
    return 1 + draw.binades(-draw.format.precision - 1, 0)


@float_fill("integers", "small whole numbers, so that sums are exact", alike("integers"))
def _integers(draw: Draw) -> np.ndarray:
    """Every partial sum is exact, so one dropped or doubled term stands out."""
    values = draw.rng.integers(1, 4, draw.shape, np.int8) * draw.signs()
    # A long sum must stay small, or rounding the output would hide one term.
    return draw.balanced(values, _REMAINDER) if draw.axes and draw.terms > 16 else values


@float_fill(
    "cancelling", "large whole numbers whose sums are exact and cancel", alike("cancelling")
)
def _cancelling(draw: Draw) -> np.ndarray:
    """The partial sums are exact in float32, but no half type holds them."""
    room = (_EXACT_SUMS / draw.terms) ** (1 / draw.factors)
    largest = int(max(min(room, 2**draw.format.precision - 2), 1))
    values = draw.rng.integers(-largest, largest + 1, draw.shape).astype(np.float64)
    return draw.balanced(values, _REMAINDER) if draw.axes and draw.terms > 1 else values


def _ceiling(draw: Draw) -> float:
    """The largest magnitude that keeps a float32 sum within a quarter of its range."""
    return min(draw.format.max, (FLOAT32.max / (4 * draw.terms)) ** (1 / draw.factors))


@float_fill("large", "values as large as the sums can take")
def _large(draw: Draw) -> np.ndarray:
    """Each half of the tensor has one sign, so that sums grow and some maxima are negative."""
    values = _ceiling(draw) * draw.uniform(0.25, 1)
    values.reshape(-1)[draw.size // 2 :] *= -1
    return values * draw.rng.choice([-1, 1])


@float_fill("tiny", "values just above underflow")
def _tiny(draw: Draw) -> np.ndarray:
    # Even the last bit of a term is then a normal float32.
    floor = (FLOAT32.tiny * 2**FLOAT32.precision) ** (1 / draw.factors)
    return _normal(draw) * np.float64(max(floor, draw.format.tiny))


@float_fill("subnormal", "subnormal values, and the smallest normal ones")
def _subnormal(draw: Draw) -> np.ndarray:
    exponents = draw.uniform(1 - draw.format.precision, 2)
    return draw.anchored(draw.signs() * draw.format.tiny * 2**exponents)


@float_fill("binades", "values of every magnitude")
def _binades(draw: Draw) -> np.ndarray:
    """Where there is room, a tensor holds every value of its dtype."""
    storage, format = draw.type.storage, draw.format
    if draw.terms == 1 and draw.size >= 2**draw.type.bits:
        bits = draw.rng.permutation(draw.size).astype(f"u{storage.itemsize}")
        values = bits.view(storage).astype(np.float32).reshape(draw.shape)
        return np.where(np.isnan(values), np.nan, values)
    top = format.max if draw.terms == 1 else _ceiling(draw)
    exponents = draw.uniform(math.log2(format.tiny), math.log2(top))
    return draw.signs() * np.exp2(exponents)


@float_fill("spikes", "normal values with a few huge ones")
def _spikes(draw: Draw) -> np.ndarray:
    """A running sum never forgets a spike, since the other values vanish beside it."""
    spike = min(_ceiling(draw), 2.0**30)
    return draw.planted(_normal(draw), [spike, -spike / 3], 0.1)


@float_fill("infinite", "normal values with infinities among them")
def _infinite(draw: Draw) -> np.ndarray:
    """Infinities at the corners meet padding, and a region of them fills whole windows."""
    values = draw.planted(_normal(draw), [np.inf, -np.inf], 0.4)
    values.flat[0] = np.inf
    if draw.factors == 1:
        values.reshape(-1)[-(draw.size // 3) :] = -np.inf
    return values


@float_fill(
    "special",
    "normal values with both zeros, infinities, NaN and limits among them",
    alike("special"),
)
def _special(draw: Draw) -> np.ndarray:
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0]
    edges = [draw.format.max, draw.format.tiny, draw.format.smallest]
    values = draw.planted(_normal(draw), [*specials, *edges, *np.negative(edges)], 0.5)
    values.flat[-len(specials) :] = draw.rng.permutation(specials)
    return values


@float_fill(
    "span", "uniform values where the operator varies, by default from -8 to 8", Mix("span", "span")
)
def _span(draw: Draw) -> np.ndarray:
    return draw.uniform(*draw.span)


@float_fill("moderate", "magnitudes from 2^-14 to 2^26")
def _moderate(draw: Draw) -> np.ndarray:
    """In these binades, polynomials and range reductions hand over to each other."""
    return draw.binades(-14, min(26, math.log2(draw.format.max)))


@float_fill("landmarks", "values near zero crossings, overflow and underflow")
def _landmarks(draw: Draw) -> np.ndarray:
    format = draw.format
    count = np.floor(np.exp2(draw.uniform(0, format.precision - 2)))
    edges = np.log([format.max, format.tiny, format.smallest])
    distance = draw.binades(-18, 0)
    powers = np.floor(draw.uniform(math.log2(format.tiny), math.log2(format.max)))
    choices = [
        draw.signs() * count * (math.pi / 2),  # sin and cos cross zero
        draw.signs() * (count % 256) * (math.log(2) / 2),  # exp's range reduction switches
        draw.rng.choice(edges, draw.shape) + distance,  # exp overflows or underflows
        np.exp2(powers) * draw.rng.choice([1, -1, math.sqrt(2)], draw.shape),  # log's switches
    ]
    return nudged(draw, np.choose(draw.rng.integers(0, len(choices), draw.shape), choices))


def nudged(draw: Draw, values: np.ndarray) -> np.ndarray:
    """`values` or their near neighbours."""
    return values * (1 + draw.format.unit * draw.rng.choice([0, 0, -1, -2, 2, -4, 4], draw.shape))

"""Float inputs, each built to make one kind of fault stand out from a sound bound."""

import math
from collections.abc import Callable

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.core.call import storage_of
from jaxval.core.dtypes import FLOAT32, FloatFormat, float_format


def floats(fill: str, draw: Draw, scale: float = 1.0) -> np.ndarray:
    storage = storage_of(draw.dtype)
    if not draw.size:
        return np.zeros(draw.shape, storage)
    flat = draw if draw.shape else Draw(draw.rng, (1,), draw.dtype, span=draw.span)
    with np.errstate(all="ignore"):
        values = FILLS[fill](flat, float_format(storage))
        return (values if scale == 1 else values * scale).astype(storage).reshape(draw.shape)


def _normal(draw: Draw, format: FloatFormat) -> np.ndarray:
    return draw.rng.standard_normal(draw.shape, np.float32)


def _positive(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Long one-signed sums stall a narrow accumulator."""
    return draw.rng.uniform(0.5, 1.5, draw.shape)


def _offset(draw: Draw, format: FloatFormat) -> np.ndarray:
    return 300 + 4 * _normal(draw, format)


def _sparse(draw: Draw, format: FloatFormat) -> np.ndarray:
    """With few terms the bound is a few roundings, so narrowed operands stand out."""
    values = np.zeros(draw.shape)
    at = np.append(draw.scattered(2), [0, draw.size - 1])
    values.flat[at] = draw.rng.standard_normal(len(at))
    values.flat[-1] = abs(values.flat[-1]) + 1
    return values


def _integers(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Every partial sum is exact, so one dropped or doubled term stands out."""
    values = draw.rng.integers(1, 4, draw.shape, np.int8) * draw.signs()
    return draw.balanced(values, 3) if draw.axes and draw.terms > 16 else values


def _cancelling(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Exact in float32, with partial sums that no half type holds."""
    room = (2**21 / draw.terms) ** (1 / draw.factors)
    largest = int(max(min(room, 2**format.precision - 2), 1))
    values = draw.rng.integers(-largest, largest + 1, draw.shape).astype(np.float64)
    return draw.balanced(values, 3) if draw.axes and draw.terms > 1 else values


def _ceiling(draw: Draw, format: FloatFormat) -> float:
    """The largest magnitude that overflows no float32 sum."""
    return min(format.max, (FLOAT32.max / (4 * draw.terms)) ** (1 / draw.factors))


def _large(draw: Draw, format: FloatFormat) -> np.ndarray:
    """One sign in each half of the tensor, so that sums grow and maxima are negative."""
    values = _ceiling(draw, format) * draw.rng.uniform(0.25, 1, draw.shape)
    values.reshape(-1)[draw.size // 2 :] *= -1
    return values * draw.rng.choice([-1, 1])


def _tiny(draw: Draw, format: FloatFormat) -> np.ndarray:
    floor = (FLOAT32.tiny * 2**24) ** (1 / draw.factors)
    return _normal(draw, format) * np.float64(max(floor, format.tiny))


def _subnormal(draw: Draw, format: FloatFormat) -> np.ndarray:
    return draw.signs() * format.tiny * 2 ** draw.rng.uniform(1 - format.precision, 2, draw.shape)


def _binades(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Every binade, and where there is room, every value."""
    storage = storage_of(draw.dtype)
    patterns = 2 ** (8 * storage.itemsize)
    if draw.terms == 1 and draw.size >= patterns:
        bits = draw.rng.permutation(draw.size).astype(f"u{storage.itemsize}")
        values = bits.view(storage).astype(np.float32).reshape(draw.shape)
        return np.where(np.isnan(values), np.nan, values)
    top = format.max if draw.terms == 1 else _ceiling(draw, format)
    exponents = draw.rng.uniform(math.log2(format.tiny), math.log2(top), draw.shape)
    return draw.signs() * np.exp2(exponents)


def _spikes(draw: Draw, format: FloatFormat) -> np.ndarray:
    """A few large values, which a running sum never forgets."""
    spike = min(_ceiling(draw, format), 2.0**30)
    return draw.planted(_normal(draw, format), [spike, -spike / 3], 0.1)


def _limits(draw: Draw, format: FloatFormat) -> np.ndarray:
    values = draw.signs() * format.max * draw.rng.uniform(0.5, 1, draw.shape)
    values = draw.planted(values, [format.max, -format.max], 0.5)
    values.reshape(-1)[: draw.size // 3] = -format.max
    return values


def _nan(draw: Draw, format: FloatFormat) -> np.ndarray:
    return draw.planted(_normal(draw, format), [np.nan], 0.3)


def _infinite(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Infinities at the corners meet padding, and a region of them fills whole windows."""
    values = draw.planted(_normal(draw, format), [np.inf, -np.inf], 0.4)
    values.flat[0] = np.inf
    if draw.factors == 1:
        values.reshape(-1)[-(draw.size // 3) :] = -np.inf
    return values


def _special(draw: Draw, format: FloatFormat) -> np.ndarray:
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0]
    edges = [format.max, format.tiny, format.smallest]
    values = draw.planted(_normal(draw, format), [*specials, *edges, *np.negative(edges)], 0.5)
    values.flat[-len(specials) :] = draw.rng.permutation(specials)
    return values


def _span(draw: Draw, format: FloatFormat) -> np.ndarray:
    return draw.rng.uniform(*draw.span, draw.shape)


def _moderate(draw: Draw, format: FloatFormat) -> np.ndarray:
    """The binades in which polynomials and range reductions hand over to each other."""
    return draw.signs() * np.exp2(draw.rng.uniform(-14, min(26, math.log2(format.max)), draw.shape))


def _nudged(draw: Draw, format: FloatFormat, values: np.ndarray) -> np.ndarray:
    """`values` or their near neighbours."""
    return values * (1 + format.unit * draw.rng.choice([0, 0, -1, -2, 2, -4, 4], draw.shape))


def _ties(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Halves and whole numbers, up to where the format has no fractions left."""
    whole = np.floor(np.exp2(draw.rng.uniform(-2, format.precision + 2, draw.shape)))
    halves = draw.rng.choice([0.5, 0.5, 0.5, 0.0], draw.shape)
    values = _nudged(draw, format, draw.signs() * (whole + halves))
    # A scalar loop over the last few elements may have a tie rule of its own.
    values.flat[-3:] = -0.5, -1.5, 2.5
    return values


def _near_one(draw: Draw, format: FloatFormat) -> np.ndarray:
    return 1 + draw.signs() * np.exp2(draw.rng.uniform(-format.precision - 1, 0, draw.shape))


def _landmarks(draw: Draw, format: FloatFormat) -> np.ndarray:
    """Where functions cross zero, overflow or underflow, or where range reductions switch."""
    count = np.floor(np.exp2(draw.rng.uniform(0, format.precision - 2, draw.shape)))
    edges = np.log([format.max, format.tiny, format.smallest])
    distance = draw.signs() * np.exp2(draw.rng.uniform(-18, 0, draw.shape))
    powers = np.floor(draw.rng.uniform(math.log2(format.tiny), math.log2(format.max), draw.shape))
    choices = [
        draw.signs() * count * (math.pi / 2),
        draw.signs() * (count % 256) * (math.log(2) / 2),
        draw.rng.choice(edges, draw.shape) + distance,
        np.exp2(powers) * draw.rng.choice([1, -1, math.sqrt(2)], draw.shape),
    ]
    return _nudged(draw, format, np.choose(draw.rng.integers(0, 4, draw.shape), choices))


FILLS: dict[str, Callable[[Draw, FloatFormat], np.ndarray]] = {
    "normal": _normal,
    "positive": _positive,
    "negative": lambda draw, format: -_positive(draw, format),
    "offset": _offset,
    "sparse": _sparse,
    "integers": _integers,
    "cancelling": _cancelling,
    "large": _large,
    "tiny": _tiny,
    "subnormal": _subnormal,
    "binades": _binades,
    "spikes": _spikes,
    "limits": _limits,
    "nan": _nan,
    "infinite": _infinite,
    "special": _special,
    "span": _span,
    "moderate": _moderate,
    "ties": _ties,
    "near_one": _near_one,
    "landmarks": _landmarks,
}

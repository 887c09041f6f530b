"""Plans: a fill for each input of a function, mixed so that one kind of fault stands out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.cases import meanings
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import FILLS
from jaxval.cases.inputs import Input
from jaxval.core.call import Shape
from jaxval.core.dtypes import FloatFormat, code_range, float_format, is_float

_TEETH = 16
_BY_CHANCE, _LUCKY_ROWS = ("plateau", "peaked"), 8
_SMALL_INTEGERS = 9


class Plan(NamedTuple):
    """Fills for the three main inputs (q, k and v, say), and for the rest (a bias, say)."""

    first: str
    second: str = "normal"
    third: str = "normal"
    rest: str = "normal"


def _alike(fill: str) -> Plan:
    return Plan(fill, fill, fill, fill)


PLANS = {
    "normal": _alike("normal"),
    "integers": _alike("integers"),
    "positive": _alike("positive"),
    "peaked": Plan("spiky", "normal", "sparse"),
    "large": Plan("wide"),
    "opposed": Plan("positive", "negative", "positive"),
    "small": Plan("small", "small", "small"),
    "plateau": Plan("plateau"),
    "comb3": Plan("faint", "faint", "comb"),
    "comb1": Plan("comb"),
    "sunken": Plan("sunken", "positive", "positive"),
    "sparse": Plan("sparse"),
    "cancelling": _alike("cancelling"),
    "level": Plan("faint", "faint", "positive"),
    "span": Plan("span", "span"),
    "rows": Plan("rows"),
    "thin": Plan("thin"),
    "offset": Plan("far"),
    "tiny": Plan("minute", "minute", "minute"),
    "comb2": Plan("faint", "comb"),
    "deep": Plan("deep", "positive"),
    "binades": Plan("scales"),
    "halves": Plan("halves", "halves"),
    "sparse2": Plan("normal", "sparse"),
    "sparse3": Plan("spiky", "normal", "thin", "sparse"),
    "large2": Plan("normal", "wide"),
    "plateaus": Plan("plateau", "plateau"),
    "islands": Plan("islands"),
    "ramp": Plan("ramp", "positive"),
    "ramp2": Plan("positive", "ramp"),
    "scarce": _alike("thin"),
}
"""The most telling first: a large function gets only the first few."""
OPTIONAL_PLANS = {
    "nonfinite": {"nan": Plan("nan"), "infinite": Plan("infinite"), "special": _alike("special")},
    "overflow": {"huge": Plan("large"), "limits": Plan("limits"), "all_limits": _alike("limits")},
    "subnormal": {"subnormal": Plan("subnormal")},
}
_EVERY_PLAN = PLANS | {n: p for plans in OPTIONAL_PLANS.values() for n, p in plans.items()}


def main_inputs(inputs: Sequence[Input], shapes: Sequence[Shape], free: Sequence[int]) -> list[int]:
    """The three largest of the `free` float inputs, vectors last, in the order of the call."""
    floats = [i for i in free if is_float(inputs[i].dtype)]
    matrices = [i for i in floats if len(shapes[i]) > 1] or floats
    return sorted(sorted(matrices, key=lambda i: -math.prod(shapes[i]))[:3])


def assigned(name: str, main: Sequence[int], free: Sequence[int]) -> dict[int, str]:
    """The fill of each `free` input, under the plan `name` or one of its later phases."""
    plan = _EVERY_PLAN[name.partition(".")[0]]
    return dict.fromkeys(free, plan.rest) | dict(zip(main, plan[:3]))


def distinct(names: Sequence[str], main: Sequence[int], free: Sequence[int]) -> list[str]:
    """`names` without those that give these inputs the same fills as an earlier one."""
    firsts: dict[tuple[str, ...], str] = {}
    for name in names:
        firsts.setdefault(tuple(assigned(name, main, free).values()), name)
    return list(firsts.values())


def later_phases(main: Sequence[int], shapes: Sequence[Shape]) -> Iterator[str]:
    """A comb moves along, until every position of its axis has been a tooth.

    Plans that work by chance, row by row, are drawn again if there are few rows.
    """
    if main:
        rows = max(math.prod(shapes[main[0]][:-1]), 1)
        yield from (f"{name}.{i}" for i in range(1, _LUCKY_ROWS // rows) for name in _BY_CHANCE)
    for place, position in enumerate(main, 1):
        shape = shapes[position]
        length = max(shape, default=1)
        lines = max(math.prod(shape) // max(length, 1), 1)
        yield from (f"comb{place}.{i}" for i in range(1, math.ceil(_pitch(length) / lines)))


def meaning(fill: str) -> str:
    """Of the fill of one input."""
    return _MEANINGS.get(fill) or meanings.meaning(fill, "float32")


def filled(fill: str, phase: int, draw: Draw, limits: tuple[float, float]) -> np.ndarray:
    """One input, whose values lie within `limits`."""
    storage, shape = np.dtype(draw.dtype), draw.shape
    if not draw.size:
        return np.zeros(shape, storage)
    draw = replace(draw, shape=shape or (1,))
    if storage == np.bool_:
        return _mask(draw).reshape(shape)
    if not is_float(storage):
        return _integers(draw, storage, *limits).reshape(shape)
    format = float_format(storage)
    with np.errstate(all="ignore"):
        values = _comb(draw, phase) if fill == "comb" else _FILLS[fill](draw, format)
        values = np.where(np.isfinite(values), np.clip(values, -format.max, format.max), values)
        return _confined(values.astype(np.float64), draw, *limits).astype(storage).reshape(shape)


def _confined(values: np.ndarray, draw: Draw, low: float, high: float) -> np.ndarray:
    """Reflects the values at a limit, or draws those between two limits afresh."""
    outside = ~((low <= values) & (values <= high))
    if math.isfinite(low) and math.isfinite(high):
        return np.where(outside, draw.rng.uniform(low, high, draw.shape), values)
    if math.isinf(low) and math.isinf(high):
        return values
    edge, sign = (low, 1) if math.isfinite(low) else (high, -1)
    distance = np.where(np.abs(values) > 0, np.abs(values), draw.rng.uniform(0, 1, draw.shape))
    return np.where(outside, edge + sign * distance, values)


def _mask(draw: Draw) -> np.ndarray:
    mask = draw.rng.random(draw.shape) < draw.rng.choice([0.1, 0.5, 0.9])
    kept = draw.rng.integers(0, draw.shape[-1], (*draw.shape[:-1], 1))
    np.put_along_axis(mask, kept, True, -1)
    return mask


def _integers(draw: Draw, storage: np.dtype, low: float, high: float) -> np.ndarray:
    """Bytes span their type, and wider integers stay small, unless limits say otherwise."""
    least, most = code_range(storage)
    reach = most - least if storage.itemsize == 1 else _SMALL_INTEGERS
    first = int(low) if math.isfinite(low) else max(int(min(high, 0)) - reach, least)
    last = int(high) if math.isfinite(high) else min(max(first, 0) + reach, most)
    values = draw.rng.integers(first, last, draw.shape, storage, endpoint=True)
    return draw.planted(values, [first, last], 2) if draw.size > 2 else values


def _normal(draw: Draw) -> np.ndarray:
    return draw.rng.standard_normal(draw.shape)


def _along_longest(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Each element's position along the longest axis, and the number of its line."""
    axis = len(draw.shape) - 1 - int(np.argmax(draw.shape[::-1]))
    lines = (*draw.shape[:axis], 1, *draw.shape[axis + 1 :])
    return np.indices(draw.shape, sparse=True)[axis], np.arange(math.prod(lines)).reshape(lines)


def _pitch(length: int) -> int:
    return max(math.ceil(length / _TEETH), 4)


def _comb(draw: Draw, phase: int) -> np.ndarray:
    """A few equal teeth in each line, so that one that is dropped or masked stands out."""
    position, line = _along_longest(draw)
    turn, pitch = line + phase * line.size, _pitch(position.size)
    # The ends of the axis come first.
    shift = np.where(turn % 2, turn // 2, position.size - 1 - turn // 2)
    return ((position - shift) % pitch == 0) * draw.rng.uniform(11.5, 12.5, draw.shape)


def _strewn(draw: Draw, per_line: float, background: float = 0.0) -> np.ndarray:
    """About so many normal values along the longest axis, and at most half of any."""
    mask = draw.rng.random(draw.shape) < min(per_line / max(draw.shape), 0.5)
    mask.flat[[0, -1]] = True
    return np.where(mask, _normal(draw), background)


def _plateau(draw: Draw, format: FloatFormat) -> np.ndarray:
    """A few of bfloat16's smallest steps on a high level: E[x²] and E[x]² agree in every bit."""
    rows = (*draw.shape[:-1], 1)
    steps = draw.rng.random(draw.shape) * draw.shape[-1] < draw.rng.uniform(2, 12, rows)
    level = draw.rng.integers(183, 250, rows) | 1
    return level + steps * draw.rng.choice([-1, 1], rows) * max(256 * format.unit, 1)


def _far(draw: Draw, format: FloatFormat) -> np.ndarray:
    return 2.0 ** min(format.precision - 2, 12) * 1.3 + _normal(draw)


def _ramp(draw: Draw, format: FloatFormat) -> np.ndarray:
    """The running maximum keeps moving."""
    position = _along_longest(draw)[0]
    return 4 * position / position.size + _normal(draw) / 8


def _of(fill: Callable[[Draw], np.ndarray]) -> Callable[[Draw, FloatFormat], np.ndarray]:
    return lambda draw, format: fill(draw)


_FILLS: dict[str, Callable[[Draw, FloatFormat], np.ndarray]] = FILLS | {
    "sparse": _of(lambda draw: _strewn(draw, 2)),
    "thin": _of(lambda draw: _strewn(draw, 24)),
    "spiky": _of(lambda draw: 48 * _strewn(draw, 2)),
    "wide": _of(lambda draw: 128 * _normal(draw)),
    "faint": _of(lambda draw: _normal(draw) / 16),
    "small": _of(lambda draw: _normal(draw) * 2.0**-9),
    "minute": _of(lambda draw: _normal(draw) * 2.0**-20),
    "sunken": _of(lambda draw: _normal(draw) - 24),
    "deep": _of(lambda draw: 2 * _normal(draw) - 200),
    "rows": _of(lambda draw: _normal(draw) + draw.rng.uniform(-150, 150, (*draw.shape[:-1], 1))),
    "scales": _of(lambda draw: draw.signs() * np.exp2(draw.rng.uniform(-20, 12, draw.shape))),
    "halves": _of(lambda draw: draw.rng.integers(-16, 17, draw.shape) / 2),
    "islands": _of(lambda draw: _strewn(draw, 3, -120.0)),
    "plateau": _plateau,
    "far": _far,
    "ramp": _ramp,
}
_MEANINGS = {
    "normal": "standard normal values",
    "span": "uniform values from -8 to 8",
    "sparse": "zeros, but for about 2 values in each line",
    "thin": "zeros, but for about 24 values in each line",
    "spiky": "zeros, but for about 2 large values in each line",
    "comb": "zeros, but for evenly spaced values near 12",
    "wide": "normal values times 128",
    "faint": "normal values over 16",
    "small": "normal values times 2^-9",
    "minute": "normal values times 2^-20",
    "sunken": "values near -24",
    "deep": "values near -200",
    "rows": "rows that each have a mean of up to ±150",
    "scales": "magnitudes from 2^-20 to 2^12",
    "halves": "multiples of a half, from -8 to 8",
    "islands": "-120, but for about 3 normal values in each line",
    "plateau": "a high level with a few small steps",
    "far": "normal values on a large mean",
    "ramp": "values that rise along each line",
}

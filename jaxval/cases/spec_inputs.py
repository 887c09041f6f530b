"""The fills of a spec, and how they are dealt to its inputs and kept within their limits.

Nothing is known of what a spec does with each input, so they are tried in turn.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.cases.code_fills import SMALL_INTEGERS
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import real_values
from jaxval.cases.generate import BALANCED
from jaxval.cases.inputs import Input
from jaxval.cases.registry import FillRule, Form, Mix, alike, declare, declare_mix, find, float_fill
from jaxval.cases.row_fills import TOWERING
from jaxval.core.boxes import Box, index_of, shape_of, tiles
from jaxval.core.call import Shape
from jaxval.core.dtypes import BFLOAT16, is_float
from jaxval.core.threads import in_threads

SPEC_FILLS = (
    *("normal", "integers", "positive", "peaked", "amplified", "opposed", "slight", "plateau"),
    *("comb3", "comb1", "sunken", "sparse", "cancelling", "level", "span", "row_means", "thin"),
    *("far", "minute", "comb2", "deep", "scales", "halves", "sparse2", "sparse3", "amplified2"),
    *("plateaus", "islands", "ramp", "ramp2", "scarce"),
)
"""The most telling first: a large function gets only the first few."""
LARGE_INTEGERS = "large_integers"
SCORE_FILLS = ("abyss", "opposed_columns", "towering")
"""For a softmax. The last two are for one whose scores are products."""
OPTIONAL_FILLS = {
    "nonfinite": ("nan", "infinite", "special"),
    "overflow": ("huge", "limits", "all_limits"),
    "subnormal": ("subnormal",),
}
# These fills work by chance, row by row, so they are drawn again until there have been 8 rows.
_BY_CHANCE, _LUCKY_ROWS = ("plateau", "peaked"), 8
_TEETH = 16
# A tensor of more elements than the first is drawn in threads, so many at a time.
_LARGE, _SLAB = 2**20, 2**16


class Roles(NamedTuple):
    """The positions of the inputs that are to be filled, and of the main ones among them."""

    free: list[int]
    main: list[int]

    @classmethod
    def of(cls, inputs: Sequence[Input], shapes: Sequence[Shape], free: list[int]) -> "Roles":
        """The main inputs are the three largest floats. A vector counts only if all are vectors."""
        floats = [i for i in free if i < len(inputs) and is_float(inputs[i].dtype)]
        matrices = [i for i in floats if len(shapes[i]) > 1] or floats
        return cls(free, sorted(sorted(matrices, key=lambda i: -math.prod(shapes[i]))[:3]))

    def assigned(self, fill: str) -> dict[int, str]:
        """The part of `fill` that each free input gets."""
        mix = find(fill).parts
        return dict.fromkeys(self.free, mix.rest) | dict(zip(self.main, mix))

    def distinct(self, fills: Sequence[str]) -> list[str]:
        """`fills` without those that give every input the same as an earlier one."""
        firsts: dict[tuple[str, ...], str] = {}
        for fill in fills:
            firsts.setdefault(tuple(self.assigned(fill).values()), fill)
        return list(firsts.values())

    def later_phases(self, shapes: Sequence[Shape]) -> Iterator[str]:
        """A comb moves along, until every position of its axis has been a tooth."""
        if self.main:
            rows = max(math.prod(shapes[self.main[0]][:-1]), 1)
            yield from (f"{name}.{i}" for i in range(1, _LUCKY_ROWS // rows) for name in _BY_CHANCE)
        for place, position in enumerate(self.main, 1):
            length = max(shapes[position], default=1)
            lines = max(math.prod(shapes[position]) // max(length, 1), 1)
            yield from (f"comb{place}.{i}" for i in range(1, math.ceil(_pitch(length) / lines)))


@np.errstate(all="ignore")
def filled(fill: str, draw: Draw, limits: tuple[float, float], bits: int = 0) -> np.ndarray:
    """One input, within `limits`. Only floats depend on `fill`, and integers may have `bits`."""
    storage, shape = draw.type.storage, draw.shape
    if not draw.size:
        return np.zeros(shape, storage)
    # Each input may be a factor of a product.
    draw = replace(draw, shape=shape or (1,), factors=2, is_for_spec=True)
    if storage == np.bool_:
        return _mask(draw).reshape(shape)
    if not draw.type.is_float:
        return (_large_integers(draw, bits) if bits else _integers(draw, *limits)).reshape(shape)
    if draw.size <= _LARGE or fill not in _drawn_by_rows():
        return _floats(fill, draw, limits).reshape(shape)
    result = np.empty(shape, storage)

    def fill_rows(job: tuple[Box, np.random.Generator]) -> None:
        box, rng = job
        rows = replace(draw, rng=rng, shape=shape_of(box), part_of=(shape, box))
        result[index_of(box)] = _floats(fill, rows, limits)

    slabs = list(tiles(shape, _slab(shape)))
    collections.deque(in_threads(fill_rows, list(zip(slabs, draw.rng.spawn(len(slabs))))), 0)
    return result


@functools.cache
def _drawn_by_rows() -> set[str]:
    """Their forms know where in a tensor they are."""
    return {part for name in (*SPEC_FILLS, *SCORE_FILLS, BALANCED) for part in find(name).parts}


def _slab(shape: Shape) -> Shape:
    """Whole rows, and about as many as stay in the CPU's cache."""
    sizes = [shape[-1]]
    for length in shape[-2::-1]:
        sizes.insert(0, min(max(_SLAB // math.prod(sizes), 1), length))
    return tuple(sizes)


def _floats(fill: str, draw: Draw, limits: tuple[float, float]) -> np.ndarray:
    values, largest = real_values(fill, draw), draw.format.max
    if not np.abs(values).max() <= largest:
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    if any(map(math.isfinite, limits)):
        values = _confined(values.astype(np.float64), draw, *limits)
    # ml_dtypes narrows float32 several times as fast as float64.
    return values.astype(np.float32 if draw.type.bits < 32 else values.dtype).astype(
        draw.type.storage
    )


def _confined(values: np.ndarray, draw: Draw, low: float, high: float) -> np.ndarray:
    """Reflects the values at a limit, or draws those between two limits afresh."""
    outside = ~((low <= values) & (values <= high))
    if math.isfinite(low) and math.isfinite(high):
        return np.where(outside, draw.uniform(low, high), values)
    edge, sign = (low, 1) if math.isfinite(low) else (high, -1)
    distance = np.where(np.abs(values) > 0, np.abs(values), draw.uniform(0, 1))
    return np.where(outside, edge + sign * distance, values)


def _mask(draw: Draw) -> np.ndarray:
    mask = draw.rng.random(draw.shape) < draw.rng.choice([0.1, 0.5, 0.9])
    kept = draw.rng.integers(0, draw.shape[-1], (*draw.shape[:-1], 1))
    np.put_along_axis(mask, kept, True, -1)
    return mask


def _integers(draw: Draw, low: float, high: float) -> np.ndarray:
    """Bytes span their type, and wider integers stay small, unless limits say otherwise."""
    least, most = draw.type.integer_range
    reach = most - least if draw.type.bits <= 8 else SMALL_INTEGERS
    first = int(low) if math.isfinite(low) else max(int(min(high, 0)) - reach, least)
    last = int(high) if math.isfinite(high) else min(max(first, 0) + reach, most)
    values = draw.rng.integers(first, last, draw.shape, draw.type.storage, endpoint=True)
    return draw.planted(values, [first, last], 2) if draw.size > 2 else values


def _large_integers(draw: Draw, bits: int) -> np.ndarray:
    least, most = draw.type.integer_range
    return _integers(draw, max(least, 1 - 2**bits), min(most, 2**bits - 1))


def _pitch(length: int) -> int:
    """The distance between the teeth of a comb."""
    return max(math.ceil(length / _TEETH), 4)


def _along_longest(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Each element's position along the longest axis, and the number of its line."""
    shape, places = draw.whole_shape, list(np.ix_(*draw.box))
    axis = len(shape) - 1 - int(np.argmax(shape[::-1]))
    position, places[axis] = places[axis], np.zeros(1, int)
    return position, np.ravel_multi_index(places, (*shape[:axis], 1, *shape[axis + 1 :]))


def _each_row(draw: Draw) -> tuple[int, ...]:
    return *draw.shape[:-1], 1


@float_fill("comb", "zeros, but for evenly spaced values near 12")
def _comb(draw: Draw) -> np.ndarray:
    """A line has a few equal teeth, so one that is dropped or masked stands out."""
    position, line = _along_longest(draw)
    length = max(draw.whole_shape)
    turn = line + draw.phase * (math.prod(draw.whole_shape) // length)
    # The ends of the axis come first.
    shift = np.where(turn % 2, turn // 2, length - 1 - turn // 2)
    # As a score, a tooth outweighs e^12 of the zeros.
    return ((position - shift) % _pitch(length) == 0) * draw.uniform(11.5, 12.5)


@float_fill("plateau", "a high level with a few small steps")
def _plateau(draw: Draw) -> np.ndarray:
    """E[x²] and E[x]² agree in nearly every bit, so their difference is mostly rounding."""
    rows = _each_row(draw)
    steps = draw.rng.random(draw.shape) * draw.shape[-1] < draw.rng.uniform(2, 12, rows)
    # From 128 to 256, bfloat16's step is 1, and an odd level needs all of its bits. Past 181 the
    # square is above 2^15, where it is rounded most. Below 250, a step stays in that binade.
    level = draw.rng.integers(183, 250, rows) | 1
    height = max(draw.format.unit / BFLOAT16.unit, 1)
    return level + steps * draw.rng.choice([-1, 1], rows) * height


@float_fill("far", "normal values on the largest mean that still shows them")
def _far(draw: Draw) -> np.ndarray:
    # The 1.3 keeps the mean from being a power of two, whose square would be exact.
    return 2.0 ** min(draw.format.precision - 2, 12) * 1.3 + draw.normal()


@float_fill("row_means", "rows that each have a mean of up to ±150")
def _row_means(draw: Draw) -> np.ndarray:
    """A maximum that rows share lets the exp of some of them underflow."""
    return draw.normal() + draw.rng.uniform(-150, 150, _each_row(draw))


@float_fill("ramp", "values that rise along each line", Mix("ramp", "positive"))
def _ramp(draw: Draw) -> np.ndarray:
    """The running maximum keeps moving."""
    position = _along_longest(draw)[0]
    return 4 * position / max(draw.whole_shape) + draw.normal() / 8


@float_fill(
    BALANCED,
    "normal values, but weights over the root of their fan-in, small biases and gains near 1",
    alike(BALANCED),
)
def _balanced(draw: Draw) -> np.ndarray:
    """The draw's span is one deviation to either side of the mean."""
    low, high = draw.span
    return (low + high + (high - low) * draw.normal()) / 2


def _with_columns(value: float, share: float) -> Form:
    """Normal values, but for `value` in the last `share` of each row, and at least once."""

    def form(draw: Draw) -> np.ndarray:
        values = draw.normal()
        values[..., -max(int(share * draw.shape[-1]), 1) :] = value
        return values

    return form


def _one_high_row(draw: Draw) -> np.ndarray:
    values = _with_columns(0, 1 / 2)(draw)
    if values.ndim == 1 or draw.box[-2].stop == draw.whole_shape[-2]:
        last = values[..., -1, :] if values.ndim > 1 else values
        last[last == 0] = TOWERING
    return values


def _halves(draw: Draw) -> np.ndarray:
    return draw.rng.integers(-16, 17, draw.shape) / 2


def _fill(name: str, description: str, form: Form, *others: str) -> None:
    """`others` are the fills of the inputs after the first."""
    declare(FillRule(name, description, form, mix=Mix(name, *others)))


def _scaled(factor: float) -> Form:
    return lambda draw: factor * draw.normal()


_fill("thin", "zeros, but for about 24 values in each line", lambda draw: draw.strewn(24))
_fill("spiky", "zeros, but for about 2 large values in each line", lambda draw: 48 * draw.strewn(2))
_fill("islands", "-120, but for about 3 values in each line", lambda draw: draw.strewn(3, -120.0))
_fill("halves", "multiples of a half, from -8 to 8", _halves, "halves")
_fill("scales", "magnitudes from 2^-20 to 2^12", lambda draw: draw.binades(-20, 12))
_fill("sunken", "values near -24", lambda draw: draw.normal() - 24, "positive", "positive")
_fill("amplified", "normal values times 128", _scaled(128))
_fill("mild", "normal values over 16", _scaled(1 / 16))
# The squares of these two lie just below the usual epsilons, 1e-5 and 1e-12.
_fill("slight", "normal values times 2^-9", _scaled(2.0**-9), "slight", "slight")
_fill("minute", "normal values times 2^-20", _scaled(2.0**-20), "minute", "minute")

declare_mix(LARGE_INTEGERS, "integers as large as the spec can take, and normal floats", "normal")
_fill("high_column", "normal values, but 2,048 at the end of each row", _with_columns(2048, 0))
_fill("low_column", "normal values, but -1,024 at the end of each row", _with_columns(-1024, 0))
_fill("high_columns", "normal values, but 2^15 in half of each row", _with_columns(TOWERING, 1 / 2))
_fill(
    "one_high_row", "normal values, but half of each row is 0, or in the last 2^15", _one_high_row
)

declare_mix("opposed_columns", "products of rows near -2 million", "high_column", "low_column")
declare_mix("peaked", "large values that pick among sparse ones", "spiky", "normal", "sparse")
declare_mix("opposed", "two inputs of opposite signs", "positive", "negative", "positive")
declare_mix("level", "nearly equal weights on positive values", "mild", "mild", "positive")
declare_mix("comb1", "a comb in the first input", "comb")
declare_mix("comb2", "a comb in the second input", "mild", "comb")
declare_mix("comb3", "a comb in the third input", "mild", "mild", "comb")
declare_mix("sparse2", "a second input that is mostly zeros", "normal", "sparse")
declare_mix("sparse3", "mostly zeros in later inputs", "spiky", "normal", "thin", "sparse")
declare_mix("amplified2", "a second input of normal values times 128", "normal", "amplified")
declare_mix("ramp2", "a second input that rises along each line", "positive", "ramp")
declare_mix("plateaus", "a plateau in each of two inputs", "plateau", "plateau")
declare_mix("scarce", "every input has only about 24 values in each line", *alike("thin"))
declare_mix("huge", "a first input as large as the sums can take", "large")
declare_mix("all_limits", "every input is near the limits of its type", *alike("limits"))

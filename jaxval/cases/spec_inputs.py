"""Which fills a spec gets, and how they are dealt to its inputs and kept within their limits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.cases.code_fills import SMALL_INTEGERS
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import real_values
from jaxval.cases.inputs import Input
from jaxval.cases.registry import find
from jaxval.cases.spec_fills import pitch
from jaxval.core.call import Shape
from jaxval.core.dtypes import is_float

SPEC_FILLS = (
    *("normal", "integers", "positive", "peaked", "amplified", "opposed", "slight", "plateau"),
    *("comb3", "comb1", "sunken", "sparse", "cancelling", "level", "span", "row_means", "thin"),
    *("far", "minute", "comb2", "deep", "scales", "halves", "sparse2", "sparse3", "amplified2"),
    *("plateaus", "islands", "ramp", "ramp2", "scarce"),
)
"""The most telling first: a large function gets only the first few."""
OPTIONAL_FILLS = {
    "nonfinite": ("nan", "infinite", "special"),
    "overflow": ("huge", "limits", "all_limits"),
    "subnormal": ("subnormal",),
}
# These fills work by chance, row by row, so they are drawn again until there have been 8 rows.
_BY_CHANCE, _LUCKY_ROWS = ("plateau", "peaked"), 8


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
            yield from (f"comb{place}.{i}" for i in range(1, math.ceil(pitch(length) / lines)))


@np.errstate(all="ignore")
def filled(fill: str, draw: Draw, limits: tuple[float, float]) -> np.ndarray:
    """One input, whose values lie within `limits`. Only floats depend on `fill`."""
    storage, shape = draw.type.storage, draw.shape
    if not draw.size:
        return np.zeros(shape, storage)
    # Each input may be a factor of a product.
    draw = replace(draw, shape=shape or (1,), factors=2, is_for_spec=True)
    if storage == np.bool_:
        return _mask(draw).reshape(shape)
    if not draw.type.is_float:
        return _integers(draw, *limits).reshape(shape)
    values, largest = real_values(fill, draw), draw.format.max
    values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return _confined(values.astype(np.float64), draw, *limits).astype(storage).reshape(shape)


def _confined(values: np.ndarray, draw: Draw, low: float, high: float) -> np.ndarray:
    """Reflects the values at a limit, or draws those between two limits afresh."""
    outside = ~((low <= values) & (values <= high))
    if math.isfinite(low) and math.isfinite(high):
        return np.where(outside, draw.uniform(low, high), values)
    if math.isinf(low) and math.isinf(high):
        return values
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

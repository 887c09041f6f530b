"""Monte Carlo arithmetic: copies of a tensor, each moved as one right kernel's rounding might.

docs/second-judge.md has the reasons for these sizes.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from random import Random

import numpy as np

from jaxval.bounds.enclosure import DRAWS, Drawn
from jaxval.bounds.grid import Array, as_array, is_finite_everywhere
from jaxval.bounds.model import STEPS, Model
from jaxval.bounds.sums import FLOAT8_ACCUMULATOR, Combine, running_roundings
from jaxval.bounds.transforms import WINOGRAD_GROWTH
from jaxval.core.dtypes import FloatFormat

_TABLE_BITS = 13
_LONG_RUN = 16
# Hopper aligns a block of so many float8 products to 13 fraction bits, and truncates.
_FLOAT8_BLOCK, _FLOAT8_STEP = 32, 2.0**-13


@functools.cache
def _table() -> np.ndarray:
    """Normal values, a row for each draw. Each comes with its negative, so no row has a mean."""
    half = np.random.default_rng(0).standard_normal((DRAWS, 2 ** (_TABLE_BITS - 1)))
    return np.concatenate([half, -half], 1)


@functools.cache
def _leaning(kind: str, seed: int) -> np.ndarray:
    amounts = np.random.default_rng([zlib.crc32(kind.encode()), seed]).standard_normal(DRAWS)
    return amounts / np.sqrt(np.mean(amounts**2))


def hashed(x: Array, factor: int) -> Array:
    """A place in the table for each value, by multiply-shift hashing of its float32 bits."""
    product = np.multiply(
        as_array(x, np.float32).view(np.int32), np.uint32(factor | 1).view(np.int32)
    )
    return (product >> (32 - _TABLE_BITS) & 2**_TABLE_BITS - 1).astype(np.intp)


def rounding_spread(x: Array, format: FloatFormat, model: Model) -> Array:
    """That of an error which is uniform within ±u|x|, or that takes away what underflows."""
    size = np.abs(x)
    return size * (format.unit / math.sqrt(3)) + np.minimum(2 * size, model.underflow(format))


class Noise:
    """The random errors of one evaluation. As in rounding, a step's equal values err alike."""

    def __init__(self, seed: int, step: int = 0) -> None:
        self.seed, self._random = seed, Random(seed + (step << 32))

    def leaning(self, kind: str) -> np.ndarray:
        """For each draw, how far all errors of one `kind` lean the same way."""
        return _leaning(kind, self.seed)

    def moved(self, x: Drawn, spread: Array, bias: Array = None, kind: str = "") -> Drawn:
        """`x` with its draws moved by normal errors of that `spread`.

        Each also gets a multiple of `bias`, which is the same in every step of this `kind`.
        """
        spread, bias = _finite(spread), None if bias is None else _finite(bias)
        places = hashed(x.value + spread, self._random.getrandbits(32))
        table, results = np.asarray(_table(), like=as_array(places)), []
        for i, (draw, lean) in enumerate(zip(x.each, self.leaning(kind))):
            result = table[i].take(places, mode="clip")
            result *= spread
            result += draw if bias is None else draw + lean * bias
            results.append(result)
        return Drawn(x.value, results)

    def rounded(self, x: Drawn, format: FloatFormat, model: Model) -> Drawn:
        return self.moved(self.flushed(x, format, model), rounding_spread(x.value, format, model))

    def flushed(self, x: Drawn, format: FloatFormat, model: Model) -> Drawn:
        """All values that underflow are lost together."""
        is_lost = (np.abs(x.value) < model.underflow(format)) & (x.value != 0)
        return self.moved(x, 0.0, is_lost * x.value, "underflow") if np.any(is_lost) else x

    def narrowed(self, x: Drawn, format: FloatFormat) -> Drawn:
        """`x` as an operand of a tensor core, which may be truncated to `format`."""
        spread = rounding_spread(x.value, format, Model())
        return self.moved(x, spread, format.unit / 2 * x.value, "operands")

    def operand(self, value: Array, model: Model) -> Drawn:
        """An input of an operator."""
        x = Drawn(np.asarray(value, np.float64))
        return self.narrowed(x, model.operand_format) if model.operand_format else x

    def summed(
        self,
        combine: Combine,
        operands: Sequence[Drawn],
        count: Array,
        accumulator: FloatFormat,
        stored: FloatFormat,
        model: Model,
        is_transform: bool = False,
        may_truncate: bool = True,
    ) -> Drawn:
        """`combine` of the operands: sums of `count` terms or products, rounded to `stored`."""
        sums = Drawn.combined(combine, operands)
        total = sums.value
        squares = combine(*(np.square(x.value) for x in operands))
        signed = [x.value for x in operands if np.any(x.value < 0)]
        partial = total**2 / 3 + squares / 6  # the mean square of the partial sums
        magnitude = combine(*(np.abs(x.value) for x in operands)) if signed else total
        if signed and all(map(_has_runs, signed)):
            partial += (magnitude**2 - total**2) / 12  # a walk out to half of it, and back
        # Terms of one sign err one way. Random signs leave about 1 / sqrt(count) of that.
        drift = count * total * _finite(np.abs(total) / magnitude) / 4
        if accumulator == FLOAT8_ACCUMULATOR:
            spread, bias = _float8_accumulation(total, partial, drift, count)
        elif may_truncate and accumulator.name != STEPS:
            spread, bias = _truncating_accumulation(total, partial, drift, count, squares)
        else:
            spread, bias = np.sqrt(count / 3 * partial) + np.abs(drift) / 4, drift / 2
        spread, bias = accumulator.unit * spread, accumulator.unit * bias
        variance = spread**2 + rounding_spread(total, stored, model) ** 2
        if (steps := model.steps) and accumulator.unit < steps.unit:
            parts = running_roundings(count, total.size, len(operands) > 1)
            variance += steps.unit**2 / 3 * (np.maximum(squares, total**2 / 2) + parts * partial)
            # Nearly equal parts are rounded alike, by up to a quarter of a unit of the total each.
            variance += _finite(parts * steps.unit * total**3 / (8 * squares * count)) ** 2
            variance += np.minimum(magnitude, count * model.underflow(steps)) ** 2
        if is_transform:
            unit = model.operand_format.unit if model.operand_format else 0.0
            share = WINOGRAD_GROWTH * (math.sqrt(count) * accumulator.unit + unit)
            variance += share**2 * np.maximum(squares, squares.mean())
        variance += np.minimum(magnitude, count * model.underflow(accumulator)) ** 2
        # Nothing is known of a sum that may overflow in some order.
        may_overflow = magnitude > accumulator.max / 2
        if np.any(may_overflow):
            sums = Drawn(total, [np.where(may_overflow, np.nan, draw) for draw in sums.each])
        return self.moved(sums, np.sqrt(variance), bias, "sums")


def _has_runs(x: Array) -> bool:
    """Whether signs seldom change along some line, so that a partial sum may dwarf the total."""
    signs = np.signbit(x)
    long_axes = (axis for axis, size in enumerate(np.shape(x)) if size >= 4 * _LONG_RUN)
    lines = (np.moveaxis(signs, axis, 0) for axis in long_axes)
    return any((each[1:] != each[:-1]).mean(0).min() < 1 / _LONG_RUN for each in lines)


def _truncating_accumulation(
    total: Array, partial: Array, drift: Array, count: Array, squares: Array
) -> tuple[Array, Array]:
    """The spread and the bias, in units u, of an adder that truncates at each term."""
    detour = np.sqrt(np.maximum(partial - total**2 / 3, squares / 4))
    # A tensor core truncates once in 8 terms or more, which shrinks a sum of any signs.
    return count * detour + np.abs(drift), drift + count * total / 32


def _float8_accumulation(
    total: Array, partial: Array, drift: Array, count: Array
) -> tuple[Array, Array]:
    """The same for Hopper's float8 tensor cores, which truncate each product and each block."""
    step = _FLOAT8_STEP / FLOAT8_ACCUMULATOR.unit
    bias = drift + count / _FLOAT8_BLOCK * total / 2
    return step * np.sqrt(3 * count * partial), step * bias


def _finite(x: Array) -> Array:
    return x if is_finite_everywhere(np.abs(x)) else np.where(np.isfinite(x), x, 0.0)

"""Fills for a spec. Nothing is known of what it does with each input, so they are tried in turn."""

import math

import numpy as np

from jaxval.cases.draw import Draw
from jaxval.cases.registry import FillRule, Form, Mix, alike, declare, declare_mix, float_fill
from jaxval.core.dtypes import BFLOAT16

_TEETH = 16


def _fill(name: str, description: str, form: Form, *others: str) -> None:
    """`others` are the fills of the inputs after the first."""
    declare(FillRule(name, description, form, mix=Mix(name, *others)))


def pitch(length: int) -> int:
    """The distance between the teeth of a comb."""
    return max(math.ceil(length / _TEETH), 4)


def _along_longest(draw: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Each element's position along the longest axis, and the number of its line."""
    axis = len(draw.shape) - 1 - int(np.argmax(draw.shape[::-1]))
    lines = (*draw.shape[:axis], 1, *draw.shape[axis + 1 :])
    return np.indices(draw.shape, sparse=True)[axis], np.arange(math.prod(lines)).reshape(lines)


def _each_row(draw: Draw) -> tuple[int, ...]:
    return *draw.shape[:-1], 1


@float_fill("comb", "zeros, but for evenly spaced values near 12")
def _comb(draw: Draw) -> np.ndarray:
    """A line has a few equal teeth, so one that is dropped or masked stands out."""
    position, line = _along_longest(draw)
    turn = line + draw.phase * line.size
    # The ends of the axis come first.
    shift = np.where(turn % 2, turn // 2, position.size - 1 - turn // 2)
    # As a score, a tooth outweighs e^12 of the zeros.
    return ((position - shift) % pitch(position.size) == 0) * draw.uniform(11.5, 12.5)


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
    return 4 * position / position.size + draw.normal() / 8


@float_fill("halves", "multiples of a half, from -8 to 8", Mix("halves", "halves"))
def _halves(draw: Draw) -> np.ndarray:
    return draw.rng.integers(-16, 17, draw.shape) / 2


def _scaled(factor: float) -> Form:
    return lambda draw: factor * draw.normal()


_fill("thin", "zeros, but for about 24 values in each line", lambda draw: draw.strewn(24))
_fill("spiky", "zeros, but for about 2 large values in each line", lambda draw: 48 * draw.strewn(2))
_fill("islands", "-120, but for about 3 values in each line", lambda draw: draw.strewn(3, -120.0))
_fill("scales", "magnitudes from 2^-20 to 2^12", lambda draw: draw.binades(-20, 12))
_fill("sunken", "values near -24", lambda draw: draw.normal() - 24, "positive", "positive")
_fill("amplified", "normal values times 128", _scaled(128))
_fill("mild", "normal values over 16", _scaled(1 / 16))
# The squares of these two lie just below the usual epsilons, 1e-5 and 1e-12.
_fill("slight", "normal values times 2^-9", _scaled(2.0**-9), "slight", "slight")
_fill("minute", "normal values times 2^-20", _scaled(2.0**-20), "minute", "minute")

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

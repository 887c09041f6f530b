"""Fills of two inputs that broadcast, which set the values of one against those of the other."""

import numpy as np

from jaxval.cases.code_fills import integers
from jaxval.cases.draw import Draw
from jaxval.cases.float_fills import floats
from jaxval.cases.registry import FillRule, declare
from jaxval.core.call import Shape

# 46341 is the first integer whose square overflows int32, and 31 the last shift that does not.
_SPECIAL_INTEGERS = (1, 2, 3, 31, 2**15, 46341, 2**16 + 1, 2**24 + 1, 2**31 - 1)


def facing(x: np.ndarray, shape: Shape) -> np.ndarray:
    """An array of `shape` in which each element is one that it meets in `x`."""
    whole = np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))
    if not whole.size:
        return np.zeros(shape, x.dtype)
    first = whole[(0,) * (whole.ndim - len(shape))]
    return np.array(first[tuple(map(slice, shape))])


def _special_values(draw: Draw) -> np.ndarray:
    if not draw.type.is_float:
        values = [0, draw.type.lowest, *_SPECIAL_INTEGERS, *np.negative(_SPECIAL_INTEGERS)]
        return np.array(values).astype(draw.type.storage)
    format = draw.format
    reals = [0.0, format.smallest, format.tiny, 0.5, 1.0, 2.0, 3.0, format.max, np.inf]
    return np.array([np.nan, *reals, *np.negative(reals)], draw.type.storage)


def _pairs(first: Draw, second: Draw) -> tuple[np.ndarray, np.ndarray]:
    values = _special_values(first)
    others = np.repeat(values, len(values)) if first.shape == second.shape else values
    others = np.roll(others, first.rng.integers(len(others)))
    return np.resize(values, first.shape), np.resize(others, second.shape)


def _close(first: Draw, second: Draw) -> tuple[np.ndarray, np.ndarray]:
    x = floats("moderate", first) if first.type.is_float else integers("uniform", first)
    met = facing(x, second.shape)
    signed = np.asarray(np.where(second.rng.random(second.shape) < 0.7, met, -met))
    bits = signed.view(f"i{signed.itemsize}")
    steps = second.rng.choice([0, 0, 1, -1, 2], second.shape).astype(bits.dtype)
    return x, np.asarray(bits + steps * (signed != 0)).view(x.dtype)


declare(
    FillRule("pairs", "special values and limits, each paired with every other", pair=_pairs),
    FillRule("close", "a second input that is ± the first, but for its last bits", pair=_close),
)

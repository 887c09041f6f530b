"""Which blocks the screen may vouch for. NumPy judges every input of all the others."""

import numpy as np

from jaxval.sweeps.measure import Measured
from jaxval.sweeps.screen import NEAREST, Blocks

# The screen may be off by this share of a block's allowance, and is assumed to be.
_SCREEN_ERROR = 1 / 64
_FLOAT64_NOISE = 2.0**-16


@np.errstate(all="ignore")
def cleared(blocks: Blocks, samples: Measured) -> np.ndarray:
    """A mask of the blocks whose samples pass, and whose worst score is safely inside the bound."""
    shape = blocks.columns.shape
    allowance = _least_allowance(samples, shape)
    disagreement = _disagreement(blocks.expected.reshape(-1), samples).reshape(shape).max(1)
    return (
        ~samples.is_wrong.reshape(shape).any(1)
        & (disagreement <= allowance * _SCREEN_ERROR / 2 + _FLOAT64_NOISE)
        & (blocks.score <= np.maximum(allowance * (1 - _SCREEN_ERROR), NEAREST))
    )


def _least_allowance(samples: Measured, shape: tuple[int, ...]) -> np.ndarray:
    """The ULP that the catalogue's bound allows throughout each block, not counting its rounding.

    Where the samples differ, so may the inputs between them: by as much again, and at most by the
    factor of two with which a ULP jumps between binades.
    """
    value, low, high = samples.enclosure.value, samples.enclosure.low, samples.enclosure.high
    ulps = np.nan_to_num(np.minimum(value - low, high - value) / samples.grid.spacing(value))
    # An overflow or a NaN scores zero or infinity, so it needs no allowance and shows none.
    ulps = np.where(np.isfinite(samples.grid.limit(value)), ulps, np.nan).reshape(shape)
    least, most = np.fmin.reduce(ulps, 1), np.fmax.reduce(ulps, 1)
    return np.nan_to_num(np.maximum(least - (most - least), least / 2))


def _disagreement(screened: np.ndarray, samples: Measured) -> np.ndarray:
    """How many ULP the screen's values are from the reference's."""
    value, grid = samples.enclosure.value, samples.grid
    ulps = np.abs(screened - value) / grid.spacing(value)
    is_same_special = (np.isnan(screened) & np.isnan(value)) | (
        np.isinf(grid.limit(value)) & (grid.limit(screened) == grid.limit(value))
    )
    if samples.enclosure.signed_zero:
        ulps[(value == 0) & (np.signbit(screened) != np.signbit(value))] = np.inf
    return np.where(is_same_special, 0.0, np.where(np.isnan(ulps), np.inf, ulps))

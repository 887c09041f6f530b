"""Codes, with the scale and the zero point that a kernel has found for them."""

import numpy as np

from jaxval.bounds.budgets import inner_share, roundings
from jaxval.bounds.codes import REQUANTIZATION_ERROR
from jaxval.bounds.enclosure import Enclosure, around, exactly
from jaxval.bounds.grid import grid_of, nearest_above, nearest_below
from jaxval.bounds.model import Model
from jaxval.bounds.operands import operand, radius_of
from jaxval.core.dtypes import FLOAT32

_CODES = grid_of(np.dtype(np.uint8))
_STEPS = 255


def enclose_dynamic_quantization(x: np.ndarray, model: Model) -> tuple[Enclosure, ...]:
    """Each output is bounded on its own, so the codes may go with any allowed zero point."""
    ball = operand(x, model)
    values, radius = ball.value, radius_of(ball)
    low, high = values.min(initial=0), values.max(initial=0)
    if low == high:
        # The formula divides by zero. ONNX's reference then takes 1/255, and ONNX Runtime 1.
        any_scale = exactly(1.0).also(FLOAT32.tiny, FLOAT32.max, True)
        return exactly(np.zeros(x.shape)), any_scale, exactly(0.0)
    scale = (high - low) / _STEPS
    if not (high - low <= FLOAT32.max and scale >= 2 * FLOAT32.tiny):
        return _unspecified(x.shape), _unspecified(()).also_nan(True), _unspecified(())
    # Where inputs are narrowed or flushed, an end of the range moves no further than one of them.
    of_an_end = np.max(radius)
    scale_share = roundings("range") + inner_share("div") + 2 * of_an_end / (high - low)
    share = (scale_share + inner_share("div")) / (1 - scale_share)
    # A kernel may add the zero point in float32, before it rounds.
    offset = REQUANTIZATION_ERROR * _STEPS
    zero_point = around(-low / scale, share * (of_an_end - low) / scale + of_an_end / scale)
    steps = around(values / scale, (share * (np.abs(values) + radius) + radius) / scale + offset)
    codes = Enclosure(
        steps.value + np.rint(zero_point.value),
        steps.low + nearest_below(zero_point.low, _CODES),
        steps.high + nearest_above(zero_point.high, _CODES),
    )
    return codes, around(scale, scale_share * scale), zero_point


def _unspecified(shape: tuple[int, ...]) -> Enclosure:
    return Enclosure(np.ones(shape), np.full(shape, -np.inf), np.full(shape, np.inf))

"""Inputs as a kernel may see them: rounded to a narrow format, flushed or dequantized."""

from typing import NamedTuple

import numpy as np

from jaxval.bounds.enclosure import Enclosure, around, exactly
from jaxval.bounds.grid import Array, ulp
from jaxval.bounds.model import Model
from jaxval.core.dtypes import FLOAT32, FloatFormat
from jaxval.core.quantized import HostTensor, QArray
from jaxval.reference.quantization import real_values


class Ball(NamedTuple):
    """A value, and how far a kernel's copy of it may be. `radius=None` is no distance at all."""

    value: Array
    radius: Array = None

    def enclosure(self) -> Enclosure:
        """The interval alone. `balls.enclosure` also allows NaN under an infinite radius."""
        return exactly(self.value) if self.radius is None else around(self.value, self.radius)


def operand(tensor: HostTensor, model: Model, channel_axis: int = -1) -> Ball:
    """An input as a ball: its values, and what dequantizing, narrowing or flushing may change."""
    if isinstance(tensor, QArray):
        real = real_values(tensor, channel_axis)
        return Ball(real, _rounding_error(real, FLOAT32))
    ball = narrowed(Ball(np.asarray(tensor, np.float64)), model)
    flushed = flushable(ball.value, model)
    if flushed is None:
        return ball
    return Ball(ball.value, np.where(flushed, np.abs(ball.value), 0.0) + radius_of(ball))


def narrowed(ball: Ball, model: Model) -> Ball:
    """`ball` after rounding or truncation to the declared operand format."""
    if (format := model.operand_format) is None:
        return ball
    if ball.radius is None:
        return Ball(ball.value, _rounding_error(ball.value, format))
    return Ball(ball.value, ball.radius + ulp(np.abs(ball.value) + ball.radius, format))


def flushable(values: Array, model: Model) -> Array:
    """The elements that a kernel may read as zero, or None if there are none."""
    if not model.flushes(FLOAT32):
        return None
    mask = (np.abs(values) < FLOAT32.tiny) & (values != 0)
    return mask if mask.any() else None


def radius_of(ball: Ball) -> Array:
    return 0.0 if ball.radius is None else ball.radius


def _rounding_error(values: Array, format: FloatFormat) -> Array:
    spacing = ulp(values, format)
    steps = values / spacing
    inexact = np.abs(steps - np.rint(steps)) > 0
    if not inexact.any():
        return None
    return np.where(inexact, np.where(np.abs(values) > format.max, np.inf, spacing), 0.0)

"""Norm-wise bounds for convolutions that go through an FFT or Winograd's transform."""

import math

import numpy as np

from jaxval.bounds.budgets import STEPS
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.core.dtypes import FloatFormat

# The largest entry of |A^T| (max|G| * sum|B^T|) for F(4, 3) on the points 0, ±1, ±2 and infinity.
WINOGRAD_GROWTH = 88 / 3


def transform_error(
    images: Array,
    filters: Array,
    extent: tuple[int, ...],
    accumulator: FloatFormat,
    model: Model,
) -> tuple[Array, Array]:
    """The error and the largest intermediate value, for each (image, filter) pair.

    `images` is (N, C, *spatial) and `filters` is (O, I, *taps). `extent` is the padded size.
    """
    channels, taps = filters.shape[1], filters.shape[2:]
    x, w = (
        np.abs(part).reshape(len(part), math.prod(part.shape[1:])) for part in (images, filters)
    )
    if model.algorithm == "fft":
        points = math.prod(2 * size for size in extent)
        size = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
        steps = STEPS["fft level"].amount * math.log2(points) + 2 * channels
        growth = float(points) ** 2
    else:
        axes = min(len(taps), 2)
        growth = WINOGRAD_GROWTH**axes
        size = growth * np.outer(x.max(axis=1, initial=0), w.sum(axis=1))
        steps = STEPS["winograd axis"].amount * axes + 2 * channels * math.prod(taps[:-axes])
    # Both transformed operands may be truncated.
    narrowing = 4 * model.operand_format.unit if model.operand_format else 0.0
    inputs = np.add.outer(x.sum(axis=1), w.sum(axis=1))
    underflow = model.underflow(accumulator) * growth * steps * (1 + inputs)
    return (steps * accumulator.unit + narrowing) * size + underflow, growth * (size + inputs)

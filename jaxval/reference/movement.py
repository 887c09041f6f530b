"""Operators that move data and compute nothing."""

import math
from typing import Any

import numpy as np

from jaxval.core.attributes import Padding, Sizes, spatial_axes
from jaxval.core.quantized import QArray, with_values
from jaxval.reference.arrays import Tensor, padded, widened
from jaxval.reference.quantization import offset_codes


def output_shape(
    x_shape: Sizes,
    *,
    block: Sizes,
    padding: Padding = ((0, 0), (0, 0)),
    layout: str = "NHWC",
    **unused: Any,
) -> Sizes:
    shape = [x_shape[0] * math.prod(block), *x_shape[1:]]
    for axis, step, widths in zip(spatial_axes(layout), block, padding):
        shape[axis] = (shape[axis] + sum(widths)) // step
    return tuple(shape)


def space_to_batch(
    x: Tensor, *, block: Sizes, padding: Padding = ((0, 0), (0, 0)), layout: str = "NHWC"
) -> Tensor:
    """Pads with real zero, then makes a batch of each position within a block, row by row."""
    if isinstance(x, QArray):
        values, zero = np.asarray(x.values), int(offset_codes(0, x.qinfo, x.values.dtype))
    else:
        values, zero = widened(x), 0
    axes = spatial_axes(layout)
    source = padded(values, dict(zip(axes, padding)), zero)
    batches = []
    for position in np.ndindex(*block):
        index = [slice(None)] * source.ndim
        for axis, start, step in zip(axes, position, block):
            index[axis] = slice(start, None, step)
        batches.append(source[tuple(index)])
    return with_values(x, np.concatenate(batches))

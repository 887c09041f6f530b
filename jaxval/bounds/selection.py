"""Results that are one of the inputs: data movement, maxima and minima."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import flushable
from jaxval.core.dtypes import FLOAT32
from jaxval.core.quantized import HostTensor, QArray
from jaxval.reference.quantization import real_values


def enclose_moved(result: HostTensor) -> Enclosure:
    """The reference's `result`, to the bit."""
    return exactly(real_values(result) if isinstance(result, QArray) else result, signed_zero=True)


def requantizable(
    real: Enclosure, sources: Sequence[HostTensor], move: Callable[..., Array]
) -> Enclosure:
    """`real`, where `move` takes elements from `sources` that may each have their own scale."""
    scales = [np.full(x.shape, x.qinfo.scale) for x in sources if isinstance(x, QArray)]
    return replace(real, multiplier=move(*scales)) if scales else real


def enclose_extreme(value: Array, x: HostTensor, model: Model) -> Enclosure:
    """The largest or smallest of some elements of `x`. Either zero may stand for the other."""
    if isinstance(x, QArray):
        return replace(exactly(value), multiplier=x.qinfo.scale)
    # A comparison that reads subnormals as zero may pick any of them.
    tied = np.abs(value) < FLOAT32.tiny
    if not tied.any() or flushable(np.asarray(x, np.float64), model) is None:
        return exactly(value)
    largest = FLOAT32.tiny - FLOAT32.smallest
    return exactly(value).also(-largest, largest, tied)

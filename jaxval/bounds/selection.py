"""Results that are one of the inputs: data movement, maxima and minima."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model
from jaxval.bounds.operands import flushable
from jaxval.core.dtypes import FLOAT32
from jaxval.core.quantized import QArray
from jaxval.reference.quantization import real_values


def enclose_moved(result: Any) -> Enclosure:
    """The reference's `result`, to the bit."""
    return exactly(real_values(result) if isinstance(result, QArray) else result, signed_zero=True)


def requantizable(real: Enclosure, sources: Sequence[Any], move: Callable[..., Array]) -> Enclosure:
    """`real`, where `move` takes elements from `sources` that may each have their own scale."""
    if not isinstance(sources[0], QArray):
        return real
    return replace(real, multiplier=move(*(np.full(x.shape, x.qinfo.scale) for x in sources)))


def enclose_extreme(value: Array, x: Any, model: Model) -> Enclosure:
    """The largest or smallest of some elements of `x`. Either zero may stand for the other."""
    if isinstance(x, QArray):
        return replace(exactly(value), multiplier=x.qinfo.scale)
    # A comparison that reads subnormals as zero may pick any of them.
    tied = np.abs(value) < FLOAT32.tiny
    if not tied.any() or flushable(np.asarray(x, np.float64), model) is None:
        return exactly(value)
    largest = FLOAT32.tiny - FLOAT32.smallest
    return exactly(value).also(-largest, largest, tied)

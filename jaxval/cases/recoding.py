"""Moves a fill's codes under the quantization that a model has for them."""

import numpy as np

from jaxval.core.attributes import Attrs
from jaxval.core.call import Call
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, dtype_of, type_of

OF_A_MODEL = "codes"
"""The key of such a recipe: for each input, None or its dtype, its qinfo and its range of codes."""
# A fill with most of its codes so near its zero point is about that point, and not about the ends.
_NEAR = 3


def recipe_of(call: Call, weights: int | None) -> tuple[tuple[str, tuple[object, ...]], ...]:
    """Weights keep to the codes that they have, which may be 7 bits so that nothing saturates."""

    def described(position: int, x: HostTensor) -> tuple[object, ...] | None:
        if not isinstance(x, QArray):
            return None
        ends = (x.values.min(), x.values.max()) if position == weights else type_of(x).extremes
        return dtype_of(x), x.qinfo, *map(int, ends)

    inputs = tuple(map(described, range(len(call.inputs)), call.inputs))
    return ((OF_A_MODEL, inputs),) if any(inputs) else ()


def recoded(inputs: tuple[HostTensor, ...], recipe: Attrs, terms: int) -> tuple[HostTensor, ...]:
    moved = [
        _moved(x, *wanted) if wanted and isinstance(x, QArray) else x
        for x, wanted in zip(inputs, recipe[OF_A_MODEL])
    ]
    match moved:
        case [QArray() as x, QArray() as w, np.ndarray() as bias] if bias.dtype == np.int32:
            # The bias must leave room in an int32 for the largest sum.
            room = max(np.iinfo(np.int32).max - terms * _reach(x) * _reach(w), 0)
            return x, w, np.clip(bias, -room, room)
    return tuple(moved)


def _moved(x: QArray, dtype: str, qinfo: QuantInfo, low: int, high: int) -> QArray:
    codes, (lowest, highest) = x.values.astype(np.int64), type_of(x).integer_range
    steps = codes - int(np.median(x.qinfo.zero_point))
    if steps.size and np.median(np.abs(steps)) <= _NEAR:
        zero = int(np.median(qinfo.zero_point))
        is_inside = (low <= zero + steps) & (zero + steps <= high)
        values = np.clip(zero + np.where(is_inside, steps, -steps), low, high)
    else:
        values = low + np.rint((codes - lowest) * ((high - low) / (highest - lowest)))
    return QArray(np.asarray(values).astype(element_type(dtype).storage), qinfo)


def _reach(x: QArray) -> int:
    """The most steps that one of its codes may lie from a zero point."""
    ends = x.values.min(initial=0), x.values.max(initial=0)
    return int(np.abs(np.subtract.outer(np.array(ends, int), x.qinfo.zero_point)).max())

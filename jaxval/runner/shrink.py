"""Makes a failing call smaller, for as long as it fails in the same way."""

import time
from collections.abc import Callable, Collection, Iterator

import numpy as np

from jaxval.catalog import Operator
from jaxval.catalog.blocks import sliced, sliced_channels
from jaxval.core.call import Call
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError
from jaxval.core.quantized import QArray, values_of, with_values

_ATTEMPTS, _SECONDS = 400, 4.0
_MOST_PARTS_ZEROED = 16
"""An input is zeroed in halves, then in quarters, and so on down to so many parts."""


def shrink(
    operator: Operator,
    call: Call,
    fails: Callable[[Call], bool],
    fixed: Collection[str],
    may_reshape: bool,
) -> Call:
    """Cuts axes, then drops attributes that are not `fixed`, then zeroes elements."""
    deadline, attempts = time.monotonic() + _SECONDS, 0

    def accepts(candidate: Call) -> bool:
        nonlocal attempts
        if attempts >= _ATTEMPTS or time.monotonic() > deadline:
            return False
        try:
            operator.bind(candidate.inputs, candidate.attrs)
        except UsageError:
            return False
        attempts += 1
        return fails(candidate)

    while may_reshape:
        before = call
        for position, shape in enumerate(call.shapes):
            for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
                while smaller := next(filter(accepts, _cut(operator, call, position, axis)), None):
                    call = smaller
        for name, default in operator.defaults.items():
            if name not in fixed and name != "arithmetic" and call.attrs[name] != default:
                call = next(filter(accepts, [call.with_attrs(**{name: default})]), call)
        if call is before:
            break
    for position, shape in enumerate(call.shapes):
        size = step = int(np.prod(shape))
        while step > max(size // _MOST_PARTS_ZEROED, 1):
            step = (step + 1) // 2
            for start in range(0, size, step):
                call = next(
                    filter(accepts, _zeroed(call, position, slice(start, start + step))), call
                )
    return call


def _cut(operator: Operator, call: Call, position: int, axis: int) -> Iterator[Call]:
    """Shorter versions of one axis, on its own or with the axes of other inputs that match it."""
    size = call.shapes[position][axis]
    if size == 1:
        return
    # A fault in a tile's remainder needs a size just past a power of two.
    half, below_power = (size + 1) // 2, 2 ** ((size - 1).bit_length() - 1)
    ends = [(0, 1), (0, half), (size - half, size), (0, below_power + 1), (0, size - 1), (1, size)]
    partners = [
        (i, other)
        for i, shape in enumerate(call.shapes)
        for other, length in enumerate(shape)
        if i != position and length == size
    ]
    channels = operator.channel_axis(call.attrs) if operator.channel_axis else None
    companions = [[], *([pair] for pair in partners)]
    if len(partners) > 1:
        companions.append(partners)
    for part in (slice(*pair) for pair in dict.fromkeys(ends) if pair[1] - pair[0] < size):
        for others in companions:
            inputs = list(call.inputs)
            for i, along in ((position, axis), *others):
                cut = sliced_channels if along == channels else sliced
                inputs[i] = cut(inputs[i], along, part)
            yield call.with_inputs(*inputs)


def _zeroed(call: Call, position: int, part: slice) -> Iterator[Call]:
    tensor = call.inputs[position]
    values = np.array(values_of(tensor), order="C")
    zero = 0
    if isinstance(tensor, QArray):
        codes = element_type(values.dtype)
        zero = np.clip(np.min(tensor.qinfo.zero_point), codes.lowest, codes.highest)
    if (values.reshape(-1)[part] != zero).any():
        values.reshape(-1)[part] = zero
        inputs = list(call.inputs)
        inputs[position] = with_values(tensor, values)
        yield call.with_inputs(*inputs)

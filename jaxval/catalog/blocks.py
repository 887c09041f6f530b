"""Ways to cut a call into smaller ones, so that a large tensor is judged a block at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import spatial_axes
from jaxval.core.block_formats import extents
from jaxval.core.call import Call, Shape
from jaxval.core.quantized import BlockInfo, HostTensor, QArray, QuantInfo, values_of, with_values

BLOCK_ELEMENTS = 2**17
"""Small enough for a block's float64 temporaries to stay in cache."""


class Block(NamedTuple):
    """A call whose output is the part `positions` of the whole output, along `axis`."""

    call: Call
    axis: int
    positions: slice | np.ndarray


def cuts(size: int, pieces: int) -> list[slice]:
    pieces = max(min(pieces, size), 1)
    return [
        slice(*ends) for ends in itertools.pairwise(size * i // pieces for i in range(pieces + 1))
    ]


def sliced(tensor: HostTensor, axis: int, part: slice) -> HostTensor:
    values = values_of(tensor)
    piece = values[(slice(None),) * (axis % values.ndim) + (part,)]
    if isinstance(tensor, QArray) and isinstance(tensor.qinfo, BlockInfo):
        return QArray(piece, _sliced_scales(tensor.qinfo, values.shape, axis, part))
    return with_values(tensor, piece)


def _sliced_scales(qinfo: BlockInfo, shape: Shape, axis: int, part: slice) -> BlockInfo:
    """A part that starts within a block gets a scale for each of its indices."""
    axis, block = axis % len(shape) - len(shape), list(extents(qinfo.block, len(shape)))
    if np.ndim(qinfo.scale) < -axis or qinfo.scale.shape[axis] == 1:
        return qinfo
    indices = np.arange(shape[axis])[part]
    places = indices // block[axis]
    if np.any(indices[:1] % block[axis]):
        block[axis] = 1
    scale, zero_point = (
        x.take(places[:: block[axis]], axis) if x.ndim else x
        for x in (qinfo.scale, qinfo.zero_point)
    )
    return replace(qinfo, scale=scale, zero_point=zero_point, block=tuple(block))


def sliced_channels(tensor: HostTensor, axis: int, part: slice) -> HostTensor:
    """As `sliced`, along the axis that a per-channel scale follows."""
    piece = sliced(tensor, axis, part)
    if not isinstance(tensor, QArray) or not tensor.qinfo.per_channel:
        return piece
    scale, zero_point = np.broadcast_arrays(tensor.qinfo.scale, tensor.qinfo.zero_point)
    return QArray(values_of(piece), QuantInfo(scale[part], zero_point[part]))


def along(
    call: Call,
    pieces: int,
    axes: Mapping[int, int],
    output_axis: int,
    cut: Callable[[HostTensor, int, slice], HostTensor] = sliced_channels,
) -> list[Block]:
    """Cuts an axis that the operator treats alike. `axes` gives it for each input that has it."""
    position, axis = next(iter(axes.items()))
    found = []
    for part in cuts(call.shapes[position][axis], pieces):
        inputs = [
            cut(tensor, axes[i], part) if i in axes else tensor
            for i, tensor in enumerate(call.inputs)
        ]
        found.append(Block(call.with_inputs(*inputs), output_axis, part))
    return found


def along_any(call: Call, pieces: int, axes: Iterable[int], inputs: int = 1) -> list[Block]:
    """Cuts the first of `axes` that can be cut. The output and the first `inputs` all have them."""
    for axis in axes:
        if call.shapes[0][axis] > 1:
            return along(call, pieces, dict.fromkeys(range(inputs), axis), axis)
    return []


def elementwise(call: Call, pieces: int, whole: int = 0) -> list[Block]:
    """For inputs that broadcast against each other, but for their last `whole` axes."""
    rank = max(map(len, call.shapes))
    for axis in range(-rank, -whole):
        axes = {i: axis for i, s in enumerate(call.shapes) if len(s) >= -axis and s[axis] > 1}
        if axes:
            return along(call, pieces, axes, rank + axis, sliced)
    return []


def across_planes(call: Call, pieces: int) -> list[Block]:
    """Cuts the batch or else the channels, for an operator that mixes neither."""
    axis = 0 if call.shapes[0][0] > 1 else call.attrs["layout"].index("C")
    return along(call, pieces, {0: axis}, axis)


def across_windows(
    call: Call, pieces: int, output_shape: Shape, extents: Shape, strides: Shape
) -> list[Block]:
    """Cuts a spatial axis into pieces that overlap by a window, and mends `padding` to suit."""
    padding, found = call.attrs["padding"], []
    for i, axis in enumerate(spatial_axes(call.attrs["layout"])):
        size, outputs, (before, after) = call.shapes[0][axis], output_shape[axis], padding[i]
        # Each piece is at least twice as long as what it shares with its neighbours.
        count = min(pieces, outputs, size // (2 * (extents[i] + before + after + strides[i])))
        if count < 2:
            continue
        for part in cuts(outputs, count):
            start = part.start * strides[i] - before
            stop = (part.stop - 1) * strides[i] + extents[i] - before
            is_last = part.stop == outputs
            ends = max(-start, 0), after if is_last else max(stop - size, 0)
            x = sliced(call.inputs[0], axis, slice(max(start, 0), size if is_last else stop))
            piece = call.with_attrs(padding=(*padding[:i], ends, *padding[i + 1 :]))
            found.append(Block(piece.with_inputs(x, *call.inputs[1:]), axis, part))
        break
    return found


def reduced_parts(tensor: HostTensor, axes: Shape) -> Iterator[HostTensor]:
    """Pieces of `tensor`, cut along `axes`, for sums that are too long to widen at once."""
    size = math.prod(tensor.shape)
    axis = max(axes, key=lambda axis: tensor.shape[axis], default=None)
    if size <= 4 * BLOCK_ELEMENTS or axis is None or tensor.shape[axis] == 1:
        yield tensor
        return
    for part in cuts(tensor.shape[axis], size // BLOCK_ELEMENTS):
        yield from reduced_parts(sliced(tensor, axis, part), axes)

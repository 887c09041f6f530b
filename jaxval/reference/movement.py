"""Operators that move data and compute nothing."""

import math

import numpy as np

from jaxval.core.attributes import Padding, Sizes, spatial_axes
from jaxval.core.quantized import HostTensor, values_of, with_values
from jaxval.reference.arrays import picked
from jaxval.reference.quantization import padded_with


def output_shape(
    x_shape: Sizes, *, block: Sizes, padding: Padding, layout: str = "NHWC", **unused: object
) -> Sizes:
    shape = [x_shape[0] * math.prod(block), *x_shape[1:]]
    for axis, step, widths in zip(spatial_axes(layout), block, padding):
        shape[axis] = (shape[axis] + sum(widths)) // step
    return tuple(shape)


def space_to_batch(
    x: HostTensor, *, block: Sizes, padding: Padding = ((0, 0), (0, 0)), layout: str = "NHWC"
) -> HostTensor:
    """Pads height and width with zero, then makes a batch of each position in a `block`."""
    axes = spatial_axes(layout)
    source = values_of(padded_with(x, dict(zip(axes, padding)), 0))
    batches = []
    for position in np.ndindex(*block):
        index = [slice(None)] * source.ndim
        for axis, start, step in zip(axes, position, block):
            index[axis] = slice(start, None, step)
        batches.append(source[tuple(index)])
    return with_values(x, np.concatenate(batches))


def batch_to_space_shape(x_shape: Sizes, *, block: Sizes, crops: Padding, layout: str) -> Sizes:
    shape = [x_shape[0] // math.prod(block), *x_shape[1:]]
    for axis, step, widths in zip(spatial_axes(layout), block, crops):
        shape[axis] = shape[axis] * step - sum(widths)
    return tuple(shape)


def batch_to_space(
    x: HostTensor, *, block: Sizes, crops: Padding = ((0, 0), (0, 0)), layout: str = "NHWC"
) -> HostTensor:
    """The inverse of `space_to_batch`, with `crops` in place of its padding."""
    shape = batch_to_space_shape(x.shape, block=block, crops=crops, layout=layout)
    at = _places(shape, layout)
    at["H"], row = np.divmod(at["H"] + crops[0][0], block[0])
    at["W"], column = np.divmod(at["W"] + crops[1][0], block[1])
    at["N"] = (row * block[1] + column) * shape[0] + at["N"]
    return picked(x, [at[axis] for axis in layout])


def space_to_depth_shape(x_shape: Sizes, *, block: int, layout: str, **unused: object) -> Sizes:
    size = dict(zip(layout, x_shape))
    size.update(H=size["H"] // block, W=size["W"] // block, C=size["C"] * block**2)
    return tuple(size.values())


def space_to_depth(
    x: HostTensor, *, block: int, mode: str = "DCR", layout: str = "NHWC"
) -> HostTensor:
    """Moves each square of `block` by `block` cells to the channels.

    The new channels are ordered by position first in `mode` "DCR", and by channel first in "CRD".
    """
    shape = space_to_depth_shape(x.shape, block=block, layout=layout)
    at = _places(shape, layout)
    if mode == "DCR":
        position, at["C"] = np.divmod(at["C"], x.shape[layout.index("C")])
    else:
        at["C"], position = np.divmod(at["C"], block**2)
    at.update(H=at["H"] * block + position // block, W=at["W"] * block + position % block)
    return picked(x, [at[axis] for axis in layout])


def depth_to_space_shape(x_shape: Sizes, *, block: int, layout: str, **unused: object) -> Sizes:
    size = dict(zip(layout, x_shape))
    size.update(H=size["H"] * block, W=size["W"] * block, C=size["C"] // block**2)
    return tuple(size.values())


def depth_to_space(
    x: HostTensor, *, block: int, mode: str = "DCR", layout: str = "NHWC"
) -> HostTensor:
    """The inverse of `space_to_depth`. CRD is PyTorch's pixel_shuffle."""
    shape = depth_to_space_shape(x.shape, block=block, layout=layout)
    at = _places(shape, layout)
    (at["H"], row), (at["W"], column) = (np.divmod(at[axis], block) for axis in "HW")
    position, channels = row * block + column, shape[layout.index("C")]
    at["C"] = position * channels + at["C"] if mode == "DCR" else at["C"] * block**2 + position
    return picked(x, [at[axis] for axis in layout])


def channel_shuffle(x: HostTensor, *, groups: int, layout: str = "NHWC") -> HostTensor:
    """Takes one channel from each of `groups` equal groups in turn."""
    at = _places(x.shape, layout)
    member, group = np.divmod(at["C"], groups)
    at["C"] = group * (x.shape[layout.index("C")] // groups) + member
    return picked(x, [at[axis] for axis in layout])


def _places(shape: Sizes, layout: str) -> dict[str, np.ndarray]:
    """By the name of each axis, the index of every output. An operator maps them to its input."""
    return dict(zip(layout, np.indices(shape, sparse=True)))

"""What the records of operators that slide a window over an image share."""

import math
from collections.abc import Iterable

from jaxval.catalog.common import LAYOUTS, Dimensions, shape_in
from jaxval.core.attributes import Attrs, Choice, Parser, parse_ints, parse_padding, spatial_axes
from jaxval.core.call import Shape


def attributes(rank: int) -> dict[str, Parser]:
    steps = dict.fromkeys(("stride", "dilation"), parse_ints(rank, minimum=1))
    return steps | {"padding": parse_padding(rank), "layout": Choice(*LAYOUTS[rank])}


def on_every_axis(rank: int, **attrs: int | Shape) -> Attrs:
    """Attributes that have the same entry for each spatial axis."""
    return {name: (entry,) * rank for name, entry in attrs.items()}


def extents(taps: Iterable[int], attrs: Attrs) -> Shape:
    """How far a dilated window of so many `taps` reaches along each axis."""
    return tuple((count - 1) * step + 1 for count, step in zip(taps, attrs["dilation"]))


def cells(shape: Shape, attrs: Attrs) -> Shape:
    """The size of each spatial axis."""
    return tuple(shape[axis] for axis in spatial_axes(attrs["layout"]))


def padded(shape: Shape, attrs: Attrs) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(cells(shape, attrs), attrs["padding"]))


def input_shape(sizes: Dimensions, attrs: Attrs, reach: Shape, strides: Shape) -> Shape:
    """The shape in which about as many windows fit along each spatial axis as `sizes` says.

    Up to `sizes["spare"]` cells at the end are in no window.
    """
    layout, found = attrs["layout"], dict(sizes)
    for axis, extent, stride, pair in zip(spatial_axes(layout), reach, strides, attrs["padding"]):
        spare = sizes.get("spare", 1) % stride
        size = (sizes[layout[axis]] - 1) * stride + extent - sum(pair) + spare
        found[layout[axis]] = size if size >= 1 else size + stride * math.ceil((1 - size) / stride)
    return shape_in(layout, found)


def growth(attrs: Attrs, strides: Shape, channels: int = 1) -> Shape:
    """The steps by which an input may grow, so that only the number of windows changes."""
    layout = attrs["layout"]
    steps = dict(zip(spatial_axes(layout), strides)) | {layout.index("C"): channels}
    return tuple(steps.get(axis, 1) for axis in range(len(layout)))

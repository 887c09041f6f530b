"""Resizing of images."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import Sizes, spatial_axes
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.reference.arrays import along, quietly, widened
from jaxval.reference.quantization import centered, stored_like

Scales = tuple[float, ...] | None

ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Samples(NamedTuple):
    """Where the outputs fall along one axis of the input, `step` cells apart."""

    axis: int
    positions: np.ndarray
    step: float


@quietly
def resize(
    x: HostTensor,
    *,
    size: Sizes | None = None,
    scale: Scales = None,
    method: str = "bilinear",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> HostTensor:
    """Height and width resampled to `size`, or by `scale`. Edge cells repeat beyond the edge.

    `coordinates` and `rounding` are ONNX's coordinate_transformation_mode and nearest_mode.
    """
    grid = samples(x.shape, size=size, scale=scale, coordinates=coordinates, layout=layout)
    values = centered(x) if isinstance(x, QArray) else widened(x)
    if method == "nearest":
        result = pick(values, grid, [ROUNDINGS[rounding](each.positions) for each in grid])
    else:
        result = interpolate(values, grid)
    if not isinstance(x, QArray):
        return result
    return stored_like(x, result * x.qinfo.scale, out_qinfo)


def output_shape(
    x_shape: Sizes, *, size: Sizes | None, scale: Scales, layout: str, **unused: object
) -> Sizes:
    axes = spatial_axes(layout)
    scaled = [math.floor(x_shape[axis] * factor) for axis, factor in zip(axes, scale or ())]
    lengths = dict(zip(axes, size or scaled))
    return tuple(lengths.get(axis, length) for axis, length in enumerate(x_shape))


def samples(
    x_shape: Sizes,
    *,
    size: Sizes | None,
    scale: Scales,
    coordinates: str,
    layout: str,
    **unused: object,
) -> list[Samples]:
    """Each position takes one division, so that whole numbers and halves come out exact."""
    shape, grid = output_shape(x_shape, size=size, scale=scale, layout=layout), []
    for i, axis in enumerate(spatial_axes(layout)):
        cells, outputs = (1, scale[i]) if scale else (x_shape[axis], shape[axis])
        if coordinates == "align_corners":
            cells, outputs = x_shape[axis] - 1, max(shape[axis] - 1, 1)
        is_centered = coordinates == "half_pixel" or (
            coordinates == "pytorch_half_pixel" and shape[axis] > 1
        )
        offset = 0.5 if is_centered else 0.0
        positions = (np.arange(shape[axis]) + offset) * cells / outputs - offset
        grid.append(Samples(axis, positions, cells / outputs))
    return grid


def pick(x: np.ndarray, grid: Sequence[Samples], cells: Sequence[np.ndarray]) -> np.ndarray:
    """The elements at whole-numbered `cells` along each axis, or at the nearest edge."""
    for each, indices in zip(grid, cells):
        x = x.take(indices.astype(np.intp), each.axis, mode="clip")
    return x


@quietly
def interpolate(x: np.ndarray, grid: Sequence[Samples]) -> np.ndarray:
    """The sum of the surrounding cells, each weighted by nearness. A weight of zero is skipped."""
    positions = [np.clip(each.positions, 0, x.shape[each.axis] - 1) for each in grid]
    total = np.zeros(())
    for cells in itertools.product(*((np.floor(p), np.floor(p) + 1) for p in positions)):
        weight = math.prod(
            along(each.axis, 1 - np.abs(position - cell), x.ndim)
            for each, position, cell in zip(grid, positions, cells)
        )
        total = total + np.where(weight > 0, weight * pick(x, grid, cells), 0.0)
    return total

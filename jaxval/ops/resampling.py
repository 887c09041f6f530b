"""Resizing of images."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxval.core.attributes import Sizes, spatial_axes
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.jitted import jitted
from jaxval.ops.values import stored_like, working_values

# Whether a position that lies `fraction` past a cell takes the next one.
_MOVES_UP = {
    "round_prefer_floor": lambda fraction: fraction > 0.5,
    "round_prefer_ceil": lambda fraction: fraction >= 0.5,
    "floor": lambda fraction: False,
    "ceil": lambda fraction: fraction > 0,
}


@jitted
def resize(
    x: DeviceTensor,
    *,
    size: Sizes | None,
    scale: tuple[float, ...] | None,
    method: str,
    coordinates: str,
    rounding: str,
    mixed_precision: bool,
    layout: str,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> DeviceTensor:
    sources = {
        axis: _sources(x.shape[axis], size[i] if size else 0, scale[i] if scale else 0, coordinates)
        for i, axis in enumerate(spatial_axes(layout))
    }
    if method == "nearest":
        y = values_of(x)
        for axis, (cell, fraction) in sources.items():
            y = _take(y, cell + _MOVES_UP[rounding](fraction), axis)
        if isinstance(x, QArray) and out_qinfo:
            return stored_like(x, working_values(QArray(y, x.qinfo)), out_qinfo)
        return y
    y = working_values(x, mixed_precision)
    for axis, (cell, fraction) in sources.items():
        y = _blend(y, cell, fraction, axis)
    return stored_like(x, y, out_qinfo)


def _sources(cells: int, size: int, scale: float, coordinates: str) -> tuple[np.ndarray, ...]:
    """For each output, the input cell at or before it and how far past that cell it lies.

    Either `size` or `scale` is 0. Positions are counted in half cells, so that ties are exact.
    """
    size = size or int(cells * scale)
    halves: np.ndarray = 2 * np.arange(size)
    is_centered = coordinates.endswith("half_pixel") and (size > 1 or coordinates == "half_pixel")
    shift = 1 if is_centered else 0
    if coordinates == "align_corners":
        numerator, denominator = halves * (cells - 1), 2 * max(size - 1, 1)
    elif scale:
        numerator, denominator = (halves + shift) / scale - shift, 2
    else:
        numerator, denominator = (halves + shift) * cells - shift * size, 2 * size
    cell, remainder = np.divmod(np.clip(numerator, 0, (cells - 1) * denominator), denominator)
    return cell, remainder / denominator


def _take(x: jax.Array, cells: np.ndarray, axis: int) -> jax.Array:
    return x.at[(slice(None),) * axis + (cells.astype(np.int32),)].get(
        mode="promise_in_bounds", indices_are_sorted=True, wrap_negative_indices=False
    )


def _blend(x: jax.Array, cell: np.ndarray, fraction: np.ndarray, axis: int) -> jax.Array:
    weight = np.expand_dims(fraction, [other for other in range(x.ndim) if other != axis])
    before, after = _take(x, cell, axis), _take(x, cell + (fraction > 0), axis)
    blended = before * (1 - weight).astype(x.dtype) + after * weight.astype(x.dtype)
    # A weight of zero would turn an infinity into NaN.
    return blended if fraction.all() else jnp.where(weight > 0, blended, before)

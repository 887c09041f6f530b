"""Operators that rearrange a tensor of any rank."""

import jax.numpy as jnp
from jax import lax

from jaxval.core.attributes import Ends, Padding, Sizes
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.jitted import jitted
from jaxval.ops.tables import map_codes
from jaxval.ops.values import stored_like

__all__ = ["concatenate", "pad", "reverse", "strided_slice", "tile", "transpose"]


@jitted
def pad(
    x: DeviceTensor, *, padding: Padding, mode: str = "constant", value: float = 0.0
) -> DeviceTensor:
    """Adds (before, after) cells to every axis, as `numpy.pad` does in the same `mode`.

    `value` is a real number, even if `x` is quantized.
    """
    if mode != "constant":
        return jnp.pad(values_of(x), padding, mode) if padding else values_of(x)
    number = jnp.asarray(value, None if isinstance(x, QArray) else x.dtype)
    # Without the barrier, XLA quantizes the value again for each element.
    fill = lax.optimization_barrier(stored_like(x, number, None))
    return lax.pad(values_of(x), fill, [(*pair, 0) for pair in padding])


@jitted
def concatenate(
    *xs: DeviceTensor, axis: int, out_qinfo: QuantInfo | None = None, arithmetic: str | None = None
) -> DeviceTensor:
    """Joins tensors along `axis`. Quantized ones are requantized to `out_qinfo`."""
    if isinstance(xs[0], QArray):
        out_qinfo = out_qinfo or xs[0].qinfo
    parts = [
        map_codes(lambda real: real, x, out_qinfo, None) if isinstance(x, QArray) else x for x in xs
    ]
    return lax.concatenate(parts, axis % xs[0].ndim)


@jitted
def strided_slice(
    x: DeviceTensor, *, begin: Ends, end: Ends, stride: Sizes | None = None
) -> DeviceTensor:
    """x[begin:end:stride] on each of the leading axes, as Python reads it, None included."""
    values = values_of(x)
    for axis, part in enumerate(map(slice, begin, end, stride or [1] * len(begin))):
        size = values.shape[axis]
        start, stop, step = part.indices(size)
        if step < 0:
            values = lax.rev(values, (axis,))
            start, stop, step = size - 1 - start, size - 1 - stop, -step
        values = lax.slice_in_dim(values, start, max(start, stop), min(step, size + 1), axis)
    return values


@jitted
def transpose(x: DeviceTensor, *, permutation: Sizes | None = None) -> DeviceTensor:
    """Axis i of the output is axis permutation[i] of `x`. None reverses the axes."""
    return jnp.transpose(values_of(x), permutation)


@jitted
def tile(x: DeviceTensor, *, repeats: Sizes) -> DeviceTensor:
    """Lays `repeats[i]` copies of `x` side by side along each axis i."""
    return jnp.tile(values_of(x), repeats)


@jitted
def reverse(x: DeviceTensor, *, axes: Sizes) -> DeviceTensor:
    """Reverses the order of the elements along `axes`."""
    return lax.rev(values_of(x), [axis % x.ndim for axis in axes])

"""Operators that rearrange a tensor of any rank."""

import jax.numpy as jnp
from jax import lax

from jaxval.core.attributes import Ends, Padding, Sizes
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.jitted import jitted
from jaxval.ops.values import map_codes, stored_like


@jitted
def pad(x: DeviceTensor, *, padding: Padding, mode: str, value: float) -> DeviceTensor:
    if mode != "constant":
        return jnp.pad(values_of(x), padding, mode) if padding else values_of(x)
    number = jnp.asarray(value, None if isinstance(x, QArray) else x.dtype)
    # Without the barrier, XLA quantizes the value again for each element.
    fill = lax.optimization_barrier(stored_like(x, number, None))
    return lax.pad(values_of(x), fill, [(*pair, 0) for pair in padding])


@jitted
def concatenate(
    *xs: DeviceTensor, axis: int, out_qinfo: QuantInfo | None, arithmetic: str | None
) -> DeviceTensor:
    if isinstance(xs[0], QArray):
        out_qinfo = out_qinfo or xs[0].qinfo
    parts = [
        map_codes(lambda real: real, x, out_qinfo, None) if isinstance(x, QArray) else x for x in xs
    ]
    return lax.concatenate(parts, axis % xs[0].ndim)


@jitted
def strided_slice(x: DeviceTensor, *, begin: Ends, end: Ends, stride: Sizes | None) -> DeviceTensor:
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
def transpose(x: DeviceTensor, *, permutation: Sizes | None) -> DeviceTensor:
    return jnp.transpose(values_of(x), permutation)


@jitted
def tile(x: DeviceTensor, *, repeats: Sizes) -> DeviceTensor:
    return jnp.tile(values_of(x), repeats)


@jitted
def reverse(x: DeviceTensor, *, axes: Sizes) -> DeviceTensor:
    return lax.rev(values_of(x), [axis % x.ndim for axis in axes])

"""Convolution, with bias and activation fused."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.activations import Activation
from jaxval.core.attributes import AttrValue, spatial_axes, weight_layout
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.correlation import Correlation
from jaxval.ops.jitted import jitted
from jaxval.ops.products import by_bytes, finish
from jaxval.ops.values import float_accumulator


def _correlation(x: DeviceTensor, *, groups: int | None, **geometry: AttrValue) -> Correlation:
    return Correlation(groups=groups or x.shape[geometry["layout"].index("C")], **geometry)


def _convolve(
    x: DeviceTensor,
    w: DeviceTensor,
    bias: jax.Array | None = None,
    *,
    activation: Activation,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    groups: int | None = 1,
    **geometry: AttrValue,
) -> DeviceTensor:
    correlation = _correlation(x, groups=groups, **geometry)
    values, weights = values_of(x), values_of(w)
    is_bare = bias is None and activation is None and correlation.groups == 1
    if isinstance(x, QArray) and isinstance(w, QArray):
        total = by_bytes(correlation.of_codes, x, w)
    elif is_bare and values.dtype == jnp.bfloat16:
        # cuDNN adds in float32 whatever the output, and is faster if it does the rounding.
        return lax.platform_dependent(
            cuda=lambda: correlation.of_floats(values, weights, values.dtype),
            default=lambda: correlation.of_floats(values, weights, np.float32).astype(values.dtype),
        )
    else:
        accumulator = float_accumulator(values.dtype, mixed_precision)
        total = correlation.of_floats(values, weights, accumulator)
    if values.dtype == np.float16:
        # Left to round to float16 itself, cuDNN turns -inf into 0.
        total = lax.optimization_barrier(total)
    return finish(total, (x, w, bias), correlation.channel_axis, activation, out_qinfo, arithmetic)


conv2d = jitted(_convolve, "conv2d")
conv3d = jitted(_convolve, "conv3d")


@jitted
def conv_transpose2d(
    x: DeviceTensor, w: DeviceTensor, bias: jax.Array | None = None, **attrs: AttrValue
) -> DeviceTensor:
    layout, dilation, padding = attrs["layout"], attrs["dilation"], attrs["padding"]
    output_padding = attrs.pop("output_padding")
    w = _mirrored(w, layout, attrs["groups"] or x.shape[layout.index("C")])
    taps = [w.shape[axis] for axis in spatial_axes(weight_layout(layout))]
    margins = tuple(
        ((count - 1) * step - before, (count - 1) * step - after + extra)
        for count, step, (before, after), extra in zip(taps, dilation, padding, output_padding)
    )
    # JAX 0.10 gets some negative paddings wrong on the CPU, so the result is cropped instead.
    added = tuple((max(before, 0), max(after, 0)) for before, after in margins)
    attrs.update(stride=(1, 1), padding=added, input_dilation=attrs["stride"])
    y = values_of(_convolve(x, w, bias, **attrs))
    for axis, (before, after) in zip(spatial_axes(layout), margins):
        y = lax.slice_in_dim(y, max(-before, 0), y.shape[axis] + min(after, 0), axis=axis)
    return y


@jitted
def integer_conv2d(x: QArray, w: QArray, **geometry: AttrValue) -> jax.Array:
    return _correlation(x, **geometry).of_codes(x, w).astype(np.int32)


def _mirrored(w: DeviceTensor, layout: str, groups: int) -> DeviceTensor:
    """The weights of a transposed convolution, as those of a plain one on the dilated input."""
    order = weight_layout(layout, transposed=True)
    inputs, outputs = order.index("I"), order.index("O")
    blocks = jnp.moveaxis(jnp.flip(values_of(w), spatial_axes(order)), (inputs, outputs), (0, 1))
    blocks = blocks.reshape(groups, -1, *blocks.shape[1:]).swapaxes(1, 2)
    values = jnp.moveaxis(blocks.reshape(-1, *blocks.shape[2:]), (0, 1), (inputs, outputs))
    if not isinstance(w, QArray):
        return values
    return QArray(values, jax.tree.map(lambda x: jnp.tile(x, groups) if x.ndim else x, w.qinfo))

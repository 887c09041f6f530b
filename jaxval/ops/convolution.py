"""Convolution, with bias and activation fused."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxval.core.activations import Activation
from jaxval.core.attributes import Padding, Sizes, spatial_axes, weight_layout
from jaxval.core.quantized import DeviceTensor, QArray, QuantInfo, values_of
from jaxval.ops.correlation import Correlation
from jaxval.ops.jitted import jitted
from jaxval.ops.products import Operands, finish
from jaxval.ops.values import float_accumulator

__all__ = ["conv2d", "conv3d", "conv_transpose2d"]


@jitted
def conv2d(
    x: DeviceTensor,
    w: DeviceTensor,
    bias: jax.Array | None = None,
    *,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    groups: int | None = 1,
    activation: Activation = None,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> DeviceTensor:
    """activation(the cross-correlation of `x` with `w`, plus `bias`).

    `w` is HWIO, or OIHW with NCHW, where I counts the input channels of one of the `groups`.
    `groups=None` is depthwise. With codes, `bias` is int32, in units of both scales' product.
    """
    groups = groups or x.shape[layout.index("C")]
    correlation = Correlation(layout, stride, padding, dilation, groups)
    return _convolve((x, w, bias), correlation, activation, mixed_precision, out_qinfo, arithmetic)


@jitted
def conv3d(
    x: DeviceTensor,
    w: DeviceTensor,
    bias: jax.Array | None = None,
    *,
    stride: Sizes = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    dilation: Sizes = (1, 1, 1),
    activation: Activation = None,
    mixed_precision: bool = True,
    layout: str = "NDHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> DeviceTensor:
    """As `conv2d` with one group, over depth as well. `w` is DHWIO, or OIDHW with NCDHW."""
    correlation = Correlation(layout, stride, padding, dilation)
    return _convolve((x, w, bias), correlation, activation, mixed_precision, out_qinfo, arithmetic)


@jitted
def conv_transpose2d(
    x: DeviceTensor,
    w: DeviceTensor,
    bias: jax.Array | None = None,
    *,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    output_padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    groups: int | None = 1,
    activation: Activation = None,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> DeviceTensor:
    """The transpose of `conv2d`: each input cell adds its multiple of `w` to a window.

    `w` is HWOI, or IOHW with NCHW, where O counts the output channels of one group. `padding` crops
    the result, and `output_padding` adds cells at its end. Bias and activation follow.
    """
    groups = groups or x.shape[layout.index("C")]
    w = _mirrored(w, layout, groups)
    taps = [w.shape[axis] for axis in spatial_axes(weight_layout(layout))]
    margins = tuple(
        ((count - 1) * step - before, (count - 1) * step - after + extra)
        for count, step, (before, after), extra in zip(taps, dilation, padding, output_padding)
    )
    # JAX 0.10 gets some negative paddings wrong on the CPU, so the result is cropped instead.
    added = tuple((max(before, 0), max(after, 0)) for before, after in margins)
    correlation = Correlation(layout, (1,) * len(taps), added, dilation, groups, stride)
    y = _convolve((x, w, bias), correlation, activation, mixed_precision, out_qinfo, arithmetic)
    for axis, (before, after) in zip(spatial_axes(layout), margins):
        y = lax.slice_in_dim(y, max(-before, 0), y.shape[axis] + min(after, 0), axis=axis)
    return y


def _convolve(
    inputs: Operands,
    correlation: Correlation,
    activation: Activation,
    mixed_precision: bool,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
) -> jax.Array:
    x, w, bias = inputs
    is_bare = bias is None and activation is None and correlation.groups == 1
    if isinstance(x, QArray):
        total = correlation.of_codes(x, w)
    elif is_bare and x.dtype == jnp.bfloat16:
        # cuDNN adds in float32 whatever the output, and is faster if it does the rounding.
        return lax.platform_dependent(
            cuda=lambda: correlation.of_floats(x, w, x.dtype),
            default=lambda: correlation.of_floats(x, w, np.float32).astype(x.dtype),
        )
    else:
        total = correlation.of_floats(x, w, float_accumulator(x.dtype, mixed_precision))
    if values_of(x).dtype == np.float16:
        # Left to round to float16 itself, cuDNN turns -inf into 0.
        total = lax.optimization_barrier(total)
    return finish(total, inputs, correlation.channel_axis, activation, out_qinfo, arithmetic)


def _mirrored(w: DeviceTensor, layout: str, groups: int) -> DeviceTensor:
    """The weights of a transposed convolution, as those of a plain one on the dilated input."""
    order = weight_layout(layout, transposed=True)
    inputs, outputs = order.index("I"), order.index("O")
    blocks = jnp.moveaxis(jnp.flip(values_of(w), spatial_axes(order)), (inputs, outputs), (0, 1))
    blocks = blocks.reshape(groups, -1, *blocks.shape[1:]).swapaxes(1, 2)
    values = jnp.moveaxis(blocks.reshape(-1, *blocks.shape[2:]), (0, 1), (inputs, outputs))
    if not isinstance(w, QArray):
        return values
    scale = jnp.tile(w.qinfo.scale, groups) if w.qinfo.per_channel else w.qinfo.scale
    return QArray(values, QuantInfo(scale, w.qinfo.zero_point))

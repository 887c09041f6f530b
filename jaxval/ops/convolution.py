"""Convolution, with bias and activation fused."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.attributes import Padding, Sizes
from jaxval.core.quantized import QArray, QuantInfo, dtype_of
from jaxval.ops.accumulate import float_accumulator
from jaxval.ops.activations import activate, with_float32_parameters
from jaxval.ops.correlation import Correlation
from jaxval.ops.jitted import jitted
from jaxval.ops.tables import map_codes
from jaxval.quant.affine import nearest_codes, scale_along
from jaxval.quant.fixed_point import requantize
from jaxval.quant.wide import round32, widen

__all__ = ["conv3d"]


@jitted
def conv3d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Sizes = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    dilation: Sizes = (1, 1, 1),
    activation: Activation = None,
    mixed_precision: bool = True,
    layout: str = "NDHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> jax.Array:
    """activation(cross-correlation of x with w, plus bias). `w` is DHWIO, or OIDHW with NCDHW."""
    correlation = Correlation(layout, stride, padding, dilation)
    if not isinstance(x, QArray):
        return _float_conv(x, w, bias, correlation, activation, mixed_precision)
    total = _add_bias(correlation.of_codes(x, w), bias, correlation)
    scale = widen(x.qinfo.scale) * scale_along(w.qinfo, total.shape, correlation.channel_axis)
    out_qinfo = out_qinfo or x.qinfo
    if arithmetic is None:
        return nearest_codes(activate(widen(total) * scale, activation), out_qinfo, x.values.dtype)
    multiplier = round32(round32(scale) / widen(out_qinfo.scale))
    codes = requantize(total, multiplier, out_qinfo.zero_point, dtype_of(x), arithmetic=arithmetic)
    if resolve_activation(activation)[0] == "identity":
        return codes
    activation = with_float32_parameters(activation)
    return map_codes(lambda y: activate(y, activation), QArray(codes, out_qinfo), None, arithmetic)


def _float_conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    correlation: Correlation,
    activation: Activation,
    mixed_precision: bool,
) -> jax.Array:
    total = correlation.of_floats(x, w, float_accumulator(x.dtype, mixed_precision))
    total = _add_bias(lax.convert_element_type(total, np.float32), bias, correlation)
    return lax.convert_element_type(activate(total, activation), x.dtype)


def _add_bias(total: jax.Array, bias: jax.Array | None, correlation: Correlation) -> jax.Array:
    if bias is None:
        return total
    bias = lax.convert_element_type(bias, total.dtype)
    return lax.add(total, lax.broadcast_in_dim(bias, total.shape, (correlation.channel_axis,)))

"""Convolution, over however many spatial axes the layout names."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.attributes import Padding, Sizes, spatial_axes, weight_layout
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import acl
from jaxval.reference.activations import activate
from jaxval.reference.arrays import Tensor, along, quietly, widened
from jaxval.reference.quantization import centered, offset_codes, quantize
from jaxval.reference.windows import Slide, slid_shape, window_view

# The elements of the patch matrix that exist at a time: few enough to stay in cache.
_BLOCK_ELEMENTS = 2**15


def output_shape(
    x_shape: Sizes,
    w_shape: Sizes,
    bias_shape: Sizes | None = None,
    *,
    stride: Sizes = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    dilation: Sizes = (1, 1, 1),
    layout: str = "NDHWC",
    **unused: Any,
) -> Sizes:
    shape = list(slid_shape(x_shape, _slides(x_shape, w_shape, stride, padding, dilation, layout)))
    shape[layout.index("C")] = w_shape[weight_layout(layout).index("O")]
    return tuple(shape)


@quietly
def conv3d(
    x: Tensor,
    w: Tensor,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes = (1, 1, 1),
    padding: Padding = ((0, 0),) * 3,
    dilation: Sizes = (1, 1, 1),
    activation: Activation = None,
    mixed_precision: bool = True,
    layout: str = "NDHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> Tensor:
    """activation(correlate(x, w) + bias). A quantized bias is in units of both scales' product."""
    per_channel = partial(along, layout.index("C"), ndim=len(layout))
    operands = map(centered if isinstance(x, QArray) else widened, (x, w))
    total = correlate(*operands, stride=stride, padding=padding, dilation=dilation, layout=layout)
    if bias is not None:
        total += per_channel(widened(bias))
    if not isinstance(x, QArray):
        return activate(total, activation)
    out_qinfo, storage = out_qinfo or x.qinfo, x.values.dtype
    weight_scale = per_channel(w.qinfo.scale).astype(np.float64)
    if arithmetic in acl.ARITHMETICS:
        steps = acl.rescale(total, x.qinfo.scale, weight_scale, out_qinfo.scale, arithmetic)
        return _acl_activate(QArray(offset_codes(steps, out_qinfo, storage), out_qinfo), activation)
    real = total * (x.qinfo.scale * weight_scale)
    return quantize(activate(real, activation), out_qinfo, storage)


@quietly
def correlate(
    x: np.ndarray, w: np.ndarray, *, stride: Sizes, padding: Padding, dilation: Sizes, layout: str
) -> np.ndarray:
    """The sum of x * w over each window and the input channels, in the operands' dtype.

    Taps in the padding are skipped, whatever their weight.
    """
    channels_last = layout.replace("C", "") + "C"
    x = _rearranged(x, layout, channels_last)
    w = _rearranged(w, weight_layout(layout), weight_layout(channels_last))
    slides = _slides(x.shape, w.shape, stride, padding, dilation, channels_last)
    shape = (*slid_shape(x.shape[:-1], slides), w.shape[-1])
    result = np.zeros(shape, np.result_type(x, w))
    if result.size and x.size:
        zeros_can_pad = not any(map(any, padding)) or np.isfinite(w).all()
        (_correlate_patches if zeros_can_pad else _correlate_taps)(x, w, slides, result)
    return _rearranged(result, channels_last, layout)


def _slides(
    x_shape: Sizes, w_shape: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, layout: str
) -> list[Slide]:
    kernel = [w_shape[axis] for axis in spatial_axes(weight_layout(layout))]
    return [
        Slide(axis, x_shape[axis], taps, step, widths, spacing)
        for axis, taps, step, widths, spacing in zip(
            spatial_axes(layout), kernel, stride, padding, dilation, strict=True
        )
    ]


def _rearranged(x: np.ndarray, layout: str, new_layout: str) -> np.ndarray:
    return x.transpose([layout.index(axis) for axis in new_layout])


def _correlate_patches(x: np.ndarray, w: np.ndarray, slides: list[Slide], out: np.ndarray) -> None:
    """Copies windows into the rows of a matrix, a block at a time, and multiplies by `w`."""
    weights = np.ascontiguousarray(w).reshape(-1, w.shape[-1])
    terms, channels = weights.shape
    patches = np.moveaxis(window_view(np.ascontiguousarray(x), slides), x.ndim - 1, -1)
    # BLAS repacks the weights on every call, so a block should not be the smaller operand.
    for block in _blocks(out.shape[:-1], max(_BLOCK_ELEMENTS // terms, channels)):
        rows = np.ascontiguousarray(patches[block]).reshape(-1, terms)
        np.matmul(rows, weights, out=out[block].reshape(-1, channels))


def _correlate_taps(x: np.ndarray, w: np.ndarray, slides: list[Slide], out: np.ndarray) -> None:
    """Adds one tap at a time where it meets the input. Slower, but never multiplies padding."""
    for reach in itertools.product(*(slide.reach() for slide in slides)):
        tap, outputs, inputs = zip(*reach)
        out[:, *outputs] += np.tensordot(x[:, *inputs], w[tap], axes=1)


def _blocks(shape: Sizes, limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array of `shape` into contiguous pieces of at most `limit` elements."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield *outer, slice(start, start + step)


def _acl_activate(y: QArray, activation: Activation) -> QArray:
    """ACL activates the codes it has already rounded, with float32 parameters."""
    name, a, b = resolve_activation(activation)
    if name == "identity":
        return y
    rounded = name, float(np.float32(a)), float(np.float32(b))
    return acl.elementwise(partial(activate, activation=rounded), y, y.qinfo)

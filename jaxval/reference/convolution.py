"""Convolution, over however many spatial axes the layout names."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.attributes import Attrs, AttrValue, Padding, Sizes, spatial_axes, weight_layout
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.reference.arrays import in_int32, quietly
from jaxval.reference.products import factor, finish
from jaxval.reference.windows import Slide, slid_shape, slides_over, window_view, with_depth

# The elements of the patch matrix that exist at a time: few enough to stay in cache.
_BLOCK_ELEMENTS = 2**15


def output_shape(
    x_shape: Sizes, w_shape: Sizes, *bias_shape: Sizes, layout: str = "NDHWC", **attrs: AttrValue
) -> Sizes:
    shape = list(slid_shape(x_shape, _slides(x_shape, w_shape, layout, **attrs)))
    shape[layout.index("C")] = w_shape[weight_layout(layout).index("O")]
    return tuple(shape)


def transposed_output_shape(
    x_shape: Sizes, w_shape: Sizes, *bias_shape: Sizes, layout: str, **attrs: AttrValue
) -> Sizes:
    shape, channels = list(x_shape), layout.index("C")
    for slide in _reversed_slides(x_shape, w_shape, layout, **attrs):
        shape[slide.axis] = slide.size
    groups = attrs["groups"] or x_shape[channels]
    shape[channels] = groups * w_shape[weight_layout(layout, transposed=True).index("O")]
    return tuple(shape)


def conv2d(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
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
) -> HostTensor:
    """activation(the cross-correlation of `x` with `w`, plus `bias`).

    `w` is HWIO, or OIHW with NCHW, where I counts the input channels of one of the `groups`.
    `groups=None` is depthwise. With codes, `bias` is integers in units of both scales' product.
    """
    geometry: Attrs = {"stride": stride, "padding": padding, "dilation": dilation}
    total = _sums(x, w, layout, groups=groups, **geometry)
    return finish(total, (x, w, bias), layout.index("C"), activation, out_qinfo, arithmetic)


conv3d = with_depth(
    conv2d,
    "conv3d",
    "As `conv2d` with one group, over depth as well. `w` is DHWIO, or OIDHW with NCDHW.",
)


def conv_transpose2d(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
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
) -> HostTensor:
    """The transpose of `conv2d`: each input cell adds its multiple of `w` to a window.

    `w` is HWOI, or IOHW with NCHW, where O counts the output channels of one group. `padding` crops
    the result, and `output_padding` adds cells at its end. Bias and activation follow.
    """
    geometry: Attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    weights = factor(w, weight_layout(layout, transposed=True).index("O"))
    total = distribute(factor(x), weights, layout=layout, output_padding=output_padding, **geometry)
    return finish(total, (x, w, bias), layout.index("C"), activation, out_qinfo, arithmetic)


def integer_conv2d(
    x: QArray,
    w: QArray,
    *,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    groups: int | None = 1,
    layout: str = "NHWC",
) -> np.ndarray:
    """The int32 sums of `conv2d` on codes less their zero points. They wrap, and no scale counts.

    Either may be signed. `w` may have a zero point for each output channel.
    """
    geometry: Attrs = {"stride": stride, "padding": padding, "dilation": dilation}
    return in_int32(_sums(x, w, layout, groups=groups, **geometry)).astype(np.int32)


def _sums(x: HostTensor, w: HostTensor, layout: str, **geometry: AttrValue) -> np.ndarray:
    weights = factor(w, weight_layout(layout).index("O"))
    return correlate(factor(x), weights, layout=layout, **geometry)


@quietly
def correlate(
    x: np.ndarray, w: np.ndarray, *, layout: str, groups: int | None = 1, **geometry: AttrValue
) -> np.ndarray:
    """The sum of x * w over each window and its group's input channels, in the operands' dtype.

    `geometry` is the stride, padding and dilation. Taps in the padding are skipped, whatever their
    weight.
    """
    x, w, channels_last = _channels_last(x, w, layout)
    slides = _slides(x.shape, w.shape, channels_last, **geometry)
    shape = (*slid_shape(x.shape[:-1], slides), w.shape[-1])
    result = np.zeros(shape, np.result_type(x, w))
    if result.size and x.size:
        groups = groups or x.shape[-1]
        # Patches multiply the padding too, which would turn an infinite weight into NaN.
        is_padded = any(any(slide.padding) for slide in slides)
        if groups == 1 and (not is_padded or np.isfinite(w).all()):
            _correlate_patches(x, w, slides, result)
        else:
            matrices = w.reshape(*w.shape[:-1], groups, -1).swapaxes(-2, -3)
            for tap, outputs, inputs in _reaches(slides):
                result[:, *outputs] += _by_group(x[:, *inputs], matrices[tap])
    return _rearranged(result, channels_last, layout)


@quietly
def distribute(
    x: np.ndarray, w: np.ndarray, *, layout: str, groups: int | None, **geometry: AttrValue
) -> np.ndarray:
    """The transpose of `correlate`: each input cell adds its multiple of `w` to a window."""
    x, w, channels_last = _channels_last(x, w, layout)
    slides = _reversed_slides(x.shape, w.shape, channels_last, **geometry)
    groups = groups or x.shape[-1]
    shape = (len(x), *(slide.size for slide in slides), groups * w.shape[-2])
    result = np.zeros(shape, np.result_type(x, w))
    matrices = np.moveaxis(w.reshape(*w.shape[:-1], groups, -1), -3, -1)
    for tap, inputs, outputs in _reaches(slides):
        result[:, *outputs] += _by_group(x[:, *inputs], matrices[tap])
    return _rearranged(result, channels_last, layout)


def _reversed_slides(
    x_shape: Sizes, w_shape: Sizes, layout: str, output_padding: Sizes, **geometry: AttrValue
) -> list[Slide]:
    """The slides over the output that have one window for each input cell."""
    slides = []
    for slide, extra in zip(_slides(x_shape, w_shape, layout, **geometry), output_padding):
        before, after = slide.padding
        size = (slide.size - 1) * slide.stride + slide.span - before - after + extra
        slides.append(slide._replace(size=size, padding=(before, after - extra)))
    return slides


def _slides(x_shape: Sizes, w_shape: Sizes, layout: str, **attrs: AttrValue) -> list[Slide]:
    window = tuple(w_shape[axis] for axis in spatial_axes(weight_layout(layout)))
    return slides_over(x_shape, window, layout=layout, **attrs)


def _channels_last(x: np.ndarray, w: np.ndarray, layout: str) -> tuple[np.ndarray, np.ndarray, str]:
    new = layout.replace("C", "") + "C"
    w = _rearranged(w, weight_layout(layout), weight_layout(new))
    return _rearranged(x, layout, new), w, new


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


def _reaches(slides: list[Slide]) -> Iterator[tuple[tuple[int | slice, ...], ...]]:
    """`Slide.reach` over all axes. Slower than patches, but it never multiplies padding."""
    for reach in itertools.product(*(slide.reach() for slide in slides)):
        yield tuple(zip(*reach))


def _by_group(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each group of the channels of `x` times its own matrix, of (groups, inputs, outputs)."""
    groups, inputs, outputs = matrices.shape
    rows = x.reshape(-1, groups, inputs)
    if inputs == 1:
        products = rows * matrices[:, 0]
    else:
        products = (rows.swapaxes(0, 1) @ np.ascontiguousarray(matrices)).swapaxes(0, 1)
    return products.reshape(*x.shape[:-1], groups * outputs)


def _blocks(shape: Sizes, limit: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array of `shape` into contiguous pieces of at most `limit` elements."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield *outer, slice(start, start + step)

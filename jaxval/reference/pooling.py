"""Pooling, over however many spatial axes the layout names."""

import math

import numpy as np

from jaxval.core.attributes import AttrValue, Padding, Sizes, spatial_axes
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.reference import acl, litert, onnxruntime
from jaxval.reference.arrays import along, quietly, widened
from jaxval.reference.quantization import centered, from_steps, real, stored_like
from jaxval.reference.windows import Slide, slid_shape, slides_over, window_view, with_depth


def output_shape(x_shape: Sizes, **attrs: AttrValue) -> Sizes:
    return slid_shape(x_shape, slides_over(x_shape, **attrs))


@quietly
def pool2d(
    x: HostTensor,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    exclude_padding: bool = True,
    ceil_mode: bool = False,
    mixed_precision: bool = True,
    layout: str = "NHWC",
    out_qinfo: QuantInfo | None = None,
    arithmetic: str | None = None,
) -> HostTensor:
    """The maximum, mean or root mean square of each window: `kind` is "max", "avg" or "l2".

    `window=None` is one window over the whole image. A mean counts the padding unless
    `exclude_padding`. `ceil_mode` keeps a last window that overhangs the padding.
    """
    slides = slides_over(x.shape, window, stride, padding, ceil_mode, layout, dilation)
    if not isinstance(x, QArray):
        return _pool(widened(x), 1.0, kind, slides, exclude_padding)
    out_qinfo = out_qinfo or x.qinfo
    if arithmetic in acl.ARITHMETICS:
        pooled = _acl_pool(acl.dequantize(x), kind, slides, exclude_padding)
        return acl.quantize(pooled, out_qinfo, x.values.dtype)
    if arithmetic == "litert" and kind == "avg":
        total, count = _sum(centered(x), slides), _divisor(slides, exclude_padding)
        return from_steps(x, litert.average(total, count, x.qinfo.zero_point), out_qinfo)
    if arithmetic == "onnxruntime" and kind == "avg":
        return from_steps(x, _onnxruntime_average(x, slides, exclude_padding, out_qinfo), out_qinfo)
    pooled = _pool(centered(x), x.qinfo.scale, kind, slides, exclude_padding)
    return stored_like(x, pooled, out_qinfo)


pool3d = with_depth(pool2d, "pool3d", "As `pool2d`, over depth as well.")


def max_pool_with_indices(
    x: HostTensor,
    *,
    window: Sizes,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    ceil_mode: bool = False,
    layout: str = "NHWC",
) -> tuple[HostTensor, np.ndarray]:
    """Each window's maximum, and the int32 place h * W + w of its first occurrence."""
    largest, indices = real(x), places(x.shape, layout)
    for slide in reversed(
        slides_over(x.shape, window, stride, padding, ceil_mode, layout, dilation)
    ):
        largest, indices = _fold_with_indices(largest, indices, slide)
    return stored_like(x, largest, None), indices


def places(shape: Sizes, layout: str) -> np.ndarray:
    """The index of each cell in its own image plane."""
    plane = [size if axis in spatial_axes(layout) else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(np.arange(math.prod(plane), dtype=np.int32).reshape(plane), shape)


def window_sum(x: np.ndarray, **geometry: AttrValue) -> np.ndarray:
    """The sum of the input cells in each window, in the dtype of `x`."""
    return _sum(x, slides_over(x.shape, **geometry))


def window_max(x: np.ndarray, **geometry: AttrValue) -> np.ndarray:
    """The largest input cell in each window, in the dtype of `x`. NaN propagates."""
    return _max(x, slides_over(x.shape, **geometry))


def divisor(shape: Sizes, *, exclude_padding: bool, **geometry: AttrValue) -> np.ndarray:
    """How many cells each window of an input of `shape` counts: float64, to broadcast."""
    return _divisor(slides_over(shape, **geometry), exclude_padding)


def _pool(
    x: np.ndarray, scale: float, kind: str, slides: list[Slide], exclude_padding: bool
) -> np.ndarray:
    """Pools x * scale. The one division comes last, so that a quantized tie stays exact."""
    if kind == "max":
        return _max(x if scale == 1 else x * scale, slides)
    count = _divisor(slides, exclude_padding)
    total = _sum(x, slides) if kind == "avg" else np.sqrt(_sum(x * x, slides) * count)
    return total * scale / count


def _acl_pool(x: np.ndarray, kind: str, slides: list[Slide], exclude_padding: bool) -> np.ndarray:
    if kind == "max":
        return _max(x, slides)
    total = _ordered_sum(x if kind == "avg" else x * x, slides)
    mean = total / _divisor(slides, exclude_padding).astype(np.float32)
    return mean if kind == "avg" else np.sqrt(mean)


def _onnxruntime_average(
    x: QArray, slides: list[Slide], exclude_padding: bool, out: QuantInfo
) -> np.ndarray:
    """A window over the whole image is a mean. Where padding counts, so does any overhang."""
    cells = math.prod(slide.taps for slide in slides)
    if all(slide.taps == slide.size and not any(slide.padding) for slide in slides):
        return onnxruntime.mean(_sum(centered(x), slides), cells, x.qinfo.scale, out.scale)
    count = np.asarray(_divisor(slides, True) if exclude_padding else cells, np.float32)
    return onnxruntime.quantize(_ordered_sum(acl.dequantize(x), slides) / count, out)


def _ordered_sum(x: np.ndarray, slides: list[Slide]) -> np.ndarray:
    windows = window_view(x, slides)
    taps_first = windows.transpose(*range(x.ndim, windows.ndim), *range(x.ndim))
    return acl.ordered_sum(taps_first, len(slides))


def _divisor(slides: list[Slide], exclude_padding: bool) -> np.ndarray:
    count, ndim = np.ones(()), len(slides) + 2
    for slide in slides:
        before, after = (0, 0) if exclude_padding else slide.padding
        starts = slide.start(0) + slide.stride * np.arange(slide.outputs)
        offsets = slide.dilation * np.arange(slide.taps)
        first, end = offsets.searchsorted([-before - starts, slide.size + after - starts])
        count = count * along(slide.axis, end - first, ndim)
    return count


def _sum(x: np.ndarray, slides: list[Slide]) -> np.ndarray:
    for slide in slides:
        x = _fold(np.add, 0, x, slide)
    return x


def _max(x: np.ndarray, slides: list[Slide]) -> np.ndarray:
    lowest = element_type(x.dtype).extremes[0]
    for slide in slides:
        x = _fold(np.maximum, lowest, x, slide)
    return x


@quietly
def _fold(combine: np.ufunc, identity: float, x: np.ndarray, slide: Slide) -> np.ndarray:
    """Combines each window along one axis, looping over the windows or the taps: the fewer."""
    result = np.full(slid_shape(x.shape, [slide]), identity, x.dtype)
    source, target = x.swapaxes(0, slide.axis), result.swapaxes(0, slide.axis)
    if len(target) < slide.taps:
        for output, folded in enumerate(target):
            start = slide.start(output)
            first = start if start >= 0 else start % slide.dilation
            cells = source[first : start + slide.span : slide.dilation]
            combine.reduce(cells, axis=0, dtype=x.dtype, out=folded, initial=identity)
    else:
        for _, outputs, inputs in slide.reach():
            combine(target[outputs], source[inputs], out=target[outputs])
    return result


@quietly
def _fold_with_indices(
    x: np.ndarray, indices: np.ndarray, slide: Slide
) -> tuple[np.ndarray, np.ndarray]:
    """Each window's first maximum or NaN along one axis, and its entry of `indices`."""
    largest = _max(x, [slide])
    chosen = np.zeros(largest.shape, indices.dtype)
    leading = (slice(None),) * slide.axis
    for _, outputs, inputs in reversed(list(slide.reach())):
        cells = x[*leading, inputs]
        is_largest = (cells == largest[*leading, outputs]) | np.isnan(cells)
        np.copyto(chosen[*leading, outputs], indices[*leading, inputs], where=is_largest)
    return largest, chosen

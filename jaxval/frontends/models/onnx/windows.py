"""ONNX's convolutions, pools and resizing, as the catalogue's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxval.core.attributes import Attrs
from jaxval.frontends.models.meaning import (
    Asked,
    Request,
    Translator,
    View,
    call,
    ints,
    needs,
)
from jaxval.frontends.models.onnx.elementwise import as_codes, zero_pointed
from jaxval.targets.runtimes import halves, same_padding

_SPACE = {4: "HW", 5: "DHW"}


def _as_image(node: Asked, x: Any, channels_last: bool = False) -> Any:
    """A tensor of one spatial axis becomes an image of one row."""
    if x.ndim != 3:
        return x
    node.view = View()
    return x[:, None] if channels_last else x[:, :, None]


def _layout(x: np.ndarray, channels_last: bool) -> str:
    needs(x.ndim not in _SPACE, "more than three spatial axes")
    return f"N{_SPACE[x.ndim]}C" if channels_last else f"NC{_SPACE[x.ndim]}"


def _per_axis(node: Asked, name: str, count: int, default: int) -> list[int]:
    values = node.take(name, [])
    return [default] * (count - len(values)) + values


def _geometry(
    node: Asked, sizes: Sequence[int], window: Sequence[int], is_transposed: bool = False
) -> Attrs:
    stride, dilation = (_per_axis(node, name, len(sizes), 1) for name in ("strides", "dilations"))
    pads = np.reshape(node.take("pads", []), (2, -1)).T.astype(int).tolist()
    padding = [(0, 0)] * (len(sizes) - len(pads)) + pads
    extents, auto_pad = (np.array(window) - 1) * dilation + 1, node.take("auto_pad", "")
    attrs: Attrs = {"stride": stride, "dilation": dilation}
    totals = same_padding(sizes, extents.tolist(), stride) if "SAME" in auto_pad else None
    if is_transposed:
        extra = np.array(_per_axis(node, "output_padding", len(sizes), 0))
        wanted = node.take("output_shape", np.multiply(sizes, stride) if totals else None)
        if wanted is not None:
            whole = (np.array(sizes) - 1) * stride + extents + extra
            excess = whole - [*whole[: len(sizes) - len(wanted)], *wanted[-len(sizes) :]]
            totals, extra = np.maximum(excess, 0).tolist(), extra - np.minimum(excess, 0)
        attrs["output_padding"] = extra
    if totals:
        padding = [pair if auto_pad == "SAME_UPPER" else pair[::-1] for pair in halves(totals)]
    return attrs | {"padding": padding}


def pool(kind: str, is_nhwc: bool = False) -> Translator:
    def translate(node: Asked, x: Any) -> Request:
        channels_last = node.flag("channels_last", is_nhwc)
        x = _as_image(node, x, channels_last)
        sizes, window = x.shape[1:-1] if channels_last else x.shape[2:], node.take("kernel_shape")
        window = window and [1] * (len(sizes) - len(window)) + window
        attrs = _geometry(node, sizes, window or sizes) | {"layout": _layout(x, channels_last)}
        attrs |= {"window": window, "ceil_mode": node.flag("ceil_mode")}
        is_by_column = node.flag("storage_order")
        if len(node.dtypes) == 2:
            needs(is_by_column, "MaxPool: column-major indices")
            # ONNX counts through the whole tensor, and the catalogue through each image.
            needs(x.shape[:2] != (1, 1) or node.view, "MaxPool: indices of several images")
            return call("max_pool_with_indices", x, **attrs)
        if kind == "avg":
            attrs["exclude_padding"] = not node.flag("count_include_pad")
        return call(f"pool{len(sizes)}d", as_codes(x), kind=kind, **attrs)

    return translate


def convolution(node: Asked, x: Any, w: Any, bias: Any = None, op: str = "conv") -> Request:
    channels_last = node.flag("channels_last")
    x, w = _as_image(node, x, channels_last), _as_image(node, w)
    sizes, layout = x.shape[1:-1] if channels_last else x.shape[2:], _layout(x, channels_last)
    node.ignore("kernel_shape")
    attrs = _geometry(node, sizes, w.shape[2:], op == "conv_transpose") | {"layout": layout}
    if len(sizes) == 2:
        attrs["groups"] = node.take("group", 1)
    else:
        needs(op != "conv", "ConvTranspose: three spatial axes")
        needs(node.take("group", 1) != 1, "Conv: groups with three spatial axes")
    w = w.transpose(*range(2, w.ndim), 1, 0) if channels_last else w
    return call(f"{op}{len(sizes)}d", x, w, bias, **attrs)


def _integer_convolution(
    node: Asked, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None
) -> Request:
    request = convolution(node, x, w, op="integer_conv")
    return request._replace(inputs=tuple(map(zero_pointed, request.inputs, (x_zero, w_zero))))


def resized(node: Asked, x: Any, scales: Any, sizes: Any, **defaults: str) -> Request:
    method = node.take("mode", "nearest")
    coordinates = node.take("coordinate_transformation_mode", defaults["coordinates"])
    needs(method == "cubic", "Resize: cubic")
    needs(node.take("antialias"), "Resize: antialias")
    needs(coordinates in ("tf_crop_and_resize", "half_pixel_symmetric"), f"Resize: {coordinates}")
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    is_by_scale = scales is not None and len(scales) > 0
    kept = [1] * x.ndim if is_by_scale else list(x.shape)
    wanted = list(kept)
    for axis, each in zip(node.take("axes", range(x.ndim)), ints(scales if is_by_scale else sizes)):
        wanted[axis] = each
    if x.ndim == 3:
        x, kept, wanted = _as_image(node, x), *([*each[:2], 1, each[2]] for each in (kept, wanted))
    # A runtime moves the channels last if that saves it a transposition.
    layout = "NCHW" if wanted[:2] == kept[:2] else "NHWC"
    others = [0, layout.index("C")]
    needs(x.ndim != 4 or any(wanted[i] != kept[i] for i in others), "Resize: these axes")
    pair, before = ([each[layout.index(axis)] for axis in "HW"] for each in (wanted, x.shape))
    if (policy := node.take("keep_aspect_ratio_policy", "stretch")) != "stretch":
        ratio = (min if policy == "not_larger" else max)(np.divide(pair, before))
        pair = [math.floor(size * ratio + 0.5) for size in before]
    return call(
        "resize",
        as_codes(x),
        method="nearest" if method == "nearest" else "bilinear",
        coordinates=coordinates,
        rounding=node.take("nearest_mode", defaults["rounding"]),
        layout=layout,
        **{"scale" if is_by_scale else "size": pair},
    )


def upsample(node: Asked, x: np.ndarray, scales: Any = None) -> Request:
    scales = np.asarray(node.take("scales", scales), np.float32)
    # The old versions name no rounding, and ONNX's own example rounds up where it shrinks.
    rounding = node.either("ceil", "floor") if scales.min() < 1 else "floor"
    return resized(node, x, scales, None, coordinates="asymmetric", rounding=rounding)


def _resize(node: Asked, x: Any, roi: Any = None, scales: Any = None, sizes: Any = None) -> Request:
    if node.version == 10:
        return upsample(node, x, roi)
    return resized(node, x, scales, sizes, coordinates="half_pixel", rounding="round_prefer_floor")


TRANSLATORS: dict[str, Translator] = {
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), pool("avg")),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), pool("max")),
    "com.microsoft.NhwcMaxPool": pool("max", is_nhwc=True),
    "Conv": convolution,
    "ConvInteger": _integer_convolution,
    "ConvTranspose": functools.partial(convolution, op="conv_transpose"),
    "Resize": _resize,
    "Upsample": upsample,
}

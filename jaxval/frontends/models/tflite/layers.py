"""LiteRT's operators that compute, as the catalogue's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxval.core.activations import Activation
from jaxval.core.attributes import Attrs
from jaxval.core.dtypes import code_type
from jaxval.frontends.models.meaning import (
    Asked,
    Request,
    Translator,
    View,
    call,
    exact,
    needs,
    plain,
)
from jaxval.targets.runtimes import halves, same_padding

# These concern a hybrid kernel, the type of a sum, or a way to rescale that gives the same bound.
_OF_THE_KERNEL = ("asymmetricQuantizeInputs", "quantizedBiasType", "potScaleInt16")


def _geometry(node: Asked, sizes: Sequence[int], window: Sequence[int]) -> Attrs:
    axes = "DHW"[-len(sizes) :]
    stride = [node.take(f"stride{axis}", 1) for axis in axes]
    dilation = [node.take(f"dilation{axis}Factor", 1) for axis in axes]
    extents = [(cells - 1) * step + 1 for cells, step in zip(window, dilation)]
    is_same = node.take("padding", schema.Padding.SAME) == schema.Padding.SAME
    totals = same_padding(sizes, extents, stride) if is_same else [0] * len(sizes)
    node.ignore(*_OF_THE_KERNEL)
    return {"stride": stride, "dilation": dilation, "padding": halves(totals)}


def _convolution(order: tuple[int, ...]) -> Translator:
    """`order` makes the weights HWIO."""

    def translate(node: Asked, x: Any, w: Any, bias: Any = None) -> Request:
        node.ignore("depthMultiplier")  # the shapes tell it
        w = w.transpose(order)
        attrs = _geometry(node, x.shape[1:3], w.shape[:2])
        return call("conv2d", x, w, bias, groups=x.shape[3] // w.shape[2], **attrs)

    return translate


def _convolution_3d(node: Asked, x: Any, w: Any, bias: Any = None) -> Request:
    return call("conv3d", x, w, bias, **_geometry(node, x.shape[1:4], w.shape[:3]))


def _transposed(node: Asked, shape: np.ndarray, w: Any, x: Any, bias: Any = None) -> Request:
    """Its padding is that of the convolution which would take the output back to the input."""
    w, sizes = w.transpose(1, 2, 0, 3), shape[1:3].tolist()
    attrs = _geometry(node, sizes, w.shape[:2])
    before = np.array(attrs["padding"])[:, 0]
    excess = (np.array(x.shape[1:3]) - 1) * attrs["stride"] + w.shape[:2] - before - sizes
    attrs["padding"] = np.stack([before, np.maximum(excess, 0)], 1)
    return call("conv_transpose2d", x, w, bias, output_padding=np.maximum(-excess, 0), **attrs)


def _fully_connected(node: Asked, x: Any, w: Any, bias: Any = None) -> Request:
    node.ignore(*_OF_THE_KERNEL)
    x = x if node.flag("keepNumDims") else x.reshape(-1, w.shape[1])
    return call("fully_connected", x, w, bias if bias is None else bias.reshape(-1))


def _matmul(node: Asked, a: Any, b: Any) -> Request:
    node.ignore(*_OF_THE_KERNEL)
    return call("matmul", a, b, transpose_a=node.flag("adjX"), transpose_b=node.flag("adjY"))


def _pool(kind: str) -> Translator:
    def translate(node: Asked, x: np.ndarray) -> Request:
        window = node.take("filterHeight"), node.take("filterWidth")
        return call("pool2d", x, kind=kind, window=window, **_geometry(node, x.shape[1:3], window))

    return translate


def _resize(method: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, size: np.ndarray) -> Request:
        is_aligned, is_centered = node.flag("alignCorners"), node.flag("halfPixelCenters")
        needs(is_aligned and is_centered, "corners and centers at once")
        coordinates = (
            "align_corners" if is_aligned else "half_pixel" if is_centered else "asymmetric"
        )
        attrs = {"size": size.tolist(), "method": method, "coordinates": coordinates}
        if method == "nearest":
            attrs["rounding"] = "round_prefer_ceil" if is_aligned or is_centered else "floor"
        return call("resize", x, **attrs)

    return translate


def _reduction(op: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, axes: np.ndarray) -> Request:
        distinct = sorted({axis % x.ndim for axis in axes.ravel().tolist()})
        return call(op, x, axes=distinct, keepdims=node.flag("keepDims"))

    return translate


def _arg(op: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, axis: np.ndarray) -> Request:
        node.ignore("outputType")
        return call(op, x, axis=axis.item())

    return translate


def _binary(op: str) -> Translator:
    def translate(node: Asked, x: np.ndarray, y: np.ndarray) -> Request:
        node.ignore(*_OF_THE_KERNEL)
        return call(op, x, y)

    return translate


def _activation(activation: Activation) -> Translator:
    return lambda node, x: call("activation", x, activation=activation)


def _select(node: Asked, condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> Request:
    """The first version lets a vector choose whole rows."""
    return call(
        "select", condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y
    )


def _prelu(node: Asked, x: np.ndarray, slope: np.ndarray) -> Request:
    shape = np.broadcast_shapes(x.shape, slope.shape)
    node.view = View()
    return call("prelu", np.broadcast_to(x, shape), slope)


def _to_codes(op: str) -> Translator:
    return lambda node, x: call(op, x, to=code_type(node.dtypes[0]).name)


def _cast(node: Asked, x: np.ndarray) -> Request:
    node.ignore("inDataType", "outDataType")
    return call("cast", x, to=node.dtypes[0].name)


def _converted(node: Asked, x: np.ndarray) -> np.ndarray:
    node.ignore("inDataType", "outDataType")
    return x.astype(node.dtypes[0])


_UNARY = ("exp", "log", "rsqrt", "neg", "abs", "sin", "cos", "sqrt", "round", "floor", "ceil")
_BINARY = ("add", "sub", "mul", "div", "minimum", "maximum", "pow", "squared_difference")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
}
_ONE_EACH: dict[str, Translator] = {
    "CONV_2D": _convolution((1, 2, 3, 0)),
    "DEPTHWISE_CONV_2D": _convolution((1, 2, 0, 3)),
    "CONV_3D": _convolution_3d,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _matmul,
    "AVERAGE_POOL_2D": _pool("avg"),
    "MAX_POOL_2D": _pool("max"),
    "L2_POOL_2D": _pool("l2"),
    "RESIZE_BILINEAR": _resize("bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize("nearest"),
    **{kind: _reduction(f"reduce_{name}") for kind, name in _REDUCTIONS.items()},
    "ARG_MAX": _arg("argmax"),
    "ARG_MIN": _arg("argmin"),
    "CUMSUM": lambda node, x, axis: call(
        "cumsum",
        x,
        axis=axis.item(),
        exclusive=node.flag("exclusive"),
        reverse=node.flag("reverse"),
    ),
    **{op.upper(): plain(op) for op in (*_UNARY, "tanh", "logistic", "log_softmax", *_COMPARISONS)},
    **{op.upper(): _binary(op) for op in _BINARY},
    **{
        name.upper(): _activation(name) for name in ("relu", "relu6", "hard_swish", "elu", "square")
    },
    "RELU_N1_TO_1": _activation(("lu_bounded_relu", 1, -1)),
    "RELU_0_TO_1": _activation(("bounded_relu", 1, 0)),
    "LEAKY_RELU": lambda node, x: _activation(("leaky_relu", node.take("alpha", 0), 0))(node, x),
    "GELU": lambda node, x: _activation("gelu_tanh" if node.flag("approximate") else "gelu")(
        node, x
    ),
    "PRELU": _prelu,
    "SOFTMAX": lambda node, x: call("softmax", x, scale=node.take("beta", 0.0)),
    "L2_NORMALIZATION": lambda node, x: call("l2_normalize", x, epsilon=1e-6),
    "SELECT": _select,
    "SELECT_V2": plain("select"),
}
_CONVERTED = exact(_converted, only_moves=False)
TRANSLATORS: dict[str, tuple[Translator, ...]] = {
    **{kind: (translator,) for kind, translator in _ONE_EACH.items()},
    "QUANTIZE": (_to_codes("quantize"), _to_codes("requantize"), _CONVERTED),
    "DEQUANTIZE": (plain("dequantize"), _CONVERTED),
    "CAST": (_cast, _CONVERTED),
}

"""The catalogue's operators as ONNX's, or ONNX Runtime's own. Convolutions are channels first."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxval.core.attributes import Padding, Sizes
from jaxval.core.quantized import QArray, QuantInfo, values_of
from jaxval.targets.runtimes import supported

MICROSOFT = "com.microsoft"


class Constant(NamedTuple):
    """An input that is stored in the model."""

    values: Any


class Node(NamedTuple):
    op_type: str
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any] = {}
    domain: str = ""
    is_reshaped: bool = False
    """Whether the node works on a reshaped input, so that its output must be reshaped back."""


def convolution(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    out_qinfo: QuantInfo | None,
) -> Node:
    attributes = _geometry(stride, padding) | {
        "dilations": dilation,
        "group": x.shape[1] // w.shape[1],
    }
    rest = () if bias is None else (Constant(bias),)
    if not out_qinfo:
        return Node("Conv", (x, Constant(w), *rest), attributes)
    inputs = *_operand(x), *_weights(w), *_quantization(out_qinfo, x), *rest
    return Node("QLinearConv", inputs, attributes)


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int | None,
    out_qinfo: QuantInfo | None,
) -> Node:
    return convolution(
        x, w, bias, stride=stride, padding=padding, dilation=dilation, out_qinfo=out_qinfo
    )


def fully_connected(x: Any, w: Any, bias: Any = None, *, out_qinfo: QuantInfo | None) -> Node:
    rows, constant = values_of(x).reshape(-1, w.shape[1]), None if bias is None else Constant(bias)
    if not out_qinfo:
        return Node("Gemm", (rows, Constant(w), constant), {"transB": 1}, is_reshaped=True)
    inputs = rows, *_quantization(x.qinfo, x), *_weights(w), constant, *_quantization(out_qinfo, x)
    return Node("QGemm", inputs, {"transB": 1}, MICROSOFT, is_reshaped=True)


def matmul(a: Any, b: Any, *, out_qinfo: QuantInfo | None) -> Node:
    if not out_qinfo:
        return Node("MatMul", (a, b))
    supported(not b.qinfo.per_channel or b.ndim == 2, "batches with a scale for each column")
    return Node("QLinearMatMul", (*_operand(a), *_weights(b), *_quantization(out_qinfo, a)))


def pool(
    x: Any,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes,
    padding: Padding,
    exclude_padding: bool,
    ceil_mode: bool,
    out_qinfo: QuantInfo | None,
) -> Node:
    supported(kind != "l2", "a root mean square: LpPool does not divide")
    attributes = _geometry(stride, padding) | {
        "kernel_shape": window or x.shape[2:],
        "ceil_mode": int(ceil_mode),
    }
    if kind == "max":
        supported(not out_qinfo or out_qinfo == x.qinfo, "a maximum that is requantized")
        return Node("MaxPool", (values_of(x),), attributes)
    attributes["count_include_pad"] = int(not exclude_padding)
    if not out_qinfo:
        return Node("AveragePool", (x,), attributes) if window else Node("GlobalAveragePool", (x,))
    if not window:
        return _global_average(x, out_qinfo, channels_last=False)
    inputs = *_operand(x), *_quantization(out_qinfo, x)
    return Node("QLinearAveragePool", inputs, attributes, MICROSOFT)


def reduce_mean(x: Any, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None) -> Node:
    if not out_qinfo:
        return _reduction("ReduceMean")(x, axes=axes, keepdims=keepdims)
    reduced = sorted(axis % x.ndim for axis in axes)
    cells = math.prod(x.shape[axis] for axis in reduced)
    # The channels are last if the axes leave some that are, so that both kernels get their turn.
    channels = math.prod(x.shape[reduced[-1] + 1 :])
    together = np.moveaxis(x.values, reduced, range(reduced[-1] + 1 - len(axes), reduced[-1] + 1))
    shape = (-1, cells, 1, channels) if channels > 1 else (1, -1, cells, 1)
    image = QArray(together.reshape(shape), x.qinfo)
    return _global_average(image, out_qinfo, channels > 1)._replace(is_reshaped=True)


def _global_average(x: QArray, out_qinfo: QuantInfo, channels_last: bool) -> Node:
    inputs = *_operand(x), *_quantization(out_qinfo, x)
    return Node(
        "QLinearGlobalAveragePool", inputs, {"channels_last": int(channels_last)}, MICROSOFT
    )


def _reduction(op_type: str) -> Callable[..., Node]:
    def build(x: Any, *, axes: Sizes, keepdims: bool) -> Node:
        attributes = {"keepdims": int(keepdims), "noop_with_empty_axes": 1}
        return Node(op_type, (values_of(x), Constant(np.array(axes, np.int64))), attributes)

    return build


def _binary(op_type: str, quantized: str = "") -> Callable[..., Node]:
    def build(x: Any, y: Any, *, out_qinfo: QuantInfo | None) -> Node:
        if not out_qinfo:
            return Node(op_type, (x, y))
        inputs = *_operand(x), *_operand(y), *_quantization(out_qinfo, x)
        return Node(quantized, inputs, domain=MICROSOFT)

    return build


def _unary(op_type: str, quantized: str = "") -> Callable[..., Node]:
    def build(x: Any, *, out_qinfo: QuantInfo | None) -> Node:
        if not out_qinfo:
            return Node(op_type, (x,))
        return Node(quantized, (*_operand(x), *_quantization(out_qinfo, x)), domain=MICROSOFT)

    return build


def _geometry(stride: Sizes, padding: Padding) -> dict[str, Any]:
    before, after = zip(*padding)
    return {"strides": stride, "pads": before + after}


def _quantization(qinfo: QuantInfo, like: QArray) -> tuple[Constant, Constant]:
    scale = np.asarray(qinfo.scale, np.float32)
    return Constant(scale), Constant(np.full(scale.shape, qinfo.zero_point, like.values.dtype))


def _operand(x: QArray) -> tuple[Any, ...]:
    return x.values, *_quantization(x.qinfo, x)


def _weights(w: QArray) -> tuple[Constant, ...]:
    return Constant(w.values), *_quantization(w.qinfo, w)


_UNARY = ("exp", "log", "neg", "abs", "sin", "cos", "sqrt", "round", "floor", "ceil", "tanh")
FLOAT_ONLY = ("reduce_sum", "sub", "div", *_UNARY)
BUILDERS: dict[str, Callable[..., Node]] = {
    "conv2d": conv2d,
    "conv3d": convolution,
    "fully_connected": fully_connected,
    "matmul": matmul,
    "pool2d": pool,
    "pool3d": pool,
    "reduce_mean": reduce_mean,
    **{f"reduce_{name}": _reduction(f"Reduce{name.title()}") for name in ("sum", "max", "min")},
    "add": _binary("Add", "QLinearAdd"),
    "mul": _binary("Mul", "QLinearMul"),
    "sub": _binary("Sub"),
    "div": _binary("Div"),
    "logistic": _unary("Sigmoid", "QLinearSigmoid"),
    **{op: _unary(op.title()) for op in _UNARY},
}

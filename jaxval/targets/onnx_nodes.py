"""The catalogue's operators as ONNX's, or ONNX Runtime's own. Convolutions are channels first."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxval.core.attributes import Attrs, AttrValue, Padding, Sizes
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, values_of, with_values
from jaxval.targets.runtimes import Constant, supported

MICROSOFT = "com.microsoft"


class OnnxNode(NamedTuple):
    op_type: str
    inputs: tuple[np.ndarray | Constant | None, ...]
    attributes: Mapping[str, AttrValue] = {}
    domain: str = ""
    is_reshaped: bool = False
    """Whether the node works on a reshaped input, so that its output must be reshaped back."""


def convolution(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int | None = None,
    out_qinfo: QuantInfo | None,
) -> OnnxNode:
    attributes = _geometry(stride, padding) | {
        "dilations": dilation,
        "group": x.shape[1] // w.shape[1],
    }
    inputs = *_operand(x), *_operand(w, is_stored=True)
    rest = () if bias is None else (Constant(bias),)
    if not out_qinfo:
        return OnnxNode("Conv", (*inputs, *rest), attributes)
    return OnnxNode("QLinearConv", (*inputs, *_quantization(out_qinfo, x), *rest), attributes)


def fully_connected(
    x: HostTensor, w: HostTensor, bias: np.ndarray | None = None, *, out_qinfo: QuantInfo | None
) -> OnnxNode:
    rows = with_values(x, values_of(x).reshape(-1, w.shape[1]))
    inputs = *_operand(rows), *_operand(w, is_stored=True), None if bias is None else Constant(bias)
    if not out_qinfo:
        return OnnxNode("Gemm", inputs, {"transB": 1}, is_reshaped=True)
    inputs += _quantization(out_qinfo, x)
    return OnnxNode("QGemm", inputs, {"transB": 1}, MICROSOFT, is_reshaped=True)


def matmul(a: HostTensor, b: HostTensor, *, out_qinfo: QuantInfo | None) -> OnnxNode:
    if not out_qinfo:
        return OnnxNode("MatMul", (values_of(a), values_of(b)))
    per_column = isinstance(b, QArray) and b.qinfo.per_channel
    supported(not per_column or b.ndim == 2, "batches with a scale for each column")
    inputs = *_operand(a), *_operand(b, is_stored=True), *_quantization(out_qinfo, a)
    return OnnxNode("QLinearMatMul", inputs)


def pool(
    x: HostTensor,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes,
    padding: Padding,
    exclude_padding: bool,
    ceil_mode: bool,
    out_qinfo: QuantInfo | None,
) -> OnnxNode:
    supported(kind != "l2", "a root mean square: LpPool does not divide")
    attributes = _geometry(stride, padding) | {
        "kernel_shape": window or x.shape[2:],
        "ceil_mode": int(ceil_mode),
    }
    if kind == "max":
        supported(
            not isinstance(x, QArray) or out_qinfo == x.qinfo, "a maximum that is requantized"
        )
        return OnnxNode("MaxPool", (values_of(x),), attributes)
    attributes["count_include_pad"] = int(not exclude_padding)
    inputs = _operand(x)
    if not out_qinfo:
        return (
            OnnxNode("AveragePool", inputs, attributes)
            if window
            else OnnxNode("GlobalAveragePool", inputs)
        )
    if not window:
        return _global_average(x, out_qinfo, channels_last=False)
    return OnnxNode(
        "QLinearAveragePool", inputs + _quantization(out_qinfo, x), attributes, MICROSOFT
    )


def reduce_mean(
    x: HostTensor, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None
) -> OnnxNode:
    if not out_qinfo:
        return _reduction("ReduceMean")(x, axes=axes, keepdims=keepdims)
    reduced = sorted(axis % x.ndim for axis in axes)
    cells = math.prod(x.shape[axis] for axis in reduced)
    # The runtime has a kernel for each place of the channels, and this way both are tested.
    channels = math.prod(x.shape[reduced[-1] + 1 :])
    together = np.moveaxis(
        values_of(x), reduced, range(reduced[-1] + 1 - len(axes), reduced[-1] + 1)
    )
    shape = (-1, cells, 1, channels) if channels > 1 else (1, -1, cells, 1)
    image = with_values(x, together.reshape(shape))
    return _global_average(image, out_qinfo, channels > 1)._replace(is_reshaped=True)


def _global_average(x: HostTensor, out_qinfo: QuantInfo, channels_last: bool) -> OnnxNode:
    inputs = *_operand(x), *_quantization(out_qinfo, x)
    return OnnxNode(
        "QLinearGlobalAveragePool", inputs, {"channels_last": int(channels_last)}, MICROSOFT
    )


def _reduction(op_type: str) -> Callable[..., OnnxNode]:
    def build(x: HostTensor, *, axes: Sizes, keepdims: bool) -> OnnxNode:
        attributes = {"keepdims": int(keepdims), "noop_with_empty_axes": 1}
        return OnnxNode(op_type, (values_of(x), Constant(np.array(axes, np.int64))), attributes)

    return build


def _elementwise(op_type: str, quantized: str = "") -> Callable[..., OnnxNode]:
    def build(*operands: HostTensor, out_qinfo: QuantInfo | None) -> OnnxNode:
        inputs = tuple(part for x in operands for part in _operand(x))
        if not out_qinfo:
            return OnnxNode(op_type, inputs)
        return OnnxNode(
            quantized, (*inputs, *_quantization(out_qinfo, operands[0])), domain=MICROSOFT
        )

    return build


def _geometry(stride: Sizes, padding: Padding) -> Attrs:
    before, after = zip(*padding)
    return {"strides": stride, "pads": before + after}


def _quantization(qinfo: QuantInfo, like: HostTensor) -> tuple[Constant, Constant]:
    """The scale, and the zero point in the codes of `like`."""
    scale = np.asarray(qinfo.scale, np.float32)
    return Constant(scale), Constant(np.full(scale.shape, qinfo.zero_point, values_of(like).dtype))


def _operand(x: HostTensor, is_stored: bool = False) -> tuple[np.ndarray | Constant, ...]:
    """The one input that stands for floats, or the three that stand for codes."""
    values = Constant(values_of(x)) if is_stored else values_of(x)
    return (values, *_quantization(x.qinfo, x)) if isinstance(x, QArray) else (values,)


_UNARY = ("exp", "log", "neg", "abs", "sin", "cos", "sqrt", "round", "floor", "ceil", "tanh")
FLOAT_ONLY = ("reduce_sum", "sub", "div", *_UNARY)
BUILDERS: dict[str, Callable[..., OnnxNode]] = {
    "conv2d": convolution,
    "conv3d": convolution,
    "fully_connected": fully_connected,
    "matmul": matmul,
    "pool2d": pool,
    "pool3d": pool,
    "reduce_mean": reduce_mean,
    **{f"reduce_{name}": _reduction(f"Reduce{name.title()}") for name in ("sum", "max", "min")},
    "add": _elementwise("Add", "QLinearAdd"),
    "mul": _elementwise("Mul", "QLinearMul"),
    "sub": _elementwise("Sub"),
    "div": _elementwise("Div"),
    "logistic": _elementwise("Sigmoid", "QLinearSigmoid"),
    **{op: _elementwise(op.title()) for op in _UNARY},
}

"""ONNX Runtime's CPU execution provider, as `cpu`.

First come the catalogue's operators as ONNX's nodes, or the runtime's own, with channels first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import ModelProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from jaxval.core.attributes import Attrs, AttrValue, Padding, Sizes
from jaxval.core.call import OutputSpec
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, values_of, with_values
from jaxval.targets.runtimes import Constant, Runtime, supported

MICROSOFT = "com.microsoft"
_OPSETS = {"": 19, MICROSOFT: 1}
_IR_VERSION = 9
_FATAL_ONLY = 4
# Older releases take only one zero point for the weights of a convolution.
_REFUSALS = ("parameter out of computation range", "zero point of per-channel filter")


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
    attributes = _geometry(stride, padding, dilations=dilation, group=x.shape[1] // w.shape[1])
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


def integer_conv2d(
    x: QArray, w: QArray, *, stride: Sizes, padding: Padding, dilation: Sizes, groups: int | None
) -> OnnxNode:
    supported(not np.ndim(w.qinfo.zero_point), "a zero point for each channel")
    attributes = _geometry(stride, padding, dilations=dilation, group=x.shape[1] // w.shape[1])
    return OnnxNode("ConvInteger", _integer_operands(x, w), attributes)


def integer_matmul(a: QArray, b: QArray) -> OnnxNode:
    supported(not np.ndim(a.qinfo.zero_point), "a zero point for each row")
    per_column = np.ndim(b.qinfo.zero_point)
    supported(not per_column or b.ndim == 2, "batches with a zero point for each column")
    return OnnxNode("MatMulInteger", _integer_operands(a, b))


def _integer_operands(x: QArray, w: QArray) -> tuple[np.ndarray | Constant, ...]:
    zero_points = (np.asarray(each.qinfo.zero_point, each.values.dtype) for each in (x, w))
    return x.values, Constant(w.values), *map(Constant, zero_points)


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
    cells = window or x.shape[2:]
    attributes = _geometry(stride, padding, kernel_shape=cells, ceil_mode=int(ceil_mode))
    if kind == "max":
        is_requantized = isinstance(x, QArray) and out_qinfo != x.qinfo
        supported(not is_requantized, "a maximum that is requantized")
        return OnnxNode("MaxPool", (values_of(x),), attributes)
    if not window:
        return _global_average(x, out_qinfo, channels_last=False)
    attributes["count_include_pad"] = int(not exclude_padding)
    if not out_qinfo:
        return OnnxNode("AveragePool", _operand(x), attributes)
    inputs = *_operand(x), *_quantization(out_qinfo, x)
    return OnnxNode("QLinearAveragePool", inputs, attributes, MICROSOFT)


def reduce_mean(
    x: HostTensor, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None
) -> OnnxNode:
    if not out_qinfo:
        return _reduction("ReduceMean")(x, axes=axes, keepdims=keepdims)
    reduced = sorted(axis % x.ndim for axis in axes)
    cells = math.prod(x.shape[axis] for axis in reduced)
    # The runtime has a kernel for each place of the channels, and this way both are tested.
    end = reduced[-1] + 1
    channels = math.prod(x.shape[end:])
    together = np.moveaxis(values_of(x), reduced, range(end - len(axes), end))
    shape = (-1, cells, 1, channels) if channels > 1 else (1, -1, cells, 1)
    image = with_values(x, together.reshape(shape))
    return _global_average(image, out_qinfo, channels > 1)._replace(is_reshaped=True)


def _global_average(x: HostTensor, out_qinfo: QuantInfo | None, channels_last: bool) -> OnnxNode:
    if not out_qinfo:
        return OnnxNode("GlobalAveragePool", _operand(x))
    inputs = *_operand(x), *_quantization(out_qinfo, x)
    attributes = {"channels_last": int(channels_last)}
    return OnnxNode("QLinearGlobalAveragePool", inputs, attributes, MICROSOFT)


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
        inputs += _quantization(out_qinfo, operands[0])
        return OnnxNode(quantized, inputs, domain=MICROSOFT)

    return build


def _geometry(stride: Sizes, padding: Padding, **others: AttrValue) -> Attrs:
    before, after = zip(*padding)
    return {"strides": stride, "pads": before + after, **others}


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
    "integer_conv2d": integer_conv2d,
    "integer_matmul": integer_matmul,
    "dynamic_quantize": lambda x: OnnxNode("DynamicQuantizeLinear", (x,)),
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


def model_of(node: OnnxNode, *specs: OutputSpec) -> tuple[ModelProto, dict[str, np.ndarray]]:
    """A model that holds `node` alone, and what to feed it."""
    names, feeds, constants = [], {}, []
    for position, operand in enumerate(node.inputs):
        names.append("" if operand is None else f"input{position}")
        if isinstance(operand, Constant):
            constants.append(numpy_helper.from_array(operand.values, names[-1]))
        elif operand is not None:
            feeds[names[-1]] = np.array(operand, order="C")
    declare, element = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
    inputs = [declare(name, element(x.dtype), x.shape) for name, x in feeds.items()]
    results = [f"output{position}" for position in range(len(specs))]
    outputs = [declare(name, element(spec.storage), None) for name, spec in zip(results, specs)]
    step = helper.make_node(node.op_type, names, results, domain=node.domain, **node.attributes)
    graph = helper.make_graph([step], node.op_type, inputs, outputs, constants)
    opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), feeds


def _execute(node: OnnxNode, specs: Sequence[OutputSpec]) -> list[np.ndarray]:
    model, feeds = model_of(node, *specs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        results = session.run(None, feeds)
    except (errors.NotImplemented, errors.Fail, errors.RuntimeException) as error:
        if isinstance(error, errors.NotImplemented) or any(
            words in str(error) for words in _REFUSALS
        ):
            raise NotImplementedError(f"ONNX Runtime refuses the model: {error}") from None
        raise
    return [y.reshape(spec.shape) if node.is_reshaped else y for y, spec in zip(results, specs)]


cpu = Runtime(
    BUILDERS,
    _execute,
    float_only=FLOAT_ONLY,
    opt_in=("per_channel",),
    channels_first=True,
)

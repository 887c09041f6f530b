"""LiteRT's three sets of CPU kernels: `reference`, `optimized` and `xnnpack`.

First come the catalogue's operators as LiteRT's nodes. Tensors are NHWC, and weights HWIO.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.attributes import Padding, Sizes
from jaxval.core.call import OutputSpec, Shape
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, type_of, values_of, with_values
from jaxval.reference import pooling
from jaxval.targets.runtimes import Constant, Runtime, halves, rearranged, same_padding, supported
from jaxval.targets.sessions import RESOLVERS

_FUSED: dict[tuple[str, float, float], int] = {
    ("identity", 0, 0): schema.ActivationFunctionType.NONE,
    ("relu", 0, 0): schema.ActivationFunctionType.RELU,
    ("bounded_relu", 6, 0): schema.ActivationFunctionType.RELU6,
    ("lu_bounded_relu", 1, -1): schema.ActivationFunctionType.RELU_N1_TO_1,
}
_POOLS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}
FILE_IDENTIFIER = b"TFL3"
_SCHEMA_VERSION = 3
_HIGHEST_OLD_CODE = 127  # the schema's older field for an operator's code has 8 bits
# Some kernels look at their tensors' types only when they run.
_REFUSAL = re.compile(r"not (currently )?supported|unsupported|only supports?", re.IGNORECASE)


class LiteRtNode(NamedTuple):
    code: str
    inputs: tuple[HostTensor | Constant, ...]
    options_type: str = ""
    options: Mapping[str, object] = {}
    version: int = 1
    """Of the operator. Later ones take more types."""


def conv2d(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int | None,
    activation: Activation,
    out_qinfo: QuantInfo | None,
) -> LiteRtNode:
    extents = tuple((taps - 1) * step + 1 for taps, step in zip(w.shape, dilation))
    is_same = any(map(any, padding)) and padding == _same_padding(x, extents, stride)
    options = {
        **_geometry(stride, is_same),
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
        "fusedActivationFunction": _fused(activation),
    }
    x = x if is_same else _padded(x, padding, _zero(x))
    if groups != 1 and w.shape[2] == 1:
        options["depthMultiplier"] = w.shape[3] // x.shape[3]
        inputs = x, *_parameters(x, rearranged(w, "HWIO", "IHWO"), bias, 3)
        return LiteRtNode("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", options, version=3)
    inputs = x, *_parameters(x, rearranged(w, "HWIO", "OHWI"), bias, 0)
    return LiteRtNode("CONV_2D", inputs, "Conv2DOptions", options, version=3)


def fully_connected(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    activation: Activation,
    out_qinfo: QuantInfo | None,
) -> LiteRtNode:
    options = {"fusedActivationFunction": _fused(activation), "keepNumDims": True}
    inputs = x, *_parameters(x, w, bias, 0)
    return LiteRtNode("FULLY_CONNECTED", inputs, "FullyConnectedOptions", options, version=5)


def pool2d(
    x: HostTensor,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes,
    padding: Padding,
    exclude_padding: bool,
    ceil_mode: bool,
) -> LiteRtNode:
    window = window or x.shape[1:3]
    shape = pooling.output_shape(
        x.shape, window=window, stride=stride, padding=padding, ceil_mode=ceil_mode
    )
    # The padding that the windows really reach, which ceil_mode may widen.
    axes = zip(x.shape[1:], shape[1:], window, stride, padding)
    reached = tuple(
        (before, max((count - 1) * step + cells - size - before, 0))
        for size, count, cells, step, (before, _) in axes
    )
    is_skipped = exclude_padding or kind == "max" or not any(map(any, padding))
    is_same = is_skipped and reached == _same_padding(x, window, stride)
    if any(map(any, reached)) and not is_same:
        is_counted = not exclude_padding and np.less_equal(reached, padding).all()
        supported(kind == "max" or is_counted, "padding left out of a mean, unless it is SAME")
        lowest = type_of(x).lowest if isinstance(x, QArray) else -np.inf
        x = _padded(x, reached, lowest if kind == "max" else _zero(x))
    options = _geometry(stride, is_same) | {"filterHeight": window[0], "filterWidth": window[1]}
    return LiteRtNode(_POOLS[kind], (x,), "Pool2DOptions", options)


def _reduction(code: str, rescales: bool) -> Callable[..., LiteRtNode]:
    """A builder that names `out_qinfo` is given cases that vary it."""

    def plain(x: HostTensor, *, axes: Sizes, keepdims: bool) -> LiteRtNode:
        listed = Constant(np.array(axes, np.int32))
        return LiteRtNode(code, (x, listed), "ReducerOptions", {"keepDims": keepdims})

    def rescaling(
        x: HostTensor, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None
    ) -> LiteRtNode:
        return plain(x, axes=axes, keepdims=keepdims)

    return rescaling if rescales else plain


def _elementwise(code: str, options_type: str = "", **options: object) -> Callable[..., LiteRtNode]:
    def build(*inputs: HostTensor, out_qinfo: QuantInfo | None) -> LiteRtNode:
        return LiteRtNode(code, inputs, options_type, options)

    return build


def _geometry(stride: Sizes, is_same: bool) -> dict[str, int]:
    padding = schema.Padding.SAME if is_same else schema.Padding.VALID
    return {"padding": padding, "strideH": stride[0], "strideW": stride[1]}


def _fused(activation: Activation) -> int:
    resolved = resolve_activation(activation)
    supported(resolved in _FUSED, f"the fused activation {activation}")
    return _FUSED[resolved]


def _parameters(
    x: HostTensor, w: HostTensor, bias: np.ndarray | None, axis: int
) -> tuple[Constant, Constant]:
    """The weights and the bias. A missing bias is zero, as the converter writes it."""
    if not isinstance(w, QArray):
        return Constant(w), Constant(np.zeros(w.shape[axis], w.dtype) if bias is None else bias)
    assert isinstance(x, QArray)
    is_16x8 = type_of(x).bits == 16
    wanted = np.dtype(np.int8) if is_16x8 else x.values.dtype
    supported(w.values.dtype == wanted, f"weights other than {wanted} for this input")
    if type_of(w).lowest < 0:
        supported(not np.any(w.qinfo.zero_point), "int8 weights with a zero point")
    else:
        supported(not w.qinfo.per_channel, "uint8 weights with a scale for each channel")
    bias = np.zeros(w.shape[axis], np.int64 if is_16x8 else np.int32) if bias is None else bias
    units = QuantInfo(x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64))
    return Constant(w.values, w.qinfo, axis), Constant(bias, units)


def _same_padding(x: HostTensor, extents: Sizes, stride: Sizes) -> Padding:
    return tuple(halves(same_padding(x.shape[1:], extents, stride)))


def _zero(x: HostTensor) -> int:
    return x.qinfo.zero_point if isinstance(x, QArray) else 0


def _padded(x: HostTensor, padding: Padding, value: float) -> HostTensor:
    """LiteRT has no explicit padding. A converter puts a PAD in front, and this stands for it."""
    return with_values(x, np.pad(values_of(x), ((0, 0), *padding, (0, 0)), constant_values=value))


# On codes, tanh and logistic have one fixed output quantization, and rsqrt refuses negative inputs.
FLOAT_ONLY = ("neg", "sin", "cos", "sqrt", "rsqrt", "round", "floor", "ceil", "tanh", "logistic")
BUILDERS: dict[str, Callable[..., LiteRtNode]] = {
    "conv2d": conv2d,
    "fully_connected": fully_connected,
    "pool2d": pool2d,
    "reduce_mean": _reduction("MEAN", rescales=True),
    "reduce_sum": _reduction("SUM", rescales=True),
    "reduce_max": _reduction("REDUCE_MAX", rescales=False),
    "reduce_min": _reduction("REDUCE_MIN", rescales=False),
    # As the converter does, these turn off the int16 kernels that take only powers of two.
    "add": _elementwise("ADD", "AddOptions", potScaleInt16=False),
    "sub": _elementwise("SUB", "SubOptions", potScaleInt16=False),
    "mul": _elementwise("MUL", "MulOptions"),
    **{op: _elementwise(op.upper()) for op in ("exp", "log", "abs", *FLOAT_ONLY)},
}


class _AlignedBuffer(schema.BufferT):
    """LiteRT warns of an int64 bias that is aligned to 4 bytes only."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(np.asarray(self.data)))
        return int(super().Pack(builder))


def serialized(node: LiteRtNode, output: OutputSpec) -> bytes:
    """The .tflite file of a model that holds `node` alone."""
    tensors, fed = [], []
    buffers = [schema.BufferT()]  # the first is empty, for the tensors that have no data
    for position, operand in enumerate(node.inputs):
        if isinstance(operand, Constant):
            values = operand.values
            tensor = _tensor(values.shape, values.dtype, operand.qinfo, operand.axis)
            tensor.buffer = len(buffers)
            buffers.append(_AlignedBuffer(data=values.flatten().view(np.uint8)))
        else:
            qinfo = operand.qinfo if isinstance(operand, QArray) else None
            tensor = _tensor(operand.shape, values_of(operand).dtype, qinfo)
            fed.append(position)
        tensors.append(tensor)
    tensors.append(_tensor(output.shape, output.storage, output.qinfo))
    operands, outputs = list(range(len(node.inputs))), [len(node.inputs)]
    operator = schema.OperatorT(inputs=operands, outputs=outputs)
    if node.options_type:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, node.options_type)
        operator.builtinOptions = getattr(schema, f"{node.options_type}T")(**node.options)
    code = getattr(schema.BuiltinOperator, node.code)
    entry = schema.OperatorCodeT(builtinCode=code, version=node.version)
    entry.deprecatedBuiltinCode = min(code, _HIGHEST_OLD_CODE)
    graph = schema.SubGraphT(tensors=tensors, inputs=fed, outputs=outputs, operators=[operator])
    model = schema.ModelT(
        version=_SCHEMA_VERSION, operatorCodes=[entry], subgraphs=[graph], buffers=buffers
    )
    return packed(model)


def packed(model: schema.ModelT) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=FILE_IDENTIFIER)
    return bytes(builder.Output())


def _tensor(
    shape: Shape, storage: np.dtype, qinfo: QuantInfo | None, axis: int = 0
) -> schema.TensorT:
    element = getattr(schema.TensorType, storage.name.upper())
    tensor = schema.TensorT(shape=list(shape), type=element)
    if qinfo:
        scales = np.atleast_1d(np.float32(qinfo.scale))
        zero_points = np.full(len(scales), qinfo.zero_point, np.int64)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=axis
        )
    return tensor


def _execute(
    resolver: OpResolverType, node: LiteRtNode, outputs: Sequence[OutputSpec]
) -> list[np.ndarray]:
    model = serialized(node, *outputs)
    interpreter = Interpreter(
        model_content=model, num_threads=1, experimental_op_resolver_type=resolver
    )
    try:
        interpreter.allocate_tensors()
    except RuntimeError as refusal:
        raise NotImplementedError(f"LiteRT refuses the model: {refusal}") from None
    if resolver == OpResolverType.BUILTIN:
        # Nothing public tells whether the delegate took the node or left it to a builtin kernel.
        names = [details["op_name"] for details in interpreter._get_ops_details()]
        supported("DELEGATE" in names, f"this {node.code} into XNNPACK")
    fed = (x for x in node.inputs if not isinstance(x, Constant))
    for details, tensor in zip(interpreter.get_input_details(), fed, strict=True):
        interpreter.set_tensor(details["index"], np.array(values_of(tensor), order="C"))
    try:
        interpreter.invoke()
    except RuntimeError as error:
        if _REFUSAL.search(str(error)):
            raise NotImplementedError(f"LiteRT refuses the model: {error}") from None
        raise
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def _runtime(target: str) -> Runtime:
    return Runtime(
        BUILDERS,
        functools.partial(_execute, getattr(OpResolverType, RESOLVERS[target])),
        float_only=FLOAT_ONLY,
        opt_in=("per_channel", "always_per_channel"),
        channels_first=False,
        rare_codes=("qsymm16",),
    )


reference = _runtime("litert")
optimized = _runtime("litert-optimized")
xnnpack = _runtime("litert-xnnpack")

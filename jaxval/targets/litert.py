"""LiteRT's three sets of CPU kernels: `reference`, `optimized` and `xnnpack`."""

import functools
import re

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jaxval.core.call import OutputSpec, Shape
from jaxval.core.quantized import QArray, QuantInfo, values_of
from jaxval.targets.litert_nodes import BUILDERS, FLOAT_ONLY, LiteRtNode
from jaxval.targets.runtimes import Constant, Runtime, supported

_SCHEMA_VERSION = 3
_HIGHEST_OLD_CODE = 127  # the schema's older field for an operator's code has 8 bits
# Some kernels look at their tensors' types only when they run.
_REFUSAL = re.compile(r"not (currently )?supported|unsupported|only supports?", re.IGNORECASE)


def serialized(node: LiteRtNode, output: OutputSpec) -> bytes:
    """The .tflite file of a model that holds `node` alone."""
    tensors, fed = [], []
    buffers = [schema.BufferT()]  # the first is empty, for the tensors that have no data
    for position, operand in enumerate(node.inputs):
        if isinstance(operand, Constant):
            values = operand.values
            tensor = _tensor(values.shape, values.dtype, operand.qinfo, operand.axis)
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=values.flatten().view(np.uint8)))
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
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _tensor(
    shape: Shape, storage: np.dtype, qinfo: QuantInfo | None, axis: int = 0
) -> schema.TensorT:
    tensor = schema.TensorT(
        shape=list(shape), type=getattr(schema.TensorType, storage.name.upper())
    )
    if qinfo:
        scales = np.atleast_1d(np.float32(qinfo.scale))
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales,
            zeroPoint=np.full(len(scales), qinfo.zero_point, np.int64),
            quantizedDimension=axis,
        )
    return tensor


def _execute(resolver: OpResolverType, node: LiteRtNode, output: OutputSpec) -> np.ndarray:
    interpreter = Interpreter(
        model_content=serialized(node, output),
        num_threads=1,
        experimental_op_resolver_type=resolver,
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
    return np.asarray(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def _runtime(resolver: OpResolverType) -> Runtime:
    return Runtime(
        BUILDERS,
        functools.partial(_execute, resolver),
        float_only=FLOAT_ONLY,
        opt_in=("per_channel", "always_per_channel"),
        packages=("ai-edge-litert",),
        channels_first=False,
    )


reference = _runtime(OpResolverType.BUILTIN_REF)
optimized = _runtime(OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
xnnpack = _runtime(OpResolverType.BUILTIN)

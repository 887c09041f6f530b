"""LiteRT's three sets of CPU kernels: `reference`, `optimized` and `xnnpack`."""

import functools
import re
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from jaxval.core.call import OutputSpec
from jaxval.core.quantized import QuantInfo, values_of
from jaxval.targets.litert_nodes import BUILDERS, FLOAT_ONLY, Constant, Node
from jaxval.targets.runtimes import Runtime, supported

_SCHEMA_VERSION = 3
_ABSENT = -1
# Some kernels look at their tensors' types only when they run.
_REFUSAL = re.compile(r"not (currently )?supported|unsupported|only supports?", re.IGNORECASE)


def serialized(node: Node, output: OutputSpec) -> bytes:
    """The .tflite file of a model that holds `node` alone."""
    tensors: list[Any] = []
    buffers, operands, fed = [schema.BufferT()], [], []
    for operand in node.inputs:
        operands.append(_ABSENT if operand is None else len(tensors))
        if isinstance(operand, Constant):
            values = np.ascontiguousarray(operand.values)
            tensor = _tensor(np.shape(operand.values), values.dtype, operand.qinfo, operand.axis)
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=values.reshape(-1).view(np.uint8)))
            tensors.append(tensor)
        elif operand is not None:
            fed.append(len(tensors))
            qinfo = getattr(operand, "qinfo", None)
            tensors.append(_tensor(operand.shape, values_of(operand).dtype, qinfo))
    tensors.append(_tensor(output.shape, output.storage, output.qinfo))
    outputs = [len(tensors) - 1]
    operator = schema.OperatorT(inputs=operands, outputs=outputs)
    if node.options_type:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, node.options_type)
        operator.builtinOptions = getattr(schema, f"{node.options_type}T")(**node.options)
    code = getattr(schema.BuiltinOperator, node.code)
    graph = schema.SubGraphT(tensors=tensors, inputs=fed, outputs=outputs, operators=[operator])
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[
            schema.OperatorCodeT(
                deprecatedBuiltinCode=min(code, 127), builtinCode=code, version=node.version
            )
        ],
        subgraphs=[graph],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _tensor(shape: tuple[int, ...], storage: Any, qinfo: QuantInfo | None, axis: int = 0) -> Any:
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


def _execute(resolver: Any, node: Node, output: OutputSpec) -> np.ndarray:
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
    fed = (x for x in node.inputs if x is not None and not isinstance(x, Constant))
    for details, tensor in zip(interpreter.get_input_details(), fed, strict=True):
        interpreter.set_tensor(details["index"], np.array(values_of(tensor), order="C"))
    try:
        interpreter.invoke()
    except RuntimeError as error:
        if _REFUSAL.search(str(error)):
            raise NotImplementedError(f"LiteRT refuses the model: {error}") from None
        raise
    return np.asarray(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def _runtime(resolver: Any) -> Runtime:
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

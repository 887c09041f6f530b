"""ONNX Runtime's CPU execution provider, as `cpu`."""

import numpy as np
import onnxruntime
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from jaxval.core.call import OutputSpec, Shape
from jaxval.targets.onnx_nodes import BUILDERS, FLOAT_ONLY, MICROSOFT, OnnxNode
from jaxval.targets.runtimes import Constant, Runtime

_OPSETS = {"": 19, MICROSOFT: 1}
_IR_VERSION = 9
_FATAL_ONLY = 4
_REFUSALS = ("parameter out of computation range",)


def model_of(node: OnnxNode, output: OutputSpec) -> tuple[ModelProto, dict[str, np.ndarray]]:
    """A model that holds `node` alone, and what to feed it."""
    names, feeds, constants = [], {}, []
    for position, operand in enumerate(node.inputs):
        names.append("" if operand is None else f"input{position}")
        if isinstance(operand, Constant):
            constants.append(numpy_helper.from_array(operand.values, names[-1]))
        elif operand is not None:
            feeds[names[-1]] = np.array(operand, order="C")
    graph = helper.make_graph(
        [helper.make_node(node.op_type, names, ["output"], domain=node.domain, **node.attributes)],
        node.op_type,
        [_declared(name, x.dtype, x.shape) for name, x in feeds.items()],
        [_declared("output", output.storage, None)],
        constants,
    )
    opsets = [helper.make_opsetid(*pair) for pair in _OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), feeds


def _declared(name: str, storage: np.dtype, shape: Shape | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(storage), shape)


def _execute(node: OnnxNode, output: OutputSpec) -> np.ndarray:
    model, feeds = model_of(node, output)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        (result,) = session.run(None, feeds)
    except (errors.NotImplemented, errors.Fail, errors.RuntimeException) as error:
        if isinstance(error, errors.NotImplemented) or any(r in str(error) for r in _REFUSALS):
            raise NotImplementedError(f"ONNX Runtime refuses the model: {error}") from None
        raise
    return result.reshape(output.shape) if node.is_reshaped else result


cpu = Runtime(
    BUILDERS,
    _execute,
    float_only=FLOAT_ONLY,
    opt_in=("per_channel",),
    packages=("onnxruntime",),
    channels_first=True,
)

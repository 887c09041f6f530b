"""Runs a whole model in its runtime.

A reproducer gets a copy of `run_onnx` or `run_tflite`, so each imports its runtime itself.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

AS_IT_IS, FUSING, USUAL = "ORT_DISABLE_ALL", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"
"""ONNX Runtime's levels of optimization. Only the last changes layouts."""
RESOLVERS = {
    "litert": "BUILTIN_REF",
    "litert-optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "litert-xnnpack": "BUILTIN",
}
"""For each of LiteRT's targets, the name of its set of kernels."""


def run_onnx(
    model: bytes, inputs: Sequence[np.ndarray], level: str, saved_as: str = ""
) -> list[Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, saved_as
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs)})


def with_rewritten(model: bytes, inputs: Sequence[np.ndarray], level: str) -> tuple[Any, bytes]:
    """The outputs, and the graph that ONNX Runtime really ran."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rewritten.onnx")
        return run_onnx(model, inputs, level, str(path)), path.read_bytes()


def run_tflite(model: bytes, inputs: Sequence[np.ndarray], resolver: str) -> list[Any]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = getattr(OpResolverType, resolver)
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    ports = interpreter.get_input_details()
    for port, x in zip(ports, inputs):
        if tuple(port["shape"]) != x.shape:
            interpreter.resize_tensor_input(port["index"], x.shape)
    interpreter.allocate_tensors()
    for port, x in zip(ports, inputs):
        interpreter.set_tensor(port["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def runner_of(target: str, level: str = USUAL) -> tuple[Callable[..., Any], tuple[object, ...]]:
    """The function, and its further arguments."""
    if target in RESOLVERS:
        return run_tflite, (RESOLVERS[target],)
    return run_onnx, (level,)

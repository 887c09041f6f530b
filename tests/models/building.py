"""Small models of both formats, and their layers judged in this process."""

from collections import ChainMap
from importlib.util import find_spec

import numpy as np
from absl.testing import absltest

from jaxval.bounds.model import Model
from jaxval.core.result import ERROR, Result
from jaxval.frontends.models import open_model
from jaxval.frontends.models.feeds import feeds_for
from jaxval.targets import sessions
from jaxval.verdict.contract import as_returned
from jaxval.verdict.judge import judge

needs_onnx = absltest.skipUnless(find_spec("onnx") and find_spec("onnxruntime"), "needs the extra")
needs_litert = absltest.skipUnless(find_spec("ai_edge_litert"), "needs the extra")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def codes(*shape, low=-127, high=127, dtype=np.int8):
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def onnx_model(graph, opset=19, **constants):
    """From ONNX's text form. A Python float is a float32."""
    from onnx import numpy_helper, parser

    opsets = f'["" : {opset}, "com.microsoft" : 1]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> model {graph}")
    for name, x in constants.items():
        x = np.asarray(x, np.float32 if isinstance(x, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(x, name))
    return model


def onnx_file(folder, graph, opset=19, **constants):
    path = folder / "model.onnx"
    path.write_bytes(onnx_model(graph, opset, **constants).SerializeToString())
    return path


class LiteRtModel:
    """Tensors go by their indices. `quantized` is a scale, a zero point and an axis."""

    def __init__(self):
        from ai_edge_litert import schema_py_generated as schema

        self.schema = schema
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])

    def tensor(self, shape, dtype=np.float32, quantized=None, name=""):
        kind = getattr(self.schema.TensorType, np.dtype(dtype).name.upper())
        tensor = self.schema.TensorT(list(shape), kind, name=name or f"t{len(self.graph.tensors)}")
        if quantized:
            scale, zero_point, axis = (*quantized, 0)[:3]
            scales = np.atleast_1d(np.float32(scale))
            tensor.quantization = self.schema.QuantizationParametersT(
                scale=scales, zeroPoint=np.full(len(scales), zero_point), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *described, **more):
        self.graph.inputs.append(self.tensor(*described, **more))
        return self.graph.inputs[-1]

    def constant(self, x, quantized=None):
        x = x if isinstance(x, np.ndarray) else np.int32(x)
        index = self.tensor(x.shape, x.dtype, quantized)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(self.schema.BufferT(np.frombuffer(x.tobytes(), np.uint8)))
        return index

    def node(self, kind, inputs, outputs, options="", **values):
        """An input that is no index becomes a constant. It gives the first output."""
        schema, outputs = self.schema, np.atleast_1d(outputs).tolist()
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(min(number, 127), builtinCode=number)
        code.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
        inputs = [x if isinstance(x, int) else self.constant(x) for x in inputs]
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**values)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = outputs
        return outputs[0]

    def saved(self, folder):
        from jaxval.targets.litert import packed

        path = folder / "model.tflite"
        path.write_bytes(packed(self.model))
        return path


def judged(network, layer, values, spoils=False):
    """The first of its readings that passes, or else the first. `spoils` moves one element."""
    readings = list(network.readings(layer, values))
    outputs = [values[key] for key in layer.outputs if key]
    if spoils:
        outputs[0] = _spoiled(outputs[0])
    results = [
        judge(
            Result(layer.node.name, layer.node.kind, "", ERROR, ordinary=True),
            reading.operator,
            reading.call,
            as_returned(reading.arranged(outputs)),
            Model(),
        )
        for reading in readings
    ]
    return next((result for result in results if not result.failed), results[0])


def _spoiled(y):
    """Its largest element is off by 2%, or by two codes. If that is not finite, it becomes 1."""
    y, at = np.array(y), np.argmax(np.abs(y.astype(np.float64)))
    if y.dtype.kind in "biu":
        y.flat[at] ^= True if y.dtype == bool else 2
    else:
        y.flat[at] = y.flat[at] * 0.98 if np.isfinite(y.flat[at]) else 1
    return y


def run_here(network, target, level=sessions.USUAL):
    """Every tensor of the network, for generated inputs."""
    feeds, model = feeds_for(network.ports, {}, 0), network.exposed()
    run, arguments = sessions.runner_of(target, level)
    outputs = run(model.data, [feeds[key] for key in model.inputs], *arguments)
    return ChainMap(dict(zip(model.outputs, outputs)), feeds, network.constants)


def assert_every_layer_is_judged(test, path, target, network=None):
    """Each passes as the runtime computes it, and fails once it is spoiled. Gives their kinds."""
    level, network = sessions.AS_IT_IS if network else sessions.USUAL, network or open_model(path)
    values = run_here(network, target, level)
    for layer in network.layers:
        result = judged(network, layer, values)
        test.assertTrue(result.ok, f"{layer.node.kind}: {result}")
        test.assertTrue(judged(network, layer, values, spoils=True).failed, layer.node.kind)
    return [layer.node.kind for layer in network.layers]

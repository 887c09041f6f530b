"""An ONNX model as a network."""

import copy
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from jaxval.cases.saved import reading
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.frontends.models.network import Layer, Node, Port, Runnable, Values
from jaxval.frontends.models.onnx import file
from jaxval.frontends.models.onnx.fusions import fusion_task
from jaxval.frontends.models.onnx.groups import QUANTIZE, layers_of
from jaxval.frontends.models.onnx.tasks import task_of
from jaxval.frontends.models.readings import Reading

# An input passes through these on its way to the node that tells what its values may be.
_PASSING_ON = ("Cast", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Transpose", "Flatten")
_OWN_DOMAINS = ("", "ai.onnx")


def opened(path: Path) -> "OnnxNetwork":
    model = file.loaded(path)
    with reading(f"{path} as an ONNX model"):
        return OnnxNetwork(model)


class OnnxNetwork:
    left_out = ()

    def __init__(self, model: onnx.ModelProto, is_rewritten: bool = False) -> None:
        self._model, self._is_rewritten, graph = model, is_rewritten, model.graph
        versions = (each.version for each in model.opset_import if each.domain in _OWN_DOMAINS)
        self._version = max(versions, default=0)
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._nodes, names = [], {proto.name for proto in graph.node}
        for place, proto in enumerate(graph.node):
            spare = (f"{proto.op_type}_{place}{'_' * more}" for more in itertools.count())
            proto.name = proto.name or next(name for name in spare if name not in names)
            node = _node(proto, place)
            if node.kind == "Constant" and (value := _constant(node.attributes)) is not None:
                self.constants[node.outputs[0]] = value
            else:
                self._nodes.append(node)
        self._nodes = _in_order(self._nodes)
        self._returned = [each.name for each in graph.output]
        self.layers = layers_of(self._nodes, self._returned, self.constants)
        self.ports = [self._port(each) for each in graph.input if each.name not in self.constants]

    def untouched(self) -> Runnable:
        inputs = [port.key for port in self.ports]
        return Runnable(self._model.SerializeToString(), inputs, self._returned)

    def exposed(self) -> Runnable:
        keys = (key for layer in self.layers for key in layer.outputs)
        hidden = [key for key in keys if key and key not in self._returned]
        model = copy.deepcopy(self._model)
        barriers = _add_barriers(model.graph, self._halves & {*hidden, *self._returned})
        model.graph.output.extend(onnx.ValueInfoProto(name=key) for key in hidden + barriers)
        inputs = [port.key for port in self.ports]
        return Runnable(model.SerializeToString(), inputs, self._returned + hidden + barriers)

    def isolated(self, layer: Layer, values: Values) -> Runnable:
        fed = [key for key in layer.inputs if key not in self.constants]
        graph = helper.make_graph(
            [self._model.graph.node[node.place] for node in layer.nodes],
            "node",
            [_declared(key, values[key]) for key in fed],
            [onnx.ValueInfoProto(name=key) for key in layer.outputs if key],
            [numpy_helper.from_array(values[k], k) for k in layer.inputs if k not in fed],
        )
        # Before version 4, an initializer had to be an input as well.
        version, opsets = max(self._model.ir_version, 4), self._model.opset_import
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
        return Runnable(model.SerializeToString(), fed, [each.name for each in graph.output])

    def readings(self, layer: Layer, values: Values) -> Iterator[Reading]:
        if layer.is_fusion:
            return fusion_task(layer, values, self.constants, self._version).readings()
        return task_of(layer, values, self._version).readings()

    def rewritten(self, data: bytes) -> "OnnxNetwork":
        return OnnxNetwork(onnx.load_model_from_string(data), is_rewritten=True)

    def _port(self, declared: onnx.ValueInfoProto) -> Port:
        name, tensor = declared.name, declared.type.tensor_type
        is_numeric = tensor.elem_type not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING)
        require(is_numeric, f"its input {name} is no tensor of numbers")
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        sizes = (
            each.dim_value if each.dim_value > 0 else each.dim_param for each in tensor.shape.dim
        )
        port = Port(name, name, dtype, tuple(sizes) if tensor.HasField("shape") else None)
        reached, lengths = {name}, []
        for node in self._nodes:
            first, second, third = (*node.inputs, "", "", "")[:3]
            if node.kind in _PASSING_ON and first in reached:
                reached.update(node.outputs)
            elif node.kind == "Gather" and second in reached and first in self._tables:
                lengths.append(self._tables[first][node.attributes.get("axis", 0)])
            elif node.kind in QUANTIZE and first in reached and {second, third} <= self._scalars:
                scale, zero = self.constants[second].item(), self.constants[third]
                ends = np.subtract(element_type(zero.dtype).integer_range, zero.item()) * scale
                port = port._replace(span=(ends[0], ends[1]))
        return port._replace(below=min(lengths, default=None))

    @functools.cached_property
    def _halves(self) -> set[str]:
        """The tensors that may be float16, unless this is a model that the runtime has written."""
        dtypes = [x.dtype for x in self.constants.values()] + [port.dtype for port in self.ports]
        casts = [node.attributes.get("to") for node in self._nodes]
        if self._is_rewritten or not (np.float16 in dtypes or onnx.TensorProto.FLOAT16 in casts):
            return set()
        declared = shape_inference.infer_shapes(self._model).graph
        types = {
            x.name: x.type.tensor_type.elem_type for x in (*declared.value_info, *declared.output)
        }
        keys = (key for node in self._nodes for key in node.outputs if key)
        return {
            key
            for key in keys
            if types.get(key, onnx.TensorProto.FLOAT16) == onnx.TensorProto.FLOAT16
        }

    @functools.cached_property
    def _tables(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the constants, as they are stored or once they are dequantized."""
        shapes = {key: x.shape for key, x in self.constants.items()}
        for node in self._nodes:
            if node.kind.endswith("DequantizeLinear") and node.inputs[0] in shapes:
                shapes[node.outputs[0]] = shapes[node.inputs[0]]
        return shapes

    @functools.cached_property
    def _scalars(self) -> set[str]:
        return {key for key, x in self.constants.items() if x.size == 1}


def _node(proto: onnx.NodeProto, place: int) -> Node:
    kind = proto.op_type if proto.domain in _OWN_DOMAINS else f"{proto.domain}.{proto.op_type}"
    attributes = {each.name: _plain(helper.get_attribute_value(each)) for each in proto.attribute}
    return Node(proto.name, kind, place, tuple(proto.input), tuple(proto.output), attributes)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _constant(attributes: Mapping[str, Any]) -> np.ndarray | None:
    ((name, value),) = attributes.items()
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(name.removesuffix("s"))
    return np.array(value, dtype) if dtype else value if name == "value" else None


def _in_order(nodes: list[Node]) -> list[Node]:
    """Each after those that it reads. ONNX asks for that, but its runtime and its tools do not."""
    producers = {key: node for node in nodes for key in node.outputs if key}
    ordered: dict[Node, None] = {}
    stack, begun = nodes[::-1], set[Node]()
    while stack:
        if (node := stack[-1]) in begun:
            ordered.setdefault(stack.pop())
            continue
        begun.add(node)
        sources: Iterable[Node | None] = map(producers.get, node.inputs)
        stack += [each for each in sources if each and each not in begun]
    return list(ordered)


def _add_barriers(graph: onnx.GraphProto, keys: Collection[str]) -> list[str]:
    """The runtime hands float16 results on in float32, unless they pass an exposed Identity."""
    sources = []
    for node in list(graph.node):
        for position, key in enumerate(node.output):
            if key in keys:
                node.output[position] = source = f"{key} before its barrier"
                graph.node.append(helper.make_node("Identity", [source], [key]))
                sources.append(source)
    return sources


def _declared(key: str, x: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)

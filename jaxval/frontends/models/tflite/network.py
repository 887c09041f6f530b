"""A LiteRT model as a network. The key of a tensor is its index."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxval.cases.saved import reading
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.frontends.models.coded import Coded, Operand
from jaxval.frontends.models.meaning import needs
from jaxval.frontends.models.network import Layer, Node, Port, Runnable, Values
from jaxval.frontends.models.readings import Reading
from jaxval.frontends.models.tflite import file
from jaxval.frontends.models.tflite.tasks import task_of
from jaxval.targets.litert import packed

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_PASSING_ON = ("CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")
# By operator, the positions of a table and of its indices.
_LOOKUPS = {"GATHER": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}


def opened(path: Path) -> "LiteRtNetwork":
    model = file.loaded(path)
    with reading(f"{path} as a LiteRT model"):
        return LiteRtNetwork(model)


class LiteRtNetwork:
    """LiteRT has no kernel for a custom operator, so that is cut out and its outputs are fed."""

    def __init__(self, model: schema.ModelT) -> None:
        self._model, self._graph = model, model.subgraphs[0]
        self._tensors = {str(i): tensor for i, tensor in enumerate(self._graph.tensors)}
        self._nodes = list(map(self._node, range(len(self._graph.operators))))
        found = ((key, file.stored(tensor, model)) for key, tensor in self._tensors.items())
        self.constants = {key: x for key, x in found if x is not None}
        self._custom = [node for node in self._nodes if node.kind not in _KINDS.values()]
        self.left_out = [
            *(f"the custom operator {node.kind}, at {node.name}" for node in self._custom),
            *(
                f"the subgraph {_text(each.name) or i}"
                for i, each in enumerate(model.subgraphs)
                if i
            ),
        ]
        self.layers = list(self._layers())
        fed = [*_keys(self._graph.inputs), *(key for node in self._custom for key in node.outputs)]
        self.ports = list(map(self._port, fed))

    def untouched(self) -> Runnable | None:
        return None if self._custom else self._runnable(self._nodes, _keys(self._graph.outputs))

    def exposed(self) -> Runnable:
        keys = (key for layer in self.layers for key in layer.outputs)
        outputs = [key for key in keys if file.dtype_of(self._tensors[key]) is not None]
        return self._runnable([node for node in self._nodes if node not in self._custom], outputs)

    def isolated(self, layer: Layer, values: Values) -> Runnable:
        """It holds no tensor and no data but its own."""
        fed = [key for key in layer.inputs if key not in self.constants]
        keys = list(
            dict.fromkeys(k for node in layer.nodes for k in node.inputs + node.outputs if k)
        )
        model = schema.ModelT(
            version=self._model.version, buffers=[schema.BufferT()], operatorCodes=[]
        )
        graph = schema.SubGraphT(
            tensors=[copy.copy(self._tensors[key]) for key in keys], operators=[]
        )

        def places(each: Iterable[str]) -> list[int]:
            return [keys.index(key) if key else -1 for key in each]

        for key, tensor in zip(keys, graph.tensors):
            model.buffers.append(self._model.buffers[tensor.buffer])
            tensor.buffer = len(model.buffers) - 1
            if key in fed:
                tensor.shape = list(values[key].shape)
        for node in layer.nodes:
            operator = copy.copy(self._graph.operators[node.place])
            model.operatorCodes.append(self._model.operatorCodes[operator.opcodeIndex])
            operator.opcodeIndex, operator.intermediates = len(graph.operators), None
            operator.inputs, operator.outputs = places(node.inputs), places(node.outputs)
            graph.operators.append(operator)
        graph.inputs, graph.outputs, model.subgraphs = places(fed), places(layer.outputs), [graph]
        return Runnable(packed(model), fed, layer.outputs)

    def readings(self, layer: Layer, values: Values) -> Iterator[Reading]:
        known = dict[str, Operand]()
        for key in (*layer.inputs, *layer.outputs):
            needs(key not in values, "an input or output that is no tensor of numbers")
            known[key] = self._operand(key, values[key])
        for node in layer.before:
            (x,) = (known[key] for key in node.inputs)
            is_widened = node.kind == "DEQUANTIZE" and isinstance(x, np.ndarray)
            known[node.outputs[0]] = np.asarray(x, np.float32) if is_widened else x
        inputs, outputs = (
            [known.get(key) for key in keys] for keys in (layer.node.inputs, layer.outputs)
        )
        return task_of(layer.node, inputs, outputs).readings()

    def _node(self, place: int) -> Node:
        operator = self._graph.operators[place]
        code = self._model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        kind = _text(code.customCode) or _KINDS.get(number, f"number {number}")
        inputs, outputs = _keys(operator.inputs), _keys(operator.outputs)
        require(all(key in self._tensors for key in inputs + outputs if key), "a tensor is missing")
        name = _text(self._tensors[outputs[0]].name) if outputs else ""
        # Zero is what an option is unless it is set.
        options = vars(operator.builtinOptions or schema.BufferT())
        attributes = {
            name: value
            for name, value in options.items()
            if np.size(value) and (np.ndim(value) or value)
        }
        return Node(name or f"{kind}_{place}", kind, place, inputs, outputs, attributes)

    def _layers(self) -> Iterator[Layer]:
        """A delegate unpacks float16 and sparse weights once, unless they are exposed."""
        unpacking: dict[str, tuple[Node, ...]] = {}
        returned = _keys(self._graph.outputs)
        for node in self._nodes:
            before = tuple(
                each for key in dict.fromkeys(node.inputs) for each in unpacking.get(key, ())
            )
            is_static = all(key in self.constants or key in unpacking for key in node.inputs)
            if (
                node.kind in ("DEQUANTIZE", "DENSIFY")
                and is_static
                and node.outputs[0] not in returned
            ):
                unpacking[node.outputs[0]] = *before, node
            elif node not in self._custom:
                yield Layer(node, node.outputs, before)

    def _runnable(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Runnable:
        model, graph = copy.copy(self._model), copy.copy(self._graph)
        inputs = [port.key for port in self.ports]
        graph.inputs, graph.outputs = list(map(int, inputs)), list(map(int, outputs))
        graph.operators = [self._graph.operators[node.place] for node in nodes]
        model.subgraphs, model.signatureDefs = [graph, *model.subgraphs[1:]], None
        if self._custom:  # LiteRT looks up every operator that is listed, used or not
            usual = model.operatorCodes[graph.operators[0].opcodeIndex]
            model.operatorCodes = [usual if c.customCode else c for c in model.operatorCodes]
        return Runnable(packed(model), inputs, outputs)

    def _operand(self, key: str, x: np.ndarray) -> np.ndarray | Coded:
        found = self._tensors[key].quantization
        if found and isinstance(blocks := found.details, schema.BlockwiseQuantizationT):
            scale = self.constants[str(blocks.scales)].astype(np.float32)
            parts = scale, self.constants.get(str(blocks.zeroPoints), np.zeros_like(scale))
            cells = np.arange(x.shape[-1]) // blocks.blockSize
            return Coded(x, *(each.reshape(*x.shape[:-1], -1)[..., cells] for each in parts))
        needs(found and found.details, "this form of quantization")
        if x.dtype.kind not in "iu" or not found or found.scale is None or not np.any(found.scale):
            return x
        axis = min(found.quantizedDimension, x.ndim - 1)  # a bias may have the axis of its weights
        return Coded.along(x, np.asarray(found.scale, np.float32), found.zeroPoint, axis)

    def _port(self, key: str) -> Port:
        tensor = self._tensors[key]
        name, dtype, shape = _text(tensor.name), file.dtype_of(tensor), file.shape_of(tensor)
        require(dtype is not None, f"its input {name} is no tensor of numbers")
        assert dtype is not None
        sizes = shape if tensor.shapeSignature is None else map(int, tensor.shapeSignature)
        port = Port(key, name or key, dtype, tuple("" if n < 0 else n for n in sizes), usual=shape)
        reached, lengths = {key}, []
        for node in self._nodes:
            table, indices = (
                (node.inputs[i] for i in _LOOKUPS[node.kind]) if node.kind in _LOOKUPS else ("", "")
            )
            if indices in reached:
                lengths.append(file.shape_of(self._tensors[table])[node.attributes.get("axis", 0)])
            elif node.kind in _PASSING_ON and node.inputs[0] in reached:
                reached.update(node.outputs)
            elif node.kind == "QUANTIZE" and node.inputs[0] in reached:
                codes = file.dtype_of(self._tensors[node.outputs[0]])
                ends = self._operand(node.outputs[0], np.array(element_type(codes).extremes, codes))
                port = port._replace(span=tuple(ends.real)) if isinstance(ends, Coded) else port
        return port._replace(below=min(lengths, default=None))


def _keys(indices: Iterable[int] | None) -> tuple[str, ...]:
    return () if indices is None else tuple(str(i) if i >= 0 else "" for i in indices)


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")

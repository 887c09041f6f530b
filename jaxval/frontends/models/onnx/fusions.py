"""The float nodes that a runtime has merged, as one formula that their result is held to."""

import contextlib
from typing import Any

from jaxval.core.dtypes import is_float
from jaxval.frontends.models.meaning import Asked, Formula, Lacking, needs
from jaxval.frontends.models.network import MOST_NODES_FUSED, Layer, Node, Values
from jaxval.frontends.models.onnx.groups import DEQUANTIZE
from jaxval.frontends.models.onnx.tasks import translators_of
from jaxval.frontends.models.readings import REFUSALS, Task

# ONNX Runtime multiplies by dequantized weights in MatMulNBits, which may round its input to
# 8 bits in blocks of one of these sizes.
_BLOCKS = (None, 32, 16, 64, 128, 256)


def fusion_task(layer: Layer, values: Values, constants: Values, version: int) -> Task:
    from jaxval.frontends.models import tracing  # it loads JAX

    outputs = [key for node in layer.nodes for key in node.outputs]
    needs(not len(outputs) == len(layer.nodes) <= MOST_NODES_FUSED, "so many results")
    needs(not all(key in values and is_float(values[key].dtype) for key in outputs), "integers")
    fed = [key for key in layer.inputs if key not in constants]
    weights = {node.outputs[0] for node in layer.nodes if node.kind in DEQUANTIZE}

    def step(node: Node, inputs: list[Any]) -> Any:
        like = values[node.outputs[0]]
        for translator in translators_of(node.kind):
            with contextlib.suppress(*REFUSALS):
                asked = Asked(node.attributes, {0: like.dtype}, version)
                result = tracing.computed(translator(asked, *inputs))
                asked.require_all_read()
                return (result[0] if isinstance(result, tuple) else result).reshape(like.shape)
        raise Lacking(node.kind)

    def translate(whole: Asked, *operands: Any) -> Formula:
        def formula(*tracers: Any) -> Any:
            known = {key: values[key] for key in layer.inputs} | dict(zip(fed, tracers))
            for node in layer.nodes:
                inputs: list[Any] = list(map(known.get, node.inputs))
                is_by_weights = node.kind in ("MatMul", "Gemm") and node.inputs[1] in weights
                if is_by_weights and (block := whole.either(*_BLOCKS)):
                    inputs[0] = tracing.quantized_in_blocks(inputs[0], block)
                is_stored = node.kind in DEQUANTIZE and {*node.inputs} <= {"", *constants}
                key = node.outputs[0]
                known[key] = values[key] if is_stored else step(node, inputs)
            return known[layer.outputs[0]]

        return Formula(formula, operands)

    asked = Asked({}, {0: values[layer.outputs[0]].dtype})
    return Task(lambda: [translate], asked, [values[key] for key in fed])

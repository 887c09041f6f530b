"""From a node of a LiteRT model to its operands and translators."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from jaxval.core.activations import Activation
from jaxval.core.quantized import QuantInfo
from jaxval.frontends.models.coded import Coded, Operand, as_bias
from jaxval.frontends.models.meaning import Asked, Translator, needs
from jaxval.frontends.models.network import Node
from jaxval.frontends.models.readings import Task
from jaxval.frontends.models.tflite import layers, shaping

_FUSED: dict[int, Activation] = {
    schema.ActivationFunctionType.NONE: None,
    schema.ActivationFunctionType.RELU: "relu",
    schema.ActivationFunctionType.RELU6: "relu6",
    schema.ActivationFunctionType.RELU_N1_TO_1: ("lu_bounded_relu", 1.0, -1.0),
    schema.ActivationFunctionType.TANH: "tanh",
}
# By operator, where its input, its weights and its bias are.
_PRODUCTS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def task_of(node: Node, inputs: list[Operand], outputs: Sequence[Any]) -> Task:
    dtypes = {i: (y.values if isinstance(y, Coded) else y).dtype for i, y in enumerate(outputs)}
    asked = Asked(node.attributes, dtypes, outputs=len(outputs))
    fused = asked.take("fusedActivationFunction", 0)
    needs(fused not in _FUSED or not outputs, "this fused activation")
    qinfos = {
        QuantInfo(y.scale.squeeze(), y.zero_point.squeeze())
        for y in outputs
        if isinstance(y, Coded)
    }
    needs(len(qinfos) > 1, "outputs that are quantized in different ways")
    is_hybrid = False
    if node.kind in _PRODUCTS:
        x, w, bias = ((*inputs, None)[i] for i in _PRODUCTS[node.kind])
        is_hybrid = isinstance(w, Coded) and not isinstance(x, Coded)
        if isinstance(x, Coded) and isinstance(w, Coded) and bias is not None:
            # The kernels never read the scale of a bias.
            codes = bias.values if isinstance(bias, Coded) else bias
            inputs[_PRODUCTS[node.kind][2]] = as_bias(codes, x, w)

    def translators() -> Iterator[Translator]:
        for translator in (
            *layers.TRANSLATORS.get(node.kind, ()),
            *shaping.TRANSLATORS.get(node.kind, ()),
        ):
            yield _formulas().hybrid(translator, node.kind) if is_hybrid else translator
        yield from _formulas().TRANSLATORS.get(node.kind, ())

    return Task(translators, asked, inputs, _FUSED[fused], next(iter(qinfos), None))


def _formulas() -> Any:
    return import_module(f"{__package__}.formulas")  # it loads JAX

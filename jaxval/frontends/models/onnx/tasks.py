"""From a layer of an ONNX model to its operands and translators.

A QDQ group and a QLinear node are both read as a float node on quantized operands.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from jaxval.core.activations import Activation
from jaxval.core.quantized import QuantInfo
from jaxval.frontends.models.coded import Coded, Operand, as_bias
from jaxval.frontends.models.meaning import Asked, Translator, needs, padded
from jaxval.frontends.models.network import Layer, Node, Values
from jaxval.frontends.models.onnx import blocked, elementwise, exact, layers, shaping, windows
from jaxval.frontends.models.readings import Task

CATALOGUED = (
    elementwise.TRANSLATORS | layers.TRANSLATORS | shaping.TRANSLATORS | windows.TRANSLATORS
)
# These load JAX, so they are imported only for a node that the others do not cover.
_IN_JAX = ("formulas", "fused")

type Unpacked = tuple[list[Operand], QuantInfo | None]
"""The operands of the float node, and the quantization of its output."""


def task_of(layer: Layer, values: Values, version: int) -> Task:
    node = layer.node
    wanted = [key for key in (*layer.inputs, *layer.outputs) if key]
    needs(
        any(key not in values for key in wanted), "an input or output that is no tensor of numbers"
    )
    dtypes = {i: values[key].dtype for i, key in enumerate(layer.outputs) if key}
    asked = Asked(node.attributes, dtypes, version, len(node.outputs))
    coded = {each.outputs[0]: _dequantized(each, values) for each in layer.before}
    operands: list[Any] = [coded.get(key) or values.get(key) for key in node.inputs]
    if layer.after:
        *clamps, last = layer.after
        qinfo = elementwise.qinfo(*(values.get(key) for key in (*last.inputs, "")[1:3]))
        activation = _clamp(clamps[0], values, version) if clamps else None
        return Task(lambda: translators_of(node.kind), asked, operands, activation, qinfo, True)
    kind, unpack = _QLINEAR.get(node.kind, (node.kind, None))
    if unpack is None:
        return Task(lambda: translators_of(kind), asked, operands)
    asked = replace(asked, version=node.attributes.get("opset", version))
    unpacked, out_qinfo = unpack(asked, *operands)
    return Task(lambda: translators_of(kind), asked, unpacked, None, out_qinfo)


def translators_of(kind: str) -> Iterator[Translator]:
    for table in (CATALOGUED, blocked.TRANSLATORS, exact.TRANSLATORS):
        yield from [table[kind]] if kind in table else []
    for name in _IN_JAX:
        table = import_module(f"{__package__}.{name}").TRANSLATORS
        yield from [table[kind]] if kind in table else []


def _dequantized(node: Node, values: Values) -> Coded:
    return elementwise.coded(Asked(node.attributes), *(values.get(key) for key in node.inputs))


def _clamp(node: Node, values: Values, version: int) -> Activation:
    limits = (values.get(key) for key in node.inputs[1:])
    asked, stand_in = Asked(node.attributes, version=version), np.zeros((), np.float32)
    request: Any = CATALOGUED[node.kind](asked, stand_in, *limits)
    return request.attrs["activation"]


def _operands(parts: tuple[Any, ...], axis: int = -1) -> list[Any]:
    """From the codes, the scale and the zero point of each in turn."""
    return [Coded.along(x, scale, zero, axis) for x, scale, zero in itertools.batched(parts, 3)]


def _elementwise(count: int) -> Callable[..., Unpacked]:
    def unpack(node: Asked, *inputs: Any) -> Unpacked:
        inputs = (*inputs, None)
        return _operands(inputs[: 3 * count]), elementwise.qinfo(*inputs[3 * count : 3 * count + 2])

    return unpack


def _convolution(node: Asked, *inputs: Any) -> Unpacked:
    (x, w), bias = _operands(inputs[:6], axis=0), (*inputs, None)[8]
    return [x, w, as_bias(bias, x, w)], elementwise.qinfo(*inputs[6:8])


def _gemm(node: Asked, *inputs: Any) -> Unpacked:
    bias, scale, zero_point = padded(inputs[6:], 3)
    a, b = _operands(inputs[:6], axis=0 if node.attributes.get("transB") else 1)
    # Its alpha also scales the bias, since that is added to the sum of codes.
    node.attributes = {**node.attributes, "beta": node.take("alpha", 1.0)}
    qinfo = None if scale is None else elementwise.qinfo(scale, zero_point)
    return [a, b, as_bias(bias, a, b)], qinfo


def _concatenation(node: Asked, scale: np.ndarray, zero_point: np.ndarray, *parts: Any) -> Unpacked:
    return _operands(parts), elementwise.qinfo(scale, zero_point)


def _selection(node: Asked, condition: np.ndarray, *inputs: Any) -> Unpacked:
    operands, qinfo = _elementwise(2)(node, *inputs)
    return [condition, *operands], qinfo


_OF_ONE = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
_QLINEAR: dict[str, tuple[str, Callable[..., Unpacked] | None]] = {
    "QLinearConv": ("Conv", _convolution),
    "QLinearMatMul": ("MatMul", _elementwise(2)),
    "com.microsoft.QLinearConv": ("Conv", _convolution),
    "com.microsoft.QGemm": ("Gemm", _gemm),
    "com.microsoft.QLinearConcat": ("Concat", _concatenation),
    "com.microsoft.QLinearWhere": ("Where", _selection),
    **{f"com.microsoft.QLinear{kind}": (kind, _elementwise(1)) for kind in _OF_ONE},
    **{f"com.microsoft.QLinear{kind}": (kind, _elementwise(2)) for kind in ("Add", "Mul")},
}

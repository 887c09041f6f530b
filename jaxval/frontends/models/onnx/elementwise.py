"""ONNX's unary and binary operators, activations and conversions, as the catalogue's."""

from typing import Any

import numpy as np

from jaxval.core.attributes import Attrs
from jaxval.core.call import Shape
from jaxval.core.dtypes import CODE_TYPES, element_type
from jaxval.core.quantized import BlockInfo, HostTensor, QArray, QuantInfo
from jaxval.frontends.models.coded import Coded
from jaxval.frontends.models.meaning import Asked, Request, Translator, call, needs, plain

_SAME_NAME = (
    *("Exp", "Log", "Neg", "Abs", "Sin", "Round", "Cos", "Sqrt", "Erf", "Log1p", "Expm1"),
    *("Reciprocal", "Floor", "Ceil", "Tanh", "Add", "Sub", "Mul", "Div", "PRelu"),
)
_RENAMED = {"Sigmoid": "logistic", "Where": "select"}
_COMPARING = {
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Min": "minimum",
    "Max": "maximum",
}


def as_codes(x: np.ndarray) -> HostTensor:
    """8-bit integers are codes of scale 1, for an operator that only selects or compares."""
    return QArray(x, QuantInfo(1.0)) if x.dtype in (np.uint8, np.int8) else x


def qinfo(scale: Any, zero_point: np.ndarray | None) -> QuantInfo:
    return QuantInfo(scale.squeeze(), 0 if zero_point is None else zero_point.squeeze())


def zero_pointed(codes: np.ndarray, zero_point: np.ndarray | None) -> QArray:
    """For a product whose sums stay integers, so that scales do not count."""
    zero_point = np.zeros((), int) if zero_point is None else zero_point
    return QArray(codes, qinfo(np.ones(zero_point.shape), zero_point))


def coded(node: Asked, x: Any, scale: Any, zero_point: np.ndarray | None = None) -> Coded:
    """The inputs of a QuantizeLinear or a DequantizeLinear, with any blocks spelled out."""
    axis, block = node.take("axis", 1), node.take("block_size")
    if block:
        cells = np.arange(x.shape[axis]) // block
        scale, zero_point = (p if p is None else p.take(cells, axis) for p in (scale, zero_point))
    return Coded.along(x, scale, zero_point, axis)


def _comparing(op: str) -> Translator:
    def translate(node: Asked, *inputs: np.ndarray) -> Request:
        needs(len(inputs) != 2, "Min, Max: other than two inputs")
        return call(op, *inputs)

    return translate


def _pow(node: Asked, x: np.ndarray, y: np.ndarray) -> Request:
    needs(x.dtype != y.dtype, "Pow: an exponent of another dtype")
    return call("pow", x, y)


def _activation(name: str, alpha: float = 0.0) -> Translator:
    return lambda node, x: call("activation", x, activation=(name, node.take("alpha", alpha), 0))


def _gelu(node: Asked, x: np.ndarray) -> Request:
    name = "gelu_tanh" if node.take("approximate") == "tanh" else "gelu"
    return call("activation", x, activation=name)


def _clip(node: Asked, x: np.ndarray, low: Any = None, high: Any = None) -> Request:
    element = element_type(x.dtype)
    high = node.take("max", element.highest) if high is None else high.item()
    low = node.take("min", element.lowest) if low is None else low.item()
    limits = float(high), float(min(low, high))
    return call("activation", as_codes(x), activation=("lu_bounded_relu", *limits))


def _cast(node: Asked, x: np.ndarray, like: np.ndarray | None = None) -> Request:
    node.ignore("to")
    narrowing = {
        "saturate": node.flag("saturate", True),
        "round_mode": node.take("round_mode", "up"),
    }
    return call("cast", x, to=node.dtypes[0].name, **narrowing)


def _affine(
    node: Asked, shape: Shape, codes: np.dtype, scale: np.ndarray, zero_point: np.ndarray | None
) -> tuple[QuantInfo, Attrs]:
    """The quantization and the attributes that QuantizeLinear and DequantizeLinear share."""
    node.ignore("output_dtype")
    needs(
        node.take("precision") or not node.flag("saturate", True), "QuantizeLinear: rare attributes"
    )
    axis, size = node.take("axis", 1), node.take("block_size")
    if codes.name in CODE_TYPES.values() and not size:
        return qinfo(scale, zero_point), {"axis": axis} if scale.size > 1 else {}
    after = (1,) * (len(shape) - 1 - axis % max(len(shape), 1))
    shape = scale.shape if size else (scale.size, *after) if scale.size > 1 else ()
    zero = 0 if zero_point is None else zero_point.reshape(shape)
    return BlockInfo(scale.reshape(shape), zero, block=(size, *after) if size else ()), {}


def _quantize(node: Asked, x: np.ndarray, scale: np.ndarray, zero_point: Any = None) -> Request:
    out_qinfo, attrs = _affine(node, x.shape, node.dtypes[0], scale, zero_point)
    return call("quantize", x, out_qinfo=out_qinfo, to=node.dtypes[0].name, **attrs)


def _dequantize(node: Asked, x: np.ndarray, scale: np.ndarray, zero_point: Any = None) -> Request:
    given, attrs = _affine(node, x.shape, x.dtype, scale, zero_point)
    return call("dequantize", QArray(x, given), to=node.dtypes[0].name, **attrs)


TRANSLATORS: dict[str, Translator] = {
    **{name: plain(name.lower()) for name in _SAME_NAME},
    **{name: plain(op) for name, op in _RENAMED.items()},
    **{name: _comparing(op) for name, op in _COMPARING.items()},
    "Pow": _pow,
    "Relu": _activation("relu"),
    "LeakyRelu": _activation("leaky_relu", 0.01),
    "Elu": _activation("elu", 1.0),
    "Softplus": _activation("soft_relu"),
    "HardSwish": _activation("hard_swish"),
    "Swish": _activation("swish", 1.0),
    "Gelu": _gelu,
    "Clip": _clip,
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.QuickGelu": _activation("swish", 1.702),
    "com.microsoft.QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
}

"""Unary and binary operators, activations and conversions."""

import ml_dtypes
import numpy as np

from jaxval import BlockInfo, QArray, QuantInfo, catalog
from tests.onnx_cases.node import CODES, as_codes, call, needs, require_dtype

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


def _plain(op):
    return lambda node, *inputs: call(op, *inputs)


def _comparing(op):
    def translate(node, *inputs):
        needs(len(inputs) != 2, "Min, Max: other than two inputs")
        return call(op, *inputs)

    return translate


def _pow(node, x, y):
    needs(x.dtype != y.dtype, "Pow: an exponent of another dtype")
    return call("pow", x, y)


def _activation(name, alpha=0.0):
    return lambda node, x: call("activation", x, activation=(name, node.take("alpha", alpha), 0))


def _gelu(node, x):
    name = "gelu_tanh" if node.take("approximate") == "tanh" else "gelu"
    return call("activation", x, activation=name)


def _clip(node, x, low=None, high=None):
    limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else ml_dtypes.finfo(x.dtype)
    high = float(limits.max if high is None else high)
    low = min(float(limits.min if low is None else low), high)
    return call("activation", as_codes(x), activation=("lu_bounded_relu", high, low))


def _cast(node, x, like=None):
    to = node.outputs[0].dtype.name
    cast = catalog.lookup("cast")
    require_dtype(to, cast.dtypes + cast.unlisted_dtypes)
    node.take("to")
    narrowing = {
        "saturate": node.flag("saturate", True),
        "round_mode": node.take("round_mode", "up"),
    }
    return call("cast", x, to=to, **narrowing)


def qinfo(scale, zero_point):
    return QuantInfo(scale.squeeze(), 0 if zero_point is None else zero_point.squeeze())


def _affine(node, codes, scale, zero_point):
    """The quantization and the attributes that QuantizeLinear and DequantizeLinear share."""
    node.take("output_dtype")
    axis, size = node.take("axis", 1), node.take("block_size")
    if codes.dtype.name in CODES and not size:
        return qinfo(scale, zero_point), {"axis": axis} if scale.size > 1 else {}
    after = (1,) * (codes.ndim - 1 - axis)
    shape = scale.shape if size else (scale.size, *after) if scale.size > 1 else ()
    zero_point = 0 if zero_point is None else zero_point.reshape(shape)
    return BlockInfo(scale.reshape(shape), zero_point, block=(size, *after) if size else ()), {}


def _quantize(node, x, scale, zero_point=None):
    codes = node.outputs[0]
    out_qinfo, attrs = _affine(node, codes, scale, zero_point)
    return call("quantize", x, out_qinfo=out_qinfo, to=codes.dtype.name, **attrs)


def _dequantize(node, x, scale, zero_point=None):
    given, attrs = _affine(node, x, scale, zero_point)
    to = node.outputs[0].dtype.name
    return call("dequantize", QArray(x, given), to=to, **attrs)


TRANSLATORS = {
    **{name: _plain(name.lower()) for name in _SAME_NAME},
    **{name: _plain(op) for name, op in _RENAMED.items()},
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
    "DynamicQuantizeLinear": _plain("dynamic_quantize"),
}

"""The catalogue's operators as LiteRT's. Tensors are NHWC, and weights HWIO."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.attributes import Padding as Widths
from jaxval.core.attributes import Sizes
from jaxval.core.dtypes import code_range
from jaxval.core.quantized import QArray, QuantInfo, values_of, with_values
from jaxval.reference import pooling
from jaxval.targets.runtimes import rearranged, supported

_FUSED: dict[tuple[str, float, float], int] = {
    ("identity", 0, 0): ActivationFunctionType.NONE,
    ("relu", 0, 0): ActivationFunctionType.RELU,
    ("bounded_relu", 6, 0): ActivationFunctionType.RELU6,
    ("lu_bounded_relu", 1, -1): ActivationFunctionType.RELU_N1_TO_1,
}
_POOLS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}


class Constant(NamedTuple):
    """An input that is stored in the model. Its scales run along `axis`."""

    values: np.ndarray
    qinfo: QuantInfo | None = None
    axis: int = 0


class Node(NamedTuple):
    code: str
    inputs: tuple[Any, ...]
    options_type: str = ""
    options: Mapping[str, Any] = {}
    version: int = 1


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Sizes,
    padding: Widths,
    dilation: Sizes,
    groups: int | None,
    activation: Activation,
    out_qinfo: QuantInfo | None,
) -> Node:
    extents = tuple((taps - 1) * step + 1 for taps, step in zip(w.shape, dilation))
    is_same = any(map(any, padding)) and padding == _same_padding(x, extents, stride)
    options = {
        "padding": Padding.SAME if is_same else Padding.VALID,
        "strideH": stride[0],
        "strideW": stride[1],
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
        "fusedActivationFunction": _fused(activation),
    }
    x = x if is_same else _padded(x, padding, _zero(x))
    if groups != 1 and w.shape[2] == 1:
        options["depthMultiplier"] = w.shape[3] // x.shape[3]
        constants = _parameters(x, rearranged(w, "HWIO", "IHWO"), bias, 3)
        return Node("DEPTHWISE_CONV_2D", (x, *constants), "DepthwiseConv2DOptions", options, 3)
    constants = _parameters(x, rearranged(w, "HWIO", "OHWI"), bias, 0)
    return Node("CONV_2D", (x, *constants), "Conv2DOptions", options, 3)


def fully_connected(
    x: Any, w: Any, bias: Any = None, *, activation: Activation, out_qinfo: QuantInfo | None
) -> Node:
    options = {"fusedActivationFunction": _fused(activation), "keepNumDims": True}
    inputs = x, *_parameters(x, w, bias, 0)
    return Node("FULLY_CONNECTED", inputs, "FullyConnectedOptions", options, 5)


def pool2d(
    x: Any,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes,
    padding: Widths,
    exclude_padding: bool,
    ceil_mode: bool,
) -> Node:
    window = window or x.shape[1:3]
    shape = pooling.output_shape(
        x.shape, window=window, stride=stride, padding=padding, ceil_mode=ceil_mode
    )
    reached = tuple(
        (before, max((count - 1) * step + cells - size - before, 0))
        for size, count, cells, step, (before, _) in zip(
            x.shape[1:], shape[1:], window, stride, padding
        )
    )
    is_skipped = exclude_padding or kind == "max" or not any(map(any, padding))
    is_same = is_skipped and reached == _same_padding(x, window, stride)
    if any(map(any, reached)) and not is_same:
        is_counted = not exclude_padding and np.less_equal(reached, padding).all()
        supported(kind == "max" or is_counted, "padding left out of a mean, unless it is SAME")
        lowest = code_range(x.values.dtype)[0] if isinstance(x, QArray) else -np.inf
        x = _padded(x, reached, lowest if kind == "max" else _zero(x))
    options = {
        "padding": Padding.SAME if is_same else Padding.VALID,
        "strideH": stride[0],
        "strideW": stride[1],
        "filterHeight": window[0],
        "filterWidth": window[1],
    }
    return Node(_POOLS[kind], (x,), "Pool2DOptions", options)


def _reduction(code: str, rescales: bool) -> Callable[..., Node]:
    def plain(x: Any, *, axes: Sizes, keepdims: bool) -> Node:
        listed = Constant(np.array(axes, np.int32))
        return Node(code, (x, listed), "ReducerOptions", {"keepDims": keepdims})

    def rescaling(x: Any, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None) -> Node:
        return plain(x, axes=axes, keepdims=keepdims)

    return rescaling if rescales else plain


def _binary(code: str) -> Callable[..., Node]:
    def build(x: Any, y: Any, *, out_qinfo: QuantInfo | None) -> Node:
        return Node(code, (x, y), f"{code.title()}Options")

    return build


def _unary(code: str) -> Callable[..., Node]:
    def build(x: Any, *, out_qinfo: QuantInfo | None) -> Node:
        return Node(code, (x,))

    return build


def _fused(activation: Activation) -> int:
    resolved = resolve_activation(activation)
    supported(resolved in _FUSED, f"the fused activation {activation}")
    return _FUSED[resolved]


def _parameters(x: Any, w: Any, bias: Any, axis: int) -> tuple[Constant, Constant]:
    """The weights and the bias. A missing bias is zero, as the converter writes it."""
    if not isinstance(x, QArray):
        return Constant(w), Constant(np.zeros(w.shape[axis], w.dtype) if bias is None else bias)
    supported(w.values.dtype == x.values.dtype, "weights of another type than the input")
    if w.values.dtype == np.int8:
        supported(w.qinfo.zero_point == 0, "int8 weights with a zero point")
    else:
        supported(not w.qinfo.per_channel, "uint8 weights with a scale for each channel")
    bias = np.zeros(w.shape[axis], np.int32) if bias is None else bias
    units = QuantInfo(x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64))
    return Constant(w.values, w.qinfo, axis), Constant(bias, units)


def _same_padding(x: Any, extents: Sizes, stride: Sizes) -> Widths:
    totals = (
        max((size - 1) // step * step + cells - size, 0)
        for size, cells, step in zip(x.shape[1:], extents, stride)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def _zero(x: Any) -> int:
    return x.qinfo.zero_point if isinstance(x, QArray) else 0


def _padded(x: Any, padding: Widths, value: float) -> Any:
    """What the PAD would give that a converter puts in front for explicit padding."""
    return with_values(x, np.pad(values_of(x), ((0, 0), *padding, (0, 0)), constant_values=value))


# On codes, tanh and logistic have one fixed output quantization, and rsqrt refuses negative inputs.
FLOAT_ONLY = ("neg", "sin", "cos", "sqrt", "rsqrt", "round", "floor", "ceil", "tanh", "logistic")
BUILDERS: dict[str, Callable[..., Node]] = {
    "conv2d": conv2d,
    "fully_connected": fully_connected,
    "pool2d": pool2d,
    "reduce_mean": _reduction("MEAN", rescales=True),
    "reduce_sum": _reduction("SUM", rescales=True),
    "reduce_max": _reduction("REDUCE_MAX", rescales=False),
    "reduce_min": _reduction("REDUCE_MIN", rescales=False),
    **{op: _binary(op.upper()) for op in ("add", "sub", "mul")},
    **{op: _unary(op.upper()) for op in ("exp", "log", "abs", *FLOAT_ONLY)},
}

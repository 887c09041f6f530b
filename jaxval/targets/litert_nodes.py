"""The catalogue's operators as LiteRT's. Tensors are NHWC, and weights HWIO."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, Padding

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.attributes import Padding as Widths
from jaxval.core.attributes import Sizes
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, type_of, values_of, with_values
from jaxval.reference import pooling
from jaxval.targets.runtimes import Constant, rearranged, supported

_FUSED: dict[tuple[str, float, float], int] = {
    ("identity", 0, 0): ActivationFunctionType.NONE,
    ("relu", 0, 0): ActivationFunctionType.RELU,
    ("bounded_relu", 6, 0): ActivationFunctionType.RELU6,
    ("lu_bounded_relu", 1, -1): ActivationFunctionType.RELU_N1_TO_1,
}
_POOLS = {"avg": "AVERAGE_POOL_2D", "max": "MAX_POOL_2D", "l2": "L2_POOL_2D"}


class LiteRtNode(NamedTuple):
    code: str
    inputs: tuple[HostTensor | Constant, ...]
    options_type: str = ""
    options: Mapping[str, object] = {}
    version: int = 1
    """Of the operator. Later ones take more types."""


def conv2d(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    stride: Sizes,
    padding: Widths,
    dilation: Sizes,
    groups: int | None,
    activation: Activation,
    out_qinfo: QuantInfo | None,
) -> LiteRtNode:
    extents = tuple((taps - 1) * step + 1 for taps, step in zip(w.shape, dilation))
    is_same = any(map(any, padding)) and padding == _same_padding(x, extents, stride)
    options = {
        **_geometry(stride, is_same),
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
        "fusedActivationFunction": _fused(activation),
    }
    x = x if is_same else _padded(x, padding, _zero(x))
    if groups != 1 and w.shape[2] == 1:
        options["depthMultiplier"] = w.shape[3] // x.shape[3]
        constants = _parameters(x, rearranged(w, "HWIO", "IHWO"), bias, 3)
        return LiteRtNode(
            "DEPTHWISE_CONV_2D", (x, *constants), "DepthwiseConv2DOptions", options, version=3
        )
    constants = _parameters(x, rearranged(w, "HWIO", "OHWI"), bias, 0)
    return LiteRtNode("CONV_2D", (x, *constants), "Conv2DOptions", options, version=3)


def fully_connected(
    x: HostTensor,
    w: HostTensor,
    bias: np.ndarray | None = None,
    *,
    activation: Activation,
    out_qinfo: QuantInfo | None,
) -> LiteRtNode:
    options = {"fusedActivationFunction": _fused(activation), "keepNumDims": True}
    inputs = x, *_parameters(x, w, bias, 0)
    return LiteRtNode("FULLY_CONNECTED", inputs, "FullyConnectedOptions", options, version=5)


def pool2d(
    x: HostTensor,
    *,
    kind: str,
    window: Sizes | None,
    stride: Sizes,
    padding: Widths,
    exclude_padding: bool,
    ceil_mode: bool,
) -> LiteRtNode:
    window = window or x.shape[1:3]
    shape = pooling.output_shape(
        x.shape, window=window, stride=stride, padding=padding, ceil_mode=ceil_mode
    )
    # The padding that the windows really reach, which ceil_mode may widen.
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
        lowest = type_of(x).lowest if isinstance(x, QArray) else -np.inf
        x = _padded(x, reached, lowest if kind == "max" else _zero(x))
    options = {
        **_geometry(stride, is_same),
        "filterHeight": window[0],
        "filterWidth": window[1],
    }
    return LiteRtNode(_POOLS[kind], (x,), "Pool2DOptions", options)


def _reduction(code: str, rescales: bool) -> Callable[..., LiteRtNode]:
    """A builder that names `out_qinfo` is given cases that vary it."""

    def plain(x: HostTensor, *, axes: Sizes, keepdims: bool) -> LiteRtNode:
        listed = Constant(np.array(axes, np.int32))
        return LiteRtNode(code, (x, listed), "ReducerOptions", {"keepDims": keepdims})

    def rescaling(
        x: HostTensor, *, axes: Sizes, keepdims: bool, out_qinfo: QuantInfo | None
    ) -> LiteRtNode:
        return plain(x, axes=axes, keepdims=keepdims)

    return rescaling if rescales else plain


def _elementwise(code: str, options_type: str = "") -> Callable[..., LiteRtNode]:
    def build(*inputs: HostTensor, out_qinfo: QuantInfo | None) -> LiteRtNode:
        return LiteRtNode(code, inputs, options_type)

    return build


def _geometry(stride: Sizes, is_same: bool) -> dict[str, int]:
    padding = Padding.SAME if is_same else Padding.VALID
    return {"padding": padding, "strideH": stride[0], "strideW": stride[1]}


def _fused(activation: Activation) -> int:
    resolved = resolve_activation(activation)
    supported(resolved in _FUSED, f"the fused activation {activation}")
    return _FUSED[resolved]


def _parameters(
    x: HostTensor, w: HostTensor, bias: np.ndarray | None, axis: int
) -> tuple[Constant, Constant]:
    """The weights and the bias. A missing bias is zero, as the converter writes it."""
    if not isinstance(w, QArray):
        return Constant(w), Constant(np.zeros(w.shape[axis], w.dtype) if bias is None else bias)
    assert isinstance(x, QArray)
    supported(w.values.dtype == x.values.dtype, "weights of another type than the input")
    if type_of(w).lowest < 0:
        supported(w.qinfo.zero_point == 0, "int8 weights with a zero point")
    else:
        supported(not w.qinfo.per_channel, "uint8 weights with a scale for each channel")
    bias = np.zeros(w.shape[axis], np.int32) if bias is None else bias
    units = QuantInfo(x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64))
    return Constant(w.values, w.qinfo, axis), Constant(bias, units)


def _same_padding(x: HostTensor, extents: Sizes, stride: Sizes) -> Widths:
    totals = (
        max((size - 1) // step * step + cells - size, 0)
        for size, cells, step in zip(x.shape[1:], extents, stride)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def _zero(x: HostTensor) -> int:
    return x.qinfo.zero_point if isinstance(x, QArray) else 0


def _padded(x: HostTensor, padding: Widths, value: float) -> HostTensor:
    """LiteRT has no explicit padding. A converter puts a PAD in front, and this stands for it."""
    return with_values(x, np.pad(values_of(x), ((0, 0), *padding, (0, 0)), constant_values=value))


# On codes, tanh and logistic have one fixed output quantization, and rsqrt refuses negative inputs.
FLOAT_ONLY = ("neg", "sin", "cos", "sqrt", "rsqrt", "round", "floor", "ceil", "tanh", "logistic")
BUILDERS: dict[str, Callable[..., LiteRtNode]] = {
    "conv2d": conv2d,
    "fully_connected": fully_connected,
    "pool2d": pool2d,
    "reduce_mean": _reduction("MEAN", rescales=True),
    "reduce_sum": _reduction("SUM", rescales=True),
    "reduce_max": _reduction("REDUCE_MAX", rescales=False),
    "reduce_min": _reduction("REDUCE_MIN", rescales=False),
    **{op: _elementwise(op.upper(), f"{op.title()}Options") for op in ("add", "sub", "mul")},
    **{op: _elementwise(op.upper()) for op in ("exp", "log", "abs", *FLOAT_ONLY)},
}

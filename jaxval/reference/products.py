"""What follows the sums of a convolution or a matrix product: bias, activation, quantization."""

from functools import partial
from typing import Any

import numpy as np

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import acl, litert, onnxruntime
from jaxval.reference.activations import activate
from jaxval.reference.arrays import Tensor, along, quietly, widened
from jaxval.reference.quantization import centered, from_steps, quantize


def factor(tensor: Tensor) -> np.ndarray:
    """What is multiplied, in float64: the values, or the steps from the zero point."""
    return centered(tensor) if isinstance(tensor, QArray) else widened(tensor)


def over_channels(vector: Any, total: np.ndarray, channel_axis: int) -> np.ndarray:
    """A scalar or a vector, to broadcast against `total`. A short one repeats for each group."""
    vector = np.asarray(vector, np.float64)
    if not vector.ndim:
        return vector
    return along(channel_axis, np.resize(vector, total.shape[channel_axis]), total.ndim)


@quietly
def finish(
    total: np.ndarray,
    inputs: tuple[Tensor, Tensor, np.ndarray | None],
    channel_axis: int,
    activation: Activation,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    is_layer: bool = False,
) -> Tensor:
    """activation(total + bias). A quantized bias is in units of both scales' product."""
    x, w, bias = inputs
    if bias is not None:
        total = total + over_channels(bias, total, channel_axis)
    if not isinstance(x, QArray):
        return activate(total, activation)
    out_qinfo, storage = out_qinfo or x.qinfo, x.values.dtype
    weight_scale = over_channels(w.qinfo.scale, total, channel_axis)
    if arithmetic in acl.ARITHMETICS:
        steps = acl.rescale(total, x.qinfo.scale, weight_scale, out_qinfo.scale, arithmetic)
        return _acl_activate(from_steps(steps, out_qinfo, storage), activation)
    if arithmetic == "litert":
        rescale = litert.rescale_once if is_layer else litert.rescale
        steps = rescale(total, x.qinfo.scale * weight_scale / out_qinfo.scale)
        return from_steps(litert.activate(steps, activation, out_qinfo.scale), out_qinfo, storage)
    if arithmetic == "onnxruntime":
        steps = onnxruntime.rescale(total, x.qinfo.scale, weight_scale, out_qinfo.scale)
        return from_steps(steps, out_qinfo, storage)
    real = total * (x.qinfo.scale * weight_scale)
    return quantize(activate(real, activation), out_qinfo, storage)


def _acl_activate(y: QArray, activation: Activation) -> QArray:
    """ACL activates the codes it has already rounded, with float32 parameters."""
    name, a, b = resolve_activation(activation)
    if name == "identity":
        return y
    rounded = name, float(np.float32(a)), float(np.float32(b))
    return acl.elementwise(partial(activate, activation=rounded), y, y.qinfo)

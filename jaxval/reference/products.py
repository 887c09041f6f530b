"""What follows the sums of a convolution or a matrix product: bias, activation, quantization."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jaxval.core.activations import Activation, resolve_activation
from jaxval.core.quantized import HostTensor, QArray, QuantInfo, has_64_bit_sums
from jaxval.reference import acl, litert, onnxruntime
from jaxval.reference.arrays import along, in_int32, quietly, widened
from jaxval.reference.quantization import centered, from_steps, stored_like
from jaxval.reference.unary import activate


def factor(tensor: HostTensor, channel_axis: int = -1) -> np.ndarray:
    """What is multiplied, in float64: the values, or the steps from the zero point."""
    return centered(tensor, channel_axis) if isinstance(tensor, QArray) else widened(tensor)


def over_channels(vector: ArrayLike, total: np.ndarray, channel_axis: int) -> np.ndarray:
    """A scalar or a vector, to broadcast against `total`. A short one repeats for each group."""
    vector = np.asarray(vector, np.float64)
    if not vector.ndim:
        return vector
    return along(channel_axis, np.resize(vector, total.shape[channel_axis]), total.ndim)


@quietly
def finish(
    total: np.ndarray,
    inputs: tuple[HostTensor, HostTensor, np.ndarray | None],
    channel_axis: int,
    activation: Activation,
    out_qinfo: QuantInfo | None,
    arithmetic: str | None,
    is_fully_connected: bool = False,
) -> HostTensor:
    """activation(total + bias). A quantized bias is in units of both scales' product."""
    x, w, bias = inputs
    if bias is not None:
        total = total + over_channels(bias, total, channel_axis)
    if not (isinstance(x, QArray) and isinstance(w, QArray)):
        return activate(total, activation)
    out_qinfo = out_qinfo or x.qinfo
    weight_scale = over_channels(w.qinfo.scale, total, channel_axis)
    is_wide = has_64_bit_sums(x, bias)
    if arithmetic is not None and not is_wide:
        total = in_int32(total)
    if arithmetic in acl.ARITHMETICS:
        steps = acl.rescale(total, x.qinfo.scale, weight_scale, out_qinfo.scale, arithmetic)
        return _acl_activate(from_steps(x, steps, out_qinfo), activation)
    if arithmetic in litert.ARITHMETICS:
        rescale = litert.rescale_of_products(arithmetic, is_wide, is_fully_connected)
        steps = rescale(total, x.qinfo.scale * weight_scale / out_qinfo.scale)
        return from_steps(x, litert.activate(steps, activation, out_qinfo.scale), out_qinfo)
    if arithmetic == "onnxruntime":
        steps = onnxruntime.rescale(total, x.qinfo.scale, weight_scale, out_qinfo.scale)
        return from_steps(x, steps, out_qinfo)
    return stored_like(x, activate(total * (x.qinfo.scale * weight_scale), activation), out_qinfo)


def _acl_activate(y: QArray, activation: Activation) -> QArray:
    """ACL activates the codes it has already rounded, with float32 parameters."""
    name, a, b = resolve_activation(activation)
    if name == "identity":
        return y
    rounded = name, float(np.float32(a)), float(np.float32(b))
    return acl.elementwise(partial(activate, activation=rounded), y, y.qinfo)

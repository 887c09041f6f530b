"""The integers that a converter works out for a fixed-point kernel, as LiteRT defines them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxval import catalog
from jaxval.catalog import Operator
from jaxval.core.activations import CLAMPS, clamp_limits, resolve_activation
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import element_type
from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reference import acl, litert
from jaxval.reference.quantization import offset_codes

_IN_FLOAT32 = (*acl.ARITHMETICS, "onnxruntime")
_LEAST_SHIFT, _MOST_SHIFT = -31, 30


class Rescale(NamedTuple):
    """real multiplier = multiplier * 2^(shift - 31)"""

    multiplier: np.ndarray
    shift: np.ndarray


class Rescaling(NamedTuple):
    output: Rescale | None = None
    """From the kernel's integer result to steps of the output."""
    inputs: Mapping[int, Rescale] = {}
    """By position, for inputs that are first brought to a common scale."""
    left_shift: int = 0


def rescaling(operator: Operator, call: Call, spec: OutputSpec) -> Rescaling:
    """Nothing is known of how the kernel of a user's operator rescales."""
    codes = {i: x for i, x in enumerate(call.inputs) if isinstance(x, QArray)}
    if not (spec.qinfo and codes and catalog.is_builtin(operator)):
        return Rescaling()
    (x, *others), out = codes.values(), spec.qinfo
    if operator.channel_axis and others:
        return Rescaling(_of_products(call, x, others[0], spec))
    if operator.name in ("add", "sub"):
        left_shift, of_operands, of_sum = litert.addition_multipliers(x, others[0], out)
        return Rescaling(split(of_sum), dict(enumerate(map(split, of_operands))), left_shift)
    if operator.name == "mul":
        return Rescaling(split(x.qinfo.scale * others[0].qinfo.scale / out.scale))
    if operator.name == "reduce_mean":
        return Rescaling(_of_mean(call, x, out))
    ratios = {i: split(each.qinfo.scale / out.scale) for i, each in codes.items()}
    return Rescaling(inputs=ratios) if others else Rescaling(ratios[min(ratios)])


def split(multiplier: ArrayLike) -> Rescale:
    return _storable(*litert.fixed_point(np.asarray(multiplier, np.float64)))


def clamp_reals(operator: Operator, call: Call) -> tuple[float, float] | None:
    """None if the activation does more than clamp. With none, there are no limits."""
    activation = call.attrs.get("activation") if catalog.is_builtin(operator) else None
    return clamp_limits(activation) if resolve_activation(activation)[0] in CLAMPS else None


def clamp_codes(operator: Operator, call: Call, spec: OutputSpec) -> np.ndarray | None:
    if not (spec.qinfo and (limits := clamp_reals(operator, call))):
        return None
    if limits == clamp_limits(None):
        return np.array(element_type(spec.dtype).integer_range)
    steps = litert.activate(np.array([-np.inf, np.inf]), call.attrs["activation"], spec.qinfo.scale)
    return offset_codes(steps, spec.qinfo, spec.storage)


def _of_products(call: Call, x: QArray, w: QArray, spec: OutputSpec) -> Rescale:
    """One for each output channel, even if all are alike."""
    axis = call.attrs["layout"].index("C") if "layout" in call.attrs else -1
    scales = np.resize(np.float64(w.qinfo.scale), spec.shape[axis] if w.ndim > 1 else 1)
    if call.attrs.get("arithmetic") in _IN_FLOAT32:
        return split(acl.multiplier(x.qinfo.scale, scales, spec.affine.scale))
    return split(x.qinfo.scale * scales / spec.affine.scale)


def _of_mean(call: Call, x: QArray, out: QuantInfo) -> Rescale:
    """LiteRT's own may lose its top bit, and then rounds twice by more than the bound allows."""
    count = max(math.prod(x.shape[axis] for axis in call.attrs["axes"]), 1)
    if call.attrs["arithmetic"] == "litert":
        return _storable(*litert.mean_multiplier(count, x.qinfo.scale, out.scale))
    return split(x.qinfo.scale / (count * out.scale))


def _storable(multiplier: ArrayLike, shift: ArrayLike) -> Rescale:
    """Past these shifts any int32 gives no step at all, or saturates, unless it is zero."""
    shift = np.ravel(shift)
    is_zero, is_huge = shift < _LEAST_SHIFT, shift > _MOST_SHIFT
    multiplier = np.select([is_zero, is_huge], [0, 2**31 - 1], np.ravel(multiplier))
    return Rescale(multiplier, np.select([is_zero, is_huge], [0, _MOST_SHIFT], shift))

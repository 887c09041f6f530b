"""What the records of operators that are bounded step by step share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxval.bounds import balls, composites
from jaxval.bounds.activations import enclose_activation
from jaxval.bounds.composites import Steps
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import Ball, operand
from jaxval.catalog.record import Operator
from jaxval.core.activations import resolve_activation
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOAT32, FORMATS
from jaxval.core.quantized import QArray, values_of, with_values
from jaxval.reference import weighting
from jaxval.reference.arrays import along
from jaxval.reference.normalization import channel_axis, grouped, trailing_axes


def formula_operator(reference: Any, **fields: Any) -> Operator:
    """An operator whose result may be `radius` away from its reference's."""

    radius = _RADII[reference.__name__]

    def bound(call: Call, model: Model) -> Enclosure:
        format = accumulator(call.dtype, call.attrs["mixed_precision"])
        steps = Steps(format, FORMATS.get(call.dtype, FLOAT32), model)
        return balls.enclosure(Ball(operator.real_result(call), radius(call, steps)))

    operator = Operator(name=reference.__name__, reference=reference, bound=bound, **fields)
    return operator


def _per_channel(call: Call) -> list[np.ndarray]:
    rank = len(call.shapes[0])
    return [along(channel_axis(call.attrs["layout"], rank), each, rank) for each in call.inputs[1:]]


def _group_radius(call: Call, steps: Steps) -> Array:
    x = call.inputs[0]
    shape, over = grouped(x.shape, call.attrs.get("groups"), call.attrs["layout"])
    in_groups = operand(with_values(x, values_of(x).reshape(shape)), steps.model)
    y = composites.standardized(in_groups, over, call.attrs["epsilon"], steps)
    y = Ball(y.value.reshape(x.shape), y.radius.reshape(x.shape))
    return composites.affine(y, _per_channel(call), steps, in_storage=True).radius


def _batch_radius(call: Call, steps: Steps) -> Array:
    mean, variance, *parameters = _per_channel(call)
    centered = steps.difference(*(operand(x, steps.model) for x in (call.inputs[0], mean)))
    y = composites.over_deviation(
        centered, operand(variance, steps.model), call.attrs["epsilon"], steps
    )
    return composites.affine(y, parameters, steps, in_storage=False).radius


def _length_radius(call: Call, steps: Steps) -> Array:
    x = operand(call.inputs[0], steps.model)
    return composites.unit_length(x, call.attrs["axis"], call.attrs["epsilon"], steps).radius


def _radius(call: Call, steps: Steps) -> Array:
    attrs, (mask,) = call.attrs, call.inputs[3:] or (None,)
    q, k, v = weighting.by_head(call.inputs[:3], attrs["layout"])
    keys, values = operand(k.swapaxes(2, 3), steps.model), operand(v, steps.model)
    scale = weighting.score_scale(attrs["scale"], q.shape)
    parts = [
        composites.attention(
            operand(q[:, :, rows], steps.model), keys, values, bias, scale, attrs["softcap"], steps
        ).radius
        for rows, bias in weighting.query_blocks(q.shape, k.shape[2], mask, attrs["causal"])
    ]
    return np.moveaxis(np.concatenate(parts, 2), 1, attrs["layout"].index("H"))


def activation_bound(call: Call, model: Model) -> Enclosure:
    (x,), chosen = call.inputs, call.attrs["activation"]
    argument = operand(x, model).enclosure()
    format = accumulator(call.dtype, call.attrs["mixed_precision"])
    result = enclose_activation(argument, chosen, format, model)
    name, a, _ = resolve_activation(chosen)
    # A fixed-point kernel rescales the codes on each straight piece.
    if isinstance(x, QArray) and name in _CLAMPS:
        return replace(result, multiplier=x.qinfo.scale)
    if isinstance(x, QArray) and name == "leaky_relu":
        return replace(result, multiplier=x.qinfo.scale * np.where(argument.value < 0, abs(a), 1))
    return result


_CLAMPS = ("identity", "relu", "bounded_relu", "lu_bounded_relu", "abs")


def _trailing(ball: Any, call: Call, steps: Steps) -> Array:
    x, *parameters = call.inputs
    over = trailing_axes(call.attrs["axis"], len(x.shape))
    y = ball(operand(x, steps.model), over, call.attrs["epsilon"], steps)
    return composites.affine(y, parameters, steps, in_storage=True).radius


def _softmax(ball: Any, call: Call, steps: Steps) -> Array:
    x = operand(call.inputs[0], steps.model)
    return ball(x, call.attrs["axis"], call.attrs["scale"], steps).radius


_RADII: dict[str, Callable[[Call, Steps], Array]] = {
    "layer_norm": partial(_trailing, composites.standardized),
    "rms_norm": partial(_trailing, composites.unit_power),
    "batch_norm": _batch_radius,
    "instance_norm": _group_radius,
    "group_norm": _group_radius,
    "l2_normalize": _length_radius,
    "softmax": partial(_softmax, composites.softmax),
    "log_softmax": partial(_softmax, composites.log_softmax),
    "attention": _radius,
}

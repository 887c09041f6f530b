"""Quantization under a scale and a zero point that follow from the tensor itself."""

import math
from dataclasses import replace

import numpy as np

from jaxval.bounds.dynamic import enclose_dynamic_quantization
from jaxval.cases.draw import Request
from jaxval.cases.float_fills import floats
from jaxval.catalog import axes, unary
from jaxval.catalog.record import FillsByType, Invalid, Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import FLOATS
from jaxval.reference import dynamic

# ONNX gives NaN and infinities no meaning here, so no fill has any.
_FILLS = (
    *("normal", "last", "positive", "negative", "integers", "span", "offset", "spikes"),
    *("all_zero", "large", "tiny"),
)


def _outputs(call: Call) -> tuple[OutputSpec, ...]:
    return (
        OutputSpec(call.shapes[0], "uint8", name="the codes"),
        OutputSpec((), "float32", name="the scale"),
        OutputSpec((), "uint8", name="the zero point"),
    )


def _inputs(request: Request) -> tuple[np.ndarray]:
    """The whole tensor is one row, whose winner is as often its minimum as its maximum."""
    draw = request.draw
    row = floats(request.fill, replace(draw, shape=(draw.size,), axes=(0,)))
    is_mirrored = request.fill == "last" and draw.rng.random() < 0.5
    return ((-row if is_mirrored else row).reshape(draw.shape),)


QUANTIZE = Operator(
    reference=dynamic.dynamic_quantize,
    bound=lambda call, model: enclose_dynamic_quantization(call.lead, model),
    dtypes=FLOATS,
    output_dtype=lambda dtype, attrs: "uint8",
    outputs=_outputs,
    invalid=(Invalid("x has dtype qasymm8", ((3,),), dtype="qasymm8"),),
    space=unary.space(),
    fills=FillsByType(_FILLS),
    inputs=_inputs,
    terms=lambda shapes, attrs: math.prod(shapes[0]),
    growth=axes.grow_all,
)

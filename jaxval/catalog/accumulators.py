"""Products of codes that return their raw int32 sums, as ONNX's MatMulInteger does."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model
from jaxval.cases.draw import Request
from jaxval.cases.joint_fills import MIXED_SIGNS, PER_ROW, accumulator_inputs
from jaxval.cases.space import ABSENT, Point, Space, one
from jaxval.catalog.record import FillsByType, Invalid, Operator, Shapes
from jaxval.core.call import Call
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.quantized import HostTensor, require_8_bits

_FILLS = ("uniform", "extremes", "high", "centered", "narrow", "low", "customary", "outside")
_SIGNS = (one("alike"), one("one signed, one unsigned", variant=MIXED_SIGNS))
_PER_ROW = one("per row too", needs="per_channel", variant=PER_ROW)
_OF_A_LAYER = ("activation", "mixed_precision")


def record(product: Operator, filters_of: Callable[[Request, np.ndarray], np.ndarray]) -> Operator:
    """`product` has the reference and the geometry. `filters_of` gives a row for each sum."""

    def bound(call: Call, model: Model) -> Enclosure:
        return replace(exactly(product.reference(*call.inputs, **call.attrs)), multiplier=1.0)

    def inputs(request: Request) -> tuple[HostTensor, ...]:
        axes = product.quantization_axes(request.attrs)
        return accumulator_inputs(request, axes, functools.partial(filters_of, request))

    invalid = [
        each._replace(dtype="qasymm8")
        for each in product.invalid
        if len(each.shapes) == 2 and each.attrs.keys() <= {*product.attribute_names}
    ]
    return replace(
        product,
        bound=bound,
        dtypes=QUANTIZED,
        rare_dtypes=(),
        check_values=lambda call: require_8_bits(product.name, call.inputs),
        output_dtype=lambda dtype, attrs: "int32",
        has_convolution=lambda call: False,
        invalid=(*invalid, Invalid("has dtype float32", invalid[0].shapes)),
        space=_space(product),
        fills=FillsByType(codes=_FILLS),
        inputs=inputs,
    )


def _space(product: Operator) -> Space:
    space = product.space
    factors = {name: each for name, each in space.factors.items() if name not in _OF_A_LAYER}
    factors["signs"] = _SIGNS
    factors["scales"] += (_PER_ROW,) if product.row_axis else ()
    if "bias" in factors:
        factors["bias"] = (ABSENT,)

    def shapes(point: Point) -> Shapes:
        point["signs"]  # they matter, though they change no shape
        return space.shapes(point)

    return Space(shapes, factors, (*space.paths, "signs"), space.typical, layers=space.layers)

"""Reductions over whole axes."""

import functools

from jaxval.bounds import multiplication, selection
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.cases.reduction_fills import factors
from jaxval.cases.sizes import EMPTY, LENGTHS
from jaxval.cases.space import FLAG
from jaxval.catalog import axes as whole
from jaxval.catalog import common, summing
from jaxval.catalog.arithmetics import ALL_ARITHMETICS
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.attributes import parse_flag, parse_ints
from jaxval.core.call import Call
from jaxval.core.dtypes import FLOATS, QUANTIZED, element_type
from jaxval.core.errors import require
from jaxval.reference import reduction
from jaxval.reference.quantization import real

_FACTORS = {"keepdims": FLAG, "length": (*LENGTHS, EMPTY)}


def _check_mean(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), axes = shapes, attrs["axes"]
    require(axes, "axes must name at least one axis")
    whole.check_axes(shapes, attrs)
    require(all(shape[axis] != 0 for axis in axes), f"axes {axes} of shape {shape} hold nothing")


def _over_axes(function: Reference, call: Call) -> Reference:
    return functools.partial(function, axes=call.attrs["axes"], keepdims=call.attrs["keepdims"])


def _mean_bound(call: Call, model: Model) -> Enclosure:
    mean, add_up = _over_axes(reduction.reduce_mean, call), _over_axes(reduction.reduce_sum, call)
    count = whole.terms(call.shapes, call.attrs)
    return summing.enclose_average(call, model, mean, add_up, count, call.attrs["axes"])


def _sum_bound(call: Call, model: Model) -> Enclosure:
    add_up = _over_axes(reduction.reduce_sum, call)
    return summing.enclose_total(call, model, add_up, call.attrs["axes"])


def _product_bound(call: Call, model: Model) -> Enclosure:
    (x,) = call.inputs
    product = _over_axes(reduction.reduce_prod, call)(real(x))
    if element_type(call.dtype).is_integer:
        return exactly(product)
    format = model.coarsened(accumulator(call.dtype, call.attrs["mixed_precision"]))
    add_up = _over_axes(reduction.reduce_sum, call)
    return multiplication.enclose_product(product, operand(x, model), add_up, format, model)


_operator = functools.partial(
    whole.record,
    output_shape=reduction.output_shape,
    dtypes=common.NUMBERS,
    attributes={"axes": parse_ints(), "keepdims": parse_flag},
    check=whole.check_axes,
    invalid=whole.INVALID_AXES,
    space=whole.along_axes(_FACTORS | common.MIXED_PRECISION),
    fills=common.FOR_SUMS,
)


def _extreme(reference: Reference, largest: bool) -> Operator:
    return _operator(
        reference=reference,
        bound=lambda call, model: selection.enclose_extreme(
            _over_axes(reference, call)(real(call.lead)), call.lead, model
        ),
        space=whole.along_axes(_FACTORS),
        call_only_dtypes=("bool",),
        fills=common.FOR_EXTREMES_OF_ROWS,
        inputs=functools.partial(whole.extreme_inputs, largest),
    )


OPERATORS = [
    _operator(
        reference=reduction.reduce_mean,
        bound=_mean_bound,
        dtypes=(*FLOATS, *QUANTIZED),
        arithmetics=ALL_ARITHMETICS,
        check=_check_mean,
        invalid=(*whole.INVALID_AXES, Invalid("axes", ((2, 3),), {"axes": ()})),
    ),
    _operator(reference=reduction.reduce_sum, bound=_sum_bound),
    _operator(
        reference=reduction.reduce_prod,
        bound=_product_bound,
        fills=common.FOR_FACTORS,
        inputs=lambda request: (factors(request.fill, request.draw),),
    ),
    _extreme(reduction.reduce_min, largest=False),
    _extreme(reduction.reduce_max, largest=True),
]

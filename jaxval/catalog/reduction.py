"""Reductions over whole axes."""

import functools
import itertools
from collections.abc import Iterator
from random import Random

from jaxval.bounds import multiplication, selection
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.cases.reduction_fills import factors
from jaxval.catalog import axes as whole
from jaxval.catalog import common, summing
from jaxval.catalog.arithmetics import ALL_ARITHMETICS
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import AttrValue, parse_flag, parse_ints
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import FLOATS, QUANTIZED, element_type
from jaxval.core.errors import require
from jaxval.reference import reduction
from jaxval.reference.quantization import real

# The shape, the axes, and `keepdims` where it is set.
_MEANS = (
    *(((5, 7), (1,)), ((6, 5), (0,), True), ((9,), (0,)), ((3, 1, 4), (1,), True)),
    *(((3, 4, 5), (-1,), True), ((4, 4, 4), (-2,)), ((1, 6, 1, 5), (1,))),
    # Several axes: adjacent or not, and in any order.
    *(((2, 5, 6, 3), (1, 2)), ((2, 3, 4, 8), (2, 3), True), ((3, 4, 5, 6), (3, 1))),
    *(((4, 3, 5, 2), (2, 0), True), ((3, 3, 3, 3), (0, 2)), ((2, 3, 4, 5), (-1, 0, -3), True)),
    *(((5, 2, 4, 3), (-4, -2)), ((3, 2, 4, 5), (3, 2, 1, 0)), ((4, 5), (0, 1), True)),
    ((2, 3, 2, 4, 3), (4, 0, 2)),
    # Past a tile, whole tiles, and past 16 bits.
    *(((263, 259), (1,)), ((261, 263), (0,)), ((3, 259, 5), (1,), True), ((16, 256), (-1,))),
    *(((32, 8, 8, 16), (1, 2), True), ((3, 4099), (1,)), ((4101, 3), (0,))),
    *(((70001,), (0,), True), ((259, 2, 263), (0, 2)), ((66001, 2), (1,))),
)
_OTHERS = (
    *(((5, 7), (1,)), ((6, 5), (0,), True), ((3, 1, 4), (-2,)), ((2, 5, 6, 3), (1, 2))),
    *(((3, 4, 5, 6), (-1, 1), True), ((3, 3, 3), (2, 0, 1)), ((263, 259), (-1,))),
    *(((261, 2, 131), (0,), True), ((3, 4099), (1,)), ((70001,), (0,)), ((33001, 2), (1,))),
)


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


def _sketch(shape: Shape, axes: Shape, keepdims: bool = False, **attrs: AttrValue) -> Sketch:
    needs = "empty" if 0 in shape else ""
    return Sketch((shape, axes), {"axes": axes, "keepdims": keepdims, **attrs}, needs)


def _mean_sketches() -> Iterator[Sketch]:
    yield from itertools.starmap(_sketch, _MEANS)
    yield _sketch((7, 6), (0,), mixed_precision=False)
    yield _sketch((3, 5, 4), (1, 2), mixed_precision=False)
    yield _sketch((0, 4), (1,))


def _variations(random: Random) -> Iterator[Sketch]:
    def sketch(shape: list[int], chosen: list[int]) -> Sketch:
        axes = [axis - len(shape) if random.random() < 0.3 else axis for axis in chosen]
        return _sketch(tuple(shape), tuple(random.sample(axes, len(axes))), random.random() < 0.5)

    for rank in range(1, 5):
        for count in range(1, rank + 1):
            for axes in itertools.combinations(range(rank), count):
                yield sketch([random.randint(1, 7) for _ in range(rank)], list(axes))
    for rank, choices, is_reduced in itertools.product((2, 3, 4), common.LONG_SIZES, (True, False)):
        for axis in range(rank):
            shape = [random.choice(choices if i == axis else (2, 3)) for i in range(rank)]
            others = [i for i in range(rank) if i != axis]
            chosen = random.sample(others, random.randint(0 if is_reduced else 1, len(others)))
            yield sketch(shape, [*chosen, axis] if is_reduced else chosen)
    for length in (common.WHOLE_TILES, 1024, 1031, 2053, 4096, 8195):
        yield sketch([4, length], [1])
        yield sketch([length, 3], [0])
    yield sketch([common.WHOLE_TILES, 3], [1])
    yield sketch([3, common.WHOLE_TILES], [0])


def _sketches(**narrow: bool) -> Iterator[Sketch]:
    yield from itertools.starmap(_sketch, _OTHERS)
    yield _sketch((7, 6), (0,), **narrow)
    yield _sketch((0, 4), (1,))
    yield _sketch((3, 0), (1,))._replace(fills=("normal", "uniform", "factors"))


_operator = functools.partial(
    whole.record,
    output_shape=reduction.output_shape,
    dtypes=common.NUMBERS,
    attributes={"axes": parse_ints(), "keepdims": parse_flag},
    check=whole.check_axes,
    invalid=whole.INVALID_AXES,
    sketches=functools.partial(_sketches, mixed_precision=False),
    variations=_variations,
    fills=common.FOR_SUMS,
)


def _extreme(reference: Reference, largest: bool) -> Operator:
    return _operator(
        reference=reference,
        bound=lambda call, model: selection.enclose_extreme(
            _over_axes(reference, call)(real(call.lead)), call.lead, model
        ),
        sketches=_sketches,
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
        sketches=_mean_sketches,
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

"""Operators that read or write where a tensor of indices says."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds import multiplication, selection, sums
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import Ball, operand, radius_of
from jaxval.cases.generate import Request, tensor, tensors
from jaxval.cases.reduction_fills import factors
from jaxval.cases.sizes import BESIDE, EMPTY, HUGE, ONE, PAST_A_TILE, SMALL, VECTORS, VOCABULARIES
from jaxval.cases.space import Point, among, equal_to, one
from jaxval.catalog import axes, blocks, common
from jaxval.catalog.common import Reference
from jaxval.catalog.movement import moving_operator
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.attributes import Choice, parse_int
from jaxval.core.call import Call
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, values_of
from jaxval.reference import indexing
from jaxval.reference.quantization import real

_REDUCTIONS = ("none", "add", "mul", "min", "max")
_CODE_FILLS = ("uniform", "same", "centered", "saturating", "shifted")


def _check_indices(call: Call) -> None:
    if isinstance(call.inputs[1], np.ndarray):
        indexing.require_in_range(call.inputs[1], call.shapes[0][call.attrs["axis"]])


def _indices(request: Request, distinct: bool = False) -> np.ndarray:
    """They reach both ends of the axis, and a third of them count from its end."""
    rng, shape, axis = request.draw.rng, request.shapes[1], request.attrs["axis"]
    size = request.shapes[0][axis]
    if distinct:
        every = list(shape)
        every[axis] = size
        indices = np.argsort(rng.random(every), axis).take(range(shape[axis]), axis)
    else:
        indices = np.asarray(rng.integers(0, size, shape))
        indices.flat[:2] = size - 1, 0
    return np.asarray(indices - size * (rng.random(shape) < 1 / 3), np.int32)


def _check_gather(shapes: Shapes, attrs: Attrs) -> None:
    axes.check_axis(shapes, attrs)
    (shape, indices, *_), axis = shapes, attrs["axis"]
    can_name = shape[axis] != 0 or 0 in indices
    require(can_name, f"axis {axis} of shape {shape} holds nothing for indices to name")


_GATHER_SPACE = axes.along_an_axis(
    {
        "count": (SMALL, ONE, VECTORS, BESIDE, PAST_A_TILE, equal_to("length"), HUGE, EMPTY),
        "indices": (
            one(lambda point: (point["count"],), "a vector"),
            among("several axes", lambda p: (2, p["count"]), lambda p: (2, p["count"], 3)),
            one((), needs="empty", is_apart=True),
        ),
    },
    lambda point: (axes.shape_at_axis(point), point["indices"]),
)


def _split_gather(call: Call, pieces: int) -> list[blocks.Block]:
    """Only the output is widened, so only its size counts."""
    (shape, indices), axis = call.shapes, call.attrs["axis"] % len(call.shapes[0])
    output = indexing.gather_shape(shape, indices, axis=axis)
    sources = [(0, i) for i in range(axis)] + [(1, i) for i in range(len(indices))]
    sources += [(0, i) for i in range(axis + 1, len(shape))]
    pieces = min(pieces, math.prod(output) // blocks.BLOCK_ELEMENTS)
    for place, (position, source) in enumerate(sources):
        if output[place] > 1:
            return blocks.along(call, pieces, {position: source}, place)
    return []


def _check_scatter(shapes: Shapes, attrs: Attrs) -> None:
    shape, indices, updates = shapes
    _check_gather(shapes, attrs)
    require(indices == updates, f"updates must have the shape of indices {indices}, got {updates}")
    axis = attrs["axis"] % len(shape)
    spare = [size - used for i, (size, used) in enumerate(zip(shape, indices)) if i != axis]
    require(
        len(indices) == len(shape) and not any(common.is_known(n) and n < 0 for n in spare),
        f"indices of shape {indices} must fit in x of shape {shape}, but for axis {axis}",
    )


def _scatter_shapes(point: Point) -> Shapes:
    """`count` updates go along the axis, and leave `spare` cells of the others alone."""
    shape, axis, count = axes.shape_at_axis(point), point["axis"], point["count"]
    indices = [max(size - point["spare"], min(size, 1)) for size in shape]
    indices[axis] = min(count, shape[axis]) if point["reduction"] == "none" else count
    return shape, tuple(indices), tuple(indices)


_SCATTER_SPACE = axes.along_an_axis(
    {
        "reduction": ("add", "none", *_REDUCTIONS[2:]),
        "count": (
            one(lambda point: 2 * point["length"] + 1, "twice the length"),
            *(SMALL, ONE, equal_to("length"), PAST_A_TILE, VOCABULARIES, EMPTY),
        ),
        "spare": (0, 1),
        **common.MIXED_PRECISION,
    },
    _scatter_shapes,
)


def _scatter_terms(shapes: Shapes, attrs: Attrs) -> int:
    """How many elements meet in one output, on average."""
    return 1 + math.ceil(shapes[1][attrs["axis"]] / max(shapes[0][attrs["axis"]], 1))


def _scatter_fills(dtype: str, attrs: Attrs) -> tuple[str, ...]:
    if attrs["reduction"] == "mul":
        return common.FOR_FACTORS(dtype, attrs)
    by_reduction = {"none": common.FOR_MOVES, "add": common.FOR_SUMS}
    chosen = by_reduction.get(attrs["reduction"], common.FOR_MAXIMA)
    return replace(chosen, codes=_CODE_FILLS)(dtype, attrs)


def _scatter_inputs(request: Request) -> tuple[HostTensor, ...]:
    reduction = request.attrs["reduction"]
    each = factors if reduction == "mul" else tensor
    x, updates = tensors(request.fill, request.draws[::2], each)
    return x, _indices(request, distinct=reduction == "none"), updates


def _scatter_bound(call: Call, model: Model) -> Enclosure:
    x, indices, updates = call.inputs
    reduction, axis = call.attrs["reduction"], call.attrs["axis"]

    def scattered(reduction: str, base: np.ndarray, new: np.ndarray) -> np.ndarray:
        return values_of(indexing.scatter(base, indices, new, axis=axis, reduction=reduction))

    def add_up(both: np.ndarray) -> np.ndarray:
        base, new = np.split(both, [math.prod(x.shape)])
        return scattered("add", base.reshape(x.shape), new)

    value = scattered(reduction, real(x), real(updates))
    if reduction == "none":
        enclosure = _any_update(value, real(updates), scattered)
    elif element_type(call.dtype).is_integer:
        return exactly(value)
    else:
        elements = _joined(operand(x, model), operand(updates, model))
        format = model.coarsened(accumulator(call.dtype, call.attrs["mixed_precision"]))
        if reduction == "mul":
            return multiplication.enclose_product(value, elements, add_up, format, model)
        if reduction == "add":
            terms = sums.terms_of(add_up, [elements], add_up(np.ones_like(elements.value)))
            enclosure = sums.enclose_sum(value, terms, format, model)
        else:
            enclosure = selection.enclose_extreme(value, elements.value, model)
    scales = functools.partial(scattered, "none" if reduction == "none" else "max")
    return selection.requantizable(enclosure, (x, updates), scales)


def _any_update(value: np.ndarray, updates: np.ndarray, scattered: Reference) -> Enclosure:
    """Where several updates meet, the result lies between the least and the greatest of them."""
    contested = scattered("add", np.zeros(value.shape), np.ones(updates.shape)) > 1
    if not contested.any():
        return selection.enclose_moved(value)
    low, high = (scattered(extreme, value, updates) for extreme in ("min", "max"))
    nan = np.isnan(low)
    low, high = np.where(nan, -np.inf, low), np.where(nan, np.inf, high)
    return selection.enclose_moved(value).also(low, high, contested).also_nan(contested & nan)


def _joined(*balls: Ball) -> Ball:
    value = np.concatenate([ball.value.ravel() for ball in balls])
    if all(ball.radius is None for ball in balls):
        return Ball(value)
    radii = [np.broadcast_to(radius_of(ball), ball.value.shape).ravel() for ball in balls]
    return Ball(value, np.concatenate(radii))


_INDEXED: dict[str, Any] = {
    "input_dtypes": lambda dtype: {1: "int32"},
    "other_dtypes": lambda dtype: {1: "int64"},
    "int64_inputs": lambda library: (1,) if library == "torch" else (),
    "check_values": _check_indices,
}
OPERATORS = [
    moving_operator(
        indexing.gather,
        output_shape=indexing.gather_shape,
        **_INDEXED,
        attributes={"axis": parse_int()},
        check=_check_gather,
        invalid=(
            Invalid("axis", ((2, 3), (2,)), {"axis": 2}),
            Invalid("holds nothing", ((0, 3), (2,))),
        ),
        space=_GATHER_SPACE,
        inputs=lambda request: (tensor(request.fill, request.draw), _indices(request)),
        split=_split_gather,
    ),
    Operator(
        reference=indexing.scatter,
        bound=_scatter_bound,
        dtypes=common.NUMBERS,
        **_INDEXED,
        attributes={"axis": parse_int(), "reduction": Choice(*_REDUCTIONS)},
        check=_check_scatter,
        invalid=(
            Invalid("updates", ((2, 3), (2, 3), (2, 2))),
            Invalid("must fit", ((2, 3), (2, 4), (2, 4))),
            Invalid("reduction", ((2,), (2,), (2,)), {"reduction": "sum"}),
        ),
        space=_SCATTER_SPACE,
        fills=_scatter_fills,
        inputs=_scatter_inputs,
        terms=_scatter_terms,
        growth=axes.grow_all,
        split=axes.split_together,
    ),
]

"""Pooling."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxval.bounds import operands, selection
from jaxval.bounds.budgets import evaluation_error
from jaxval.bounds.enclosure import Enclosure, exactly
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.sums import Combine
from jaxval.cases.generate import Request, tensor
from jaxval.cases.space import FLAG, Class, Point, Space, one
from jaxval.catalog import arithmetics, blocks, common, summing, windows
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import Choice, optional, parse_flag, parse_ints, spatial_axes
from jaxval.core.call import Call, OutputSpec, Shape
from jaxval.core.case import FITTED
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor, QArray, values_of
from jaxval.reference import pooling
from jaxval.reference.quantization import real_values

_GEOMETRY = ("window", "stride", "padding", "dilation", "ceil_mode", "layout")
_KINDS = ("max", "avg", "l2")
_FILLS = {"max": common.FOR_MAXIMA, "avg": common.FOR_SUMS, "l2": common.FOR_SUMS}


def _geometry(attrs: Attrs) -> Attrs:
    return {name: attrs[name] for name in _GEOMETRY}


def _extents(attrs: Attrs) -> Shape:
    return windows.extents(attrs["window"], attrs)


def _whole_axes(attrs: Attrs) -> Shape:
    return spatial_axes(attrs["layout"]) if attrs["window"] is None else ()


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), window, padding = shapes, attrs["window"], attrs["padding"]
    common.require_rank("x", shape, attrs["layout"])
    arithmetics.check_pooling(attrs, requantizes=attrs.get("out_qinfo") == FITTED)
    sizes = windows.cells(shape, attrs)
    require(0 not in sizes, f"x has no cells to pool: its shape is {shape}")
    if window is None:
        require(not any(map(any, padding)), f"a global window takes no padding, got {padding}")
        return
    for size, cells, pair, stride in zip(sizes, _extents(attrs), padding, attrs["stride"]):
        overhang = stride - 1 if attrs["ceil_mode"] else 0
        require(max(pair) < cells, f"padding {padding} must be less than the window {window}")
        require(
            not common.is_known(size) or cells <= size + sum(pair) + overhang,
            f"window {window} is larger than the padded input: x is {shape}, padding {padding}",
        )
    if common.is_known(*sizes) and any(map(operator.lt, sizes, attrs["dilation"])):
        has_cells = pooling.divisor(shape, exclude_padding=True, **_geometry(attrs)).all()
        require(has_cells, f"with dilation {attrs['dilation']}, a window holds nothing but padding")


def _bound(call: Call, model: Model) -> Enclosure:
    (x,), attrs = call.inputs, call.attrs
    geometry = _geometry(attrs)
    counting = geometry | {"exclude_padding": attrs["exclude_padding"]}
    whole = _whole_axes(attrs)
    pool: Combine = functools.partial(pooling.pool2d, kind=attrs["kind"], **counting)
    if attrs["kind"] == "max":
        pieces = blocks.reduced_parts(x, whole)
        parts = (real_values(piece) if isinstance(piece, QArray) else piece for piece in pieces)
        return selection.enclose_extreme(functools.reduce(np.maximum, map(pool, parts)), x, model)
    divisor = pooling.divisor(x.shape, **counting)
    add_up: Combine = functools.partial(pooling.window_sum, **geometry)
    if attrs["kind"] == "avg":
        return summing.enclose_average(call, model, pool, add_up, divisor, whole)
    squares = summing.enclose_average(
        call, model, lambda x: pool(x) ** 2, lambda a, b: add_up(a * b), divisor, whole, factors=2
    )
    format = accumulator(call.dtype, attrs["mixed_precision"])
    roots = squares.image(lambda mean: np.sqrt(np.maximum(mean, 0)))
    return roots.widened(lambda root: evaluation_error("sqrt", root, format))


def _indexed_bound(call: Call, model: Model) -> tuple[Enclosure, Enclosure]:
    """The first maximum, but of NaNs the first or the last, as PyTorch has it."""
    (x,), attrs = call.inputs, call.attrs
    values = real_values(x) if isinstance(x, QArray) else x.astype(np.float64)
    largest, first = map(values_of, pooling.max_pool_with_indices(values, **attrs))
    index = exactly(first)
    if np.isnan(largest).any():
        nans = np.where(np.isnan(values), pooling.places(x.shape, attrs["layout"]), -1)
        last = pooling.window_max(nans, **attrs).astype(np.float64)
        index = index.also(last, last, np.isnan(largest))
    flushed = operands.flushable(values, model)
    if flushed is not None:
        other = pooling.max_pool_with_indices(np.where(flushed, 0.0, values), **attrs)[1]
        index = index.also(other, other, other != first)
    return selection.enclose_extreme(largest, x, model), index


def _indexed_outputs(call: Call) -> tuple[OutputSpec, OutputSpec]:
    (x,), shape = call.inputs, pooling.output_shape(*call.shapes, **call.attrs)
    qinfo = x.qinfo if isinstance(x, QArray) else None
    maxima = OutputSpec(shape, call.dtype, qinfo, name="the maxima")
    return maxima, OutputSpec(shape, "int32", may_be_int64=True, name="the indices")


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    factors = 2 if request.attrs.get("kind") == "l2" else 1
    draw = replace(request.draw, factors=factors, axes=_whole_axes(request.attrs))
    return (tensor(request.fill, draw),)


def _shapes(point: Point) -> Shapes:
    """The sides count outputs, or cells if the window is global."""
    if point["window"] is None:
        steps = (point[name] for name in ("stride", "dilation") if name not in point.fixed)
        require(all(max(each) == 1 for each in steps), "a global window does not slide")
        return (windows.image_shape(point, point["channels"]),)
    geometry = _extents(point), point["stride"], point["padding"], point["spare"]
    return (windows.input_shape(point, point["channels"], *geometry),)


def _with_overhang(point: Point) -> bool:
    require(point["spare"] and max(point["stride"]) > 1, "no cell is left over")
    return True


_LAYERS = (
    {"kind": "max", "window": "2", "stride": "2", "padding": "none"},
    {"kind": "avg", "window": "2", "stride": "2", "padding": "none"},
    {"kind": "max", "window": "3", "stride": "2"},
    {"kind": "avg", "window": "3", "stride": "2", "exclude_padding": "False"},
)


def _space(rank: int, *more_windows: Class, **others: tuple[object, ...]) -> Space:
    window = (*windows.window_sizes(rank), windows.long_window(rank), *more_windows)
    factors = {**windows.image(rank), "window": window, **windows.sliding(rank, "window")}
    paths = ("window", "stride", "padding", "kind", "ceil_mode", "exclude_padding", "layout")
    factors["spare"] = factors["spare"][::-1]  # ceil_mode matters only if cells are left over
    factors["ceil_mode"] = (*FLAG, one(_with_overhang, "True, with cells left over"))
    return Space(_shapes, factors | others, paths, windows.TYPICAL, layers=_LAYERS)


def _split(call: Call, pieces: int) -> list[blocks.Block]:
    (shape,), attrs = call.shapes, call.attrs
    # ONNX Runtime rounds in another way if one window covers its input, and one may cover a block.
    if shape[0] == 1 and attrs["window"] and attrs["arithmetic"] != "onnxruntime":
        output = pooling.output_shape(shape, **attrs)
        if parts := blocks.across_windows(call, pieces, output, _extents(attrs), attrs["stride"]):
            return parts
    return blocks.across_planes(call, pieces)


def _invalid(rank: int, **kind: str) -> Iterator[Invalid]:
    x, layout = ((1, *[4] * rank, 2),), common.LAYOUTS[rank][0]
    pairs, ones = (2,) * (rank - 1), (1,) * (rank - 1)
    valid: Attrs = {"window": (2, *pairs), **kind}
    yield Invalid("window", x, valid | {"window": (5, *pairs)})
    yield Invalid("window", x, valid | {"window": (0, *pairs)})
    yield Invalid("larger than the padded input", x, valid | {"dilation": (4, *ones)})
    yield Invalid("padding", x, valid | {"padding": ((2, 0),) * rank})
    yield Invalid(
        "nothing but padding", x, valid | {"dilation": (5, *ones), "padding": ((1, 1),) * rank}
    )
    yield Invalid("stride", x, valid | {"stride": (0, *ones)})
    yield Invalid(f"Did you mean '{layout}'", x, valid | {"layout": layout.lower()})
    yield Invalid("x must have the axes", ((4, 4),), valid)
    if kind:
        yield Invalid("Did you mean 'avg'", x, valid | {"kind": "average"})


_windowed = functools.partial(
    Operator,
    output_shape=pooling.output_shape,
    check=_check,
    inputs=_inputs,
    more_work=lambda shapes, attrs: windows.more_work(shapes[0], attrs, attrs["window"] or ()),
    terms=lambda shapes, attrs: math.prod(attrs["window"] or windows.cells(shapes[0], attrs)),
    growth=lambda shapes, attrs: (windows.growth(attrs, attrs["stride"]),),
)


def _record(rank: int) -> functools.partial[Operator]:
    own = {"kind": Choice(*_KINDS), "window": optional(parse_ints(rank, minimum=1))}
    flags = {"ceil_mode": parse_flag, "exclude_padding": parse_flag}
    return functools.partial(
        _windowed,
        bound=_bound,
        attributes=windows.attributes(rank) | own | flags,
        invalid=tuple(_invalid(rank, kind="avg")),
        space=_space(
            rank,
            one(None, "global"),
            kind=("avg", "max", "l2"),
            exclude_padding=(True, False),
            **common.MIXED_PRECISION,
        ),
        fills=lambda dtype, attrs: _FILLS[attrs["kind"]](dtype, attrs),
        split=_split,
    )


OPERATORS = [
    _record(2)(
        reference=pooling.pool2d,
        arithmetics=arithmetics.ALL_ARITHMETICS,
        alike=arithmetics.ACL_ARITHMETICS,
        check_values=arithmetics.check_pooled_quantization,
        extras=("dilation",),
    ),
    _record(3)(reference=pooling.pool3d),
    _windowed(
        reference=pooling.max_pool_with_indices,
        bound=_indexed_bound,
        outputs=_indexed_outputs,
        attributes=windows.attributes(2) | {"window": parse_ints(2, 1), "ceil_mode": parse_flag},
        invalid=tuple(_invalid(2)),
        space=_space(2),
        # Small integers tie in nearly every window.
        fills=FillsByType(
            ("integers", *common.FOR_MAXIMA.floats),
            ("uniform", "narrow", "low", "sparse", "extremes"),
        ),
        split=blocks.across_planes,
    ),
]

"""Convolution, plain or transposed, with bias and activation fused."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.products import enclose_code_products, enclose_products
from jaxval.bounds.transforms import transform_error
from jaxval.cases.generate import Request
from jaxval.cases.joint_fills import product_inputs
from jaxval.cases.sizes import BESIDE, ONE, PAST_A_TILE, SMALL, TILES, VECTORS, WIDTHS
from jaxval.cases.space import Point, Rule, Space, among, equal_to, one
from jaxval.catalog import accumulators, blocks, common, products, windows
from jaxval.catalog.activation import OF_ACL, activated
from jaxval.catalog.arithmetics import (
    ACL_ARITHMETICS,
    ALL_ARITHMETICS,
    SINGLE_ROUNDING,
    check_activation,
)
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, Invalid, Operator, Shapes
from jaxval.core.activations import parse_activation
from jaxval.core.attributes import optional, parse_int, parse_ints, spatial_axes, weight_layout
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import FloatFormat, element_type
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor
from jaxval.reference import convolution
from jaxval.reference.convolution import output_shape, transposed_output_shape
from jaxval.reference.products import over_channels

_DEPTHWISE = "depthwise"
_LAYERS = (
    {"taps": "1", "padding": "none"},
    {"taps": "3", "stride": "2"},
    {"taps": "3", "stride": "1", "grouping": _DEPTHWISE},
    {"taps": "3", "stride": "2", "grouping": _DEPTHWISE},
)
_GEOMETRY = ("stride", "padding", "output_padding", "dilation", "groups", "layout")


def _is_transposed(attrs: Attrs) -> bool:
    return "output_padding" in attrs


def _weight_layout(attrs: Attrs) -> str:
    return weight_layout(attrs["layout"], _is_transposed(attrs))


def _filter_axis(attrs: Attrs) -> int:
    return _weight_layout(attrs).index("O")


def _groups(x_shape: Shape, attrs: Attrs) -> int:
    return attrs.get("groups", 1) or x_shape[attrs["layout"].index("C")]


def _output_channels(shapes: Shapes, attrs: Attrs) -> int:
    repeats = _groups(shapes[0], attrs) if _is_transposed(attrs) else 1
    return shapes[1][_filter_axis(attrs)] * repeats


def _extents(w_shape: Shape, attrs: Attrs) -> Shape:
    return windows.extents((w_shape[i] for i in spatial_axes(_weight_layout(attrs))), attrs)


def _filters(w: np.ndarray, x_shape: Shape, attrs: Attrs) -> np.ndarray:
    """The weights as (output channels, input channels of a group, *taps)."""
    filters = np.moveaxis(w, [_weight_layout(attrs).index(axis) for axis in "OI"], [0, 1])
    if not _is_transposed(attrs):
        return filters
    return np.concatenate(np.split(filters, _groups(x_shape, attrs), axis=1))


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (x, w, *_), layout, order = shapes, attrs["layout"], _weight_layout(attrs)
    common.require_rank("x", x, layout)
    common.require_rank("w", w, order)
    groups, channels, weights = _groups(x, attrs), x[layout.index("C")], dict(zip(order, w))
    whole, repeats = ("I", 1) if _is_transposed(attrs) else ("O", groups)
    each = f" for each of {groups} groups" if repeats > 1 else ""
    require(
        channels == weights["I"] * repeats,
        f"w ({order}) has {weights['I']} input channels{each}, but x ({layout}) has {channels}",
    )
    require(
        groups and weights[whole] % groups == 0,
        f"groups={groups} does not divide axis {whole} of w ({order}), whose shape is {w}",
    )
    check_activation(attrs)
    require(0 not in w, f"w has no taps or no channels: its shape is {w}")
    products.require_bias(shapes, _output_channels(shapes, attrs))
    if _is_transposed(attrs):
        return _check_cropping(x, w, attrs)
    extents, padded = _extents(w, attrs), windows.padded(x, attrs)
    require(
        not any(common.is_known(size) and extent > size for extent, size in zip(extents, padded)),
        f"the window of w, {extents} with dilation, is larger than the padded input, {padded}",
    )


def _check_cropping(x: Shape, w: Shape, attrs: Attrs) -> None:
    extra, output = attrs["output_padding"], transposed_output_shape(x, w, **attrs)
    limits = map(max, attrs["stride"], attrs["dilation"])
    is_less = all(cells < limit for cells, limit in zip(extra, limits))
    require(is_less, f"output_padding {extra} must be less than the stride or the dilation")
    for axis in spatial_axes(attrs["layout"]):
        if common.is_known(x[axis]):
            require(x[axis], f"x has no cells: its shape is {x}")
            require(output[axis] > 0, f"padding {attrs['padding']} crops the whole output")


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(shapes[1]) // _output_channels(shapes, attrs)


def _more_work(shapes: Shapes, attrs: Attrs) -> float:
    (x, w, *_), axes = shapes, spatial_axes(_weight_layout(attrs))
    count = math.prod(x) * math.prod(w) / max(x[attrs["layout"].index("C")], 1)
    count /= 1 if _is_transposed(attrs) else math.prod(attrs["stride"])
    return count / products.TERMS_PER_ELEMENT + windows.more_work(x, attrs, (w[i] for i in axes))


def _bound(call: Call, model: Model) -> Enclosure:
    (x, w, *_), attrs, channels = call.inputs, call.attrs, call.attrs["layout"].index("C")
    sums: Reference = convolution.distribute if _is_transposed(attrs) else convolution.correlate
    combine = functools.partial(sums, **{name: attrs[name] for name in _GEOMETRY if name in attrs})
    format = accumulator(call.dtype, attrs["mixed_precision"])
    if element_type(call.dtype).is_quantized:
        total = enclose_code_products(call.inputs, combine, channels, _filter_axis(attrs))
        return activated(total, call, model)
    extra, spoiled = _transform_error(call, format, model) if model.algorithm else (0.0, False)
    count = _terms(call.shapes, attrs)
    total = enclose_products(call.inputs, combine, channels, count, format, model, extra)
    total = total.also(-np.inf, np.inf, spoiled).also_nan(spoiled)
    not_finite = ~np.isfinite(w)
    if not_finite.any():
        # A kernel may or may not multiply such a weight by the padding, which gives NaN.
        inside = combine(np.ones(x.shape), not_finite.astype(np.float64))
        everywhere = _filters(not_finite, x.shape, attrs).reshape(-1, count).sum(axis=1)
        total = total.also_nan(inside < over_channels(everywhere, inside, channels))
    return activated(total, call, model)


def _transform_error(call: Call, format: FloatFormat, model: Model) -> tuple[np.ndarray, ...]:
    """The error, and where a transform may have spread an overflow or a NaN over the image."""
    (x, w, *_), attrs = call.inputs, call.attrs
    images = np.moveaxis(x.astype(np.float64), attrs["layout"].index("C"), 1)
    filters = _filters(w.astype(np.float64), x.shape, attrs)
    axes = spatial_axes(attrs["layout"])
    image = transposed_output_shape(*call.shapes, **attrs) if _is_transposed(attrs) else x.shape
    error, peak = transform_error(images, filters, windows.padded(image, attrs), format, model)
    spoiled = ~(peak < format.max)
    return np.expand_dims(np.where(spoiled, 0.0, error), axes), np.expand_dims(spoiled, axes)


def _filter_rows(request: Request, w: np.ndarray) -> np.ndarray:
    shapes, attrs = request.shapes, request.attrs
    return _filters(w, shapes[0], attrs).reshape(-1, _terms(shapes, attrs))


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    attrs, rows = request.attrs, functools.partial(_filter_rows, request)
    return product_inputs(request, _filter_axis(attrs), rows, symmetric="groups" in attrs)


def _shapes(transposed: bool, point: Point) -> Shapes:
    """The sides count windows, which are the input's cells if it is transposed.

    The channels and the filters are those of one group, but a depthwise one has all the channels.
    """
    layout, groups = point["layout"], point["groups"] if len(point["layout"]) == 4 else 1
    # With one channel, a depthwise filter would be a plain one, and a grouped one depthwise.
    require(point.get("grouping", 1) == 1 or point["channels"] > 1, "it needs more channels")
    if groups is None or point.get("grouping") == _DEPTHWISE:
        groups, inputs, outputs = point["channels"], 1, point["multiplier"]
    else:
        inputs, outputs = point["channels"], point["filters"]
    axes = [layout[axis] for axis in spatial_axes(layout)]
    weights = dict(zip(axes, point["taps"]), I=inputs, O=outputs)
    weights["I" if transposed else "O"] *= groups
    w = common.shape_in(weight_layout(layout, transposed), weights)
    geometry = windows.extents(point["taps"], point), point["stride"], point["padding"]
    bias = products.bias_shapes(point, outputs * groups)
    if not transposed:
        return windows.input_shape(point, inputs * groups, *geometry, point["spare"]), w, *bias
    cells = windows.sizes_by_axis(point) | {"C": inputs * groups}
    for axis, extent, stride, pair in zip(axes, *geometry):
        # There must be so many cells that the padding leaves some of the output.
        cells[axis] = max(cells[axis], 1 - (extent - sum(pair) - 1) // stride)
    return common.shape_in(layout, cells), w, *bias


def _group_count(point: Point) -> int:
    """Few kernels know of `groups=None`, so a depthwise one is told the number."""
    return point["channels" if point["grouping"] == _DEPTHWISE else "grouping"]


def _output_padding(*wanted: int) -> Rule:
    return lambda point: tuple(
        min(cells, max(steps) - 1)
        for cells, *steps in zip(wanted, point["stride"], point["dilation"])
    )


def _space(rank: int, transposed: bool) -> Space:
    factors: dict[str, tuple[object, ...]] = {
        "filters": (SMALL, VECTORS, ONE, BESIDE, equal_to("channels"), TILES, PAST_A_TILE, WIDTHS),
        **windows.image(rank),
        "taps": (*windows.window_sizes(rank), windows.long_window(rank)),
        **windows.sliding(rank, "taps"),
    }
    factors["padding"] += (one(((2, 1),) * rank, "2 and 1, whatever the taps"),)
    if rank == 2:
        several, many = among("2 to 4", 2, 3, 4), among("8 to 259", 32, 8, 17, 259)
        factors["grouping"] = (1, _DEPTHWISE, several, many)
        factors["groups"] = (one(_group_count, "as the grouping has it"),)
        factors["multiplier"] = (1, among("2 to 4", 2, 3, 4))
    if transposed:
        uneven = among("uneven", _output_padding(2, 1), _output_padding(0, 2))
        factors["output_padding"] = ((0, 0), one(_output_padding(1, 1), "1"), uneven)
        del factors["spare"]
    factors |= products.LAYER | common.SCALES | common.MIXED_PRECISION
    if rank == 3:  # it is Arm Compute Library's operator
        factors["activation"] = (None, *OF_ACL)
    paths = ("taps", "stride", "padding", "grouping", "layout", "output_padding", "channels")
    shapes = functools.partial(_shapes, transposed)
    return Space(shapes, factors, paths, windows.TYPICAL, layers=_LAYERS)


def _split(call: Call, pieces: int) -> list[blocks.Block]:
    (x, w, *bias), attrs = call.shapes, call.attrs
    output = (transposed_output_shape if _is_transposed(attrs) else output_shape)(x, w, **attrs)
    # Every block widens the weights again, so it should be no smaller than they are.
    rows = min(pieces, (math.prod(x) + math.prod(output)) // math.prod(w))
    if rows > 1 and x[0] > 1:
        return blocks.along(call, rows, {0: 0}, 0)
    if not _is_transposed(attrs):
        parts = blocks.across_windows(call, rows, output, _extents(w, attrs), attrs["stride"])
        if parts:
            return parts
    if _groups(x, attrs) > 1:
        return list(_across_groups(call, pieces))
    axes = {1: _filter_axis(attrs)} | ({2: 0} if bias else {})
    pieces = (math.prod(w) + math.prod(output)) // max(math.prod(x), 4 * blocks.BLOCK_ELEMENTS)
    return blocks.along(call, pieces, axes, attrs["layout"].index("C"))


def _across_groups(call: Call, pieces: int) -> Iterator[blocks.Block]:
    (x, w, *bias), attrs, channels = call.inputs, call.attrs, call.attrs["layout"].index("C")
    groups, whole = _groups(x.shape, attrs), weight_layout(attrs["layout"]).index("O")
    cut_weights = blocks.sliced if _is_transposed(attrs) else blocks.sliced_channels
    for part in blocks.cuts(groups, pieces):
        of_x, of_w, of_output = (
            slice(part.start * size // groups, part.stop * size // groups)
            for size in (x.shape[channels], w.shape[whole], _output_channels(call.shapes, attrs))
        )
        inputs = blocks.sliced(x, channels, of_x), cut_weights(w, whole, of_w)
        piece = call.with_inputs(*inputs, *(vector[of_output] for vector in bias))
        yield blocks.Block(piece.with_attrs(groups=part.stop - part.start), channels, of_output)


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    return windows.growth(attrs, attrs["stride"], channels=0), *((0,) * len(s) for s in shapes[1:])


def _invalid(rank: int, transposed: bool) -> Iterator[Invalid]:
    def weights(inputs: int, outputs: int) -> Shape:
        return (2,) * rank + ((outputs, inputs) if transposed else (inputs, outputs))

    x, w = (1, *[3] * rank, 2), weights(2, 4)
    yield Invalid("input channels", (x, weights(3, 4)))
    yield Invalid("bias", (x, w, (3,)))
    yield Invalid("stride", (x, w), {"stride": (1,) * (rank - 1)})
    yield Invalid("Did you mean 'gelu'", (x, w), {"activation": "gelou"})
    yield Invalid("layout", (x, w), {"layout": "NHWC" if rank == 3 else "NDHWC"})
    if transposed:
        yield Invalid("output_padding", (x, w), {"stride": (2, 2), "output_padding": (0, 2)})
        yield Invalid("crops the whole output", (x, w), {"padding": ((2, 2), (0, 0))})
    else:
        yield Invalid("larger than the padded input", (x, w), {"dilation": (3,) * rank})
    if rank == 2:
        yield Invalid("groups", (x, w), {"groups": 0})
        uneven = (w, 3) if transposed else (weights(1, 3), 2)
        yield Invalid("does not divide", (x, uneven[0]), {"groups": uneven[1]})


def _record(reference: Reference, rank: int, arithmetics: tuple[str, ...] = ()) -> Operator:
    transposed = reference is convolution.conv_transpose2d
    own = {"activation": parse_activation, "groups": optional(parse_int(minimum=1))}
    own["output_padding"] = parse_ints(rank, minimum=0)
    return Operator(
        reference=reference,
        bound=_bound,
        output_shape=transposed_output_shape if transposed else output_shape,
        input_dtypes=products.bias_dtype,
        other_dtypes=products.other_bias_dtype,
        attributes=windows.attributes(rank) | own,
        arithmetics=arithmetics,
        check=_check,
        channel_axis=_filter_axis,
        has_convolution=lambda call: True,
        invalid=tuple(_invalid(rank, transposed)),
        space=_space(rank, transposed),
        fills=products.FILLS,
        inputs=_inputs,
        terms=_terms,
        more_work=_more_work,
        growth=_growth,
        split=_split,
    )


OPERATORS = [
    _record(convolution.conv2d, 2, (*ALL_ARITHMETICS, SINGLE_ROUNDING)),
    _record(convolution.conv3d, 3, ACL_ARITHMETICS),
    _record(convolution.conv_transpose2d, 2),
    accumulators.record(_record(convolution.integer_conv2d, 2), _filter_rows),
]

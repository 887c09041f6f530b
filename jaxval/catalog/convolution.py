"""Convolution, with bias and activation fused."""

import functools
import itertools
import math
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.activations import enclose_activation
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.products import enclose_code_products, enclose_products
from jaxval.bounds.sums import Combine
from jaxval.bounds.transforms import transform_error
from jaxval.cases.product_fills import CODE_FILLS, FLOAT_FILLS, product_inputs
from jaxval.catalog import blocks, common
from jaxval.catalog.record import ACL_ARITHMETICS, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.activations import parse_activation
from jaxval.core.attributes import (
    Choice,
    parse_flag,
    parse_ints,
    parse_padding,
    spatial_axes,
    weight_layout,
)
from jaxval.core.call import Call, Shape
from jaxval.core.dtypes import QUANTIZED, FloatFormat
from jaxval.core.errors import require
from jaxval.reference import convolution
from jaxval.reference.arrays import along
from jaxval.reference.quantization import real_values

LAYOUTS = ("NDHWC", "NCDHW")
_GEOMETRY = ("stride", "padding", "dilation", "layout")


def _filter_axis(attrs: Attrs) -> int:
    return weight_layout(attrs["layout"]).index("O")


def _extents(w_shape: Shape, attrs: Attrs) -> Shape:
    axes = spatial_axes(weight_layout(attrs["layout"]))
    return tuple((w_shape[axis] - 1) * step + 1 for axis, step in zip(axes, attrs["dilation"]))


def _padded_sizes(x_shape: Shape, attrs: Attrs) -> Shape:
    axes = spatial_axes(attrs["layout"])
    return tuple(x_shape[axis] + sum(pair) for axis, pair in zip(axes, attrs["padding"]))


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (x, w, *bias), layout = shapes, attrs["layout"]
    common.require_rank("x", x, layout)
    common.require_rank("w", w, weight_layout(layout))
    channels, weights = x[layout.index("C")], dict(zip(weight_layout(layout), w))
    require(
        channels == weights["I"],
        f"w ({weight_layout(layout)}) has {weights['I']} input channels, "
        f"but x ({layout}) has {channels}",
    )
    require(0 not in w, f"w has no taps or no channels: its shape is {w}")
    for shape in bias:
        require(shape == (weights["O"],), f"bias must have shape ({weights['O']},), got {shape}")
    extents, padded = _extents(w, attrs), _padded_sizes(x, attrs)
    require(
        not any(common.is_known(size) and extent > size for extent, size in zip(extents, padded)),
        f"the window of w, {extents} with dilation, is larger than the padded input, {padded}",
    )


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(shapes[1]) // shapes[1][_filter_axis(attrs)]


def _bound(call: Call, model: Model) -> Enclosure:
    attrs, layout = call.attrs, call.attrs["layout"]
    geometry = {name: attrs[name] for name in _GEOMETRY}
    correlate: Combine = functools.partial(convolution.correlate, **geometry)
    spread = functools.partial(along, layout.index("C"), ndim=len(layout))
    format = accumulator(call.dtype, attrs["mixed_precision"])
    if call.dtype in QUANTIZED:
        total = enclose_code_products(call.inputs, correlate, spread)
        return enclose_activation(total, attrs["activation"], format, model)
    value = convolution.conv3d(*call.inputs, **geometry)
    extra, spoiled = _transform_error(call, format, model) if model.algorithm else (0.0, False)
    count = _terms(call.shapes, attrs)
    total = enclose_products(call.inputs, value, correlate, spread, count, format, model, extra)
    total = total.also(-np.inf, np.inf, spoiled).also_nan(spoiled)
    not_finite = ~np.isfinite(call.inputs[1])
    if not_finite.any():
        inside = correlate(np.ones(call.shapes[0]), not_finite.astype(np.float64))
        everywhere = np.moveaxis(not_finite, _filter_axis(attrs), 0).reshape(-1, count).sum(axis=1)
        total = total.also_nan(inside < spread(everywhere))
    return enclose_activation(total, attrs["activation"], format, model)


def _transform_error(call: Call, format: FloatFormat, model: Model) -> tuple[Any, Any]:
    """The error, and where a transform may have spread an overflow or a NaN over the image."""
    (x, w, *_), layout = call.inputs, call.attrs["layout"]
    images = np.moveaxis(x.astype(np.float64), layout.index("C"), 1)
    filters = np.moveaxis(
        w.astype(np.float64), [weight_layout(layout).index(a) for a in "OI"], [0, 1]
    )
    error, peak = transform_error(
        images, filters, _padded_sizes(x.shape, call.attrs), format, model
    )
    spoiled = ~(peak < format.max)
    axes = spatial_axes(layout)
    return np.expand_dims(np.where(spoiled, 0.0, error), axes), np.expand_dims(spoiled, axes)


def _dequantized(call: Call) -> tuple[Any, ...]:
    x, w, *bias = call.inputs
    scale = x.qinfo.scale * np.asarray(w.qinfo.scale, np.float64)
    return real_values(x), real_values(w, _filter_axis(call.attrs)), *(b * scale for b in bias)


def _arrange(sizes: dict[str, Any], attrs: Attrs, fixed: frozenset[str]) -> tuple[Shapes, Attrs]:
    """`sizes` counts outputs along the spatial axes, and has the `taps` and a `bias` flag."""
    layout = attrs["layout"]
    axes = [layout[axis] for axis in spatial_axes(layout)]
    w = common.shape_in(weight_layout(layout), sizes | dict(zip(axes, sizes["taps"])))
    inputs = {
        axis: common.input_size(sizes[axis], extent, stride, pair, sizes.get("spare", 1))
        for axis, extent, stride, pair in zip(
            axes, _extents(w, attrs), attrs["stride"], attrs["padding"]
        )
    }
    x = common.shape_in(layout, sizes | inputs | {"C": sizes["I"]})
    return (x, w, *[(sizes["O"],)] * (sizes.get("bias", True) or "bias" in fixed)), attrs


def _split(call: Call, pieces: int) -> Iterator[blocks.Block]:
    (x, w, *bias), attrs = call.shapes, call.attrs
    output = convolution.output_shape(x, w, **attrs)
    # Every block widens the weights again, so it should be no smaller than they are.
    pieces = min(pieces, (math.prod(x) + math.prod(output)) // math.prod(w))
    if pieces > 1 and x[0] > 1:
        return blocks.along(call, pieces, {0: 0}, 0)
    parts = list(blocks.across_windows(call, pieces, output, _extents(w, attrs), attrs["stride"]))
    if parts:
        return iter(parts)
    axes = {1: _filter_axis(attrs)} | ({2: 0} if bias else {})
    pieces = (math.prod(w) + math.prod(output)) // max(math.prod(x), 4 * blocks.BLOCK_ELEMENTS)
    return blocks.along(call, pieces, axes, attrs["layout"].index("C"))


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    steps = {0: 1} | dict(zip(spatial_axes(attrs["layout"]), attrs["stride"]))
    x, *fixed = shapes
    return tuple(steps.get(axis, 0) for axis in range(len(x))), *((0,) * len(s) for s in fixed)


_SMALL = {"N": 2, "D": 2, "H": 3, "W": 4, "I": 3, "O": 5, "taps": (2, 3, 4)}
_SLIM = {"N": 1, "D": 1, "H": 1, "W": 2, "I": 2, "O": 2, "taps": (2, 1, 2)}
_UNEVEN = {"stride": (3, 2, 1), "padding": ((1, 0), (2, 1), (1, 3)), "dilation": (2, 1, 3)}
_SAME = {"padding": ((1, 1),) * 3}
_ACTIVATIONS = (
    *("relu", "relu6", "gelu", "logistic", "soft_relu", "hard_swish", "abs", "square", "sqrt"),
    *("identity", ("linear", 0.75, -1.25), ("bounded_relu", 2.5, 0.0), ("leaky_relu", 0.1, 0.0)),
    *(
        ("lu_bounded_relu", 3.0, -1.5),
        ("elu", 0.5, 0.0),
        ("tanh", 1.5, 0.625),
        ("swish", 1.25, 0.0),
    ),
)
_ACTIVATION_FILLS = (
    *("normal", "sparse", "large", "infinite", "nan", "tiny"),
    *("uniform", "centered", "narrow", "same", "saturating"),
)


def _sketches() -> Iterator[Sketch]:
    for i, layout in enumerate(LAYOUTS):
        chosen, other = {"layout": layout}, {"layout": LAYOUTS[1 - i]}
        yield Sketch(_SMALL, chosen | _UNEVEN)
        cube = {"N": 1, "D": 3, "H": 3, "W": 3, "I": 4, "O": 4, "taps": (3, 3, 3), "bias": not i}
        yield Sketch(cube, chosen | _SAME | {"activation": "relu" if i else None})
        # Tensor cores, and so TF32, take over only where channels are many and aligned.
        deep = {
            "N": 1,
            "D": 2,
            "H": 2,
            "W": 4,
            "I": 512 >> 3 * i,
            "O": 8 << 3 * i,
            "taps": (3, 3, 3),
        }
        yield Sketch(deep, chosen)
        pointwise = _SMALL | {"I": 8, "O": 16, "taps": (1, 1, 1)}
        yield Sketch(
            pointwise, other | ({"stride": (2, 1, 2), "padding": ((0, 2),) * 3} if i else {})
        )
    yield Sketch(_SMALL | {"bias": False}, {"stride": (1, 2, 3), "dilation": (3, 2, 2)})
    yield Sketch(_SLIM | {"I": 263, "O": 259, "taps": (1, 1, 1)}, {"layout": "NCDHW"})
    yield Sketch(_SLIM | {"N": 259, "W": 1, "O": 261})
    yield Sketch(_SLIM | {"D": 261, "W": 1, "I": 259, "taps": (2, 1, 1)})
    yield Sketch(_SLIM | {"H": 263, "taps": (1, 3, 1)}, {"layout": "NCDHW"} | _SAME)
    yield Sketch(
        _SLIM | {"W": 263, "O": 17}, {"stride": (1, 1, 2), "padding": ((0, 0), (0, 0), (1, 0))}
    )
    yield Sketch(_SLIM | {"I": 1, "O": 3, "taps": (5, 7, 9)}, {"padding": ((2, 2), (3, 3), (4, 4))})
    yield Sketch(_SMALL | {"taps": (2, 1, 2)}, {"mixed_precision": False})
    for activation in _ACTIVATIONS:
        yield Sketch(_SMALL, _UNEVEN | {"activation": activation}, fills=_ACTIVATION_FILLS)
    for layout in LAYOUTS:
        yield Sketch(_SMALL, _UNEVEN | {"layout": layout, "activation": "relu6"}, "per_channel")
    yield Sketch(_SMALL | {"N": 0}, needs="empty")


def _random_attrs(random: Random) -> Attrs:
    def steps(largest: int) -> Shape:
        varied = tuple(random.randint(1, largest) for _ in range(3))
        return random.choice([(1, 1, 1), (2, 2, 2), varied, varied])

    sides = tuple((random.randrange(3), random.randrange(3)) for _ in range(3))
    return {
        "stride": steps(3),
        "dilation": steps(3),
        "padding": random.choice([((0, 0),) * 3, tuple((a, a) for a, _ in sides), sides, sides]),
        "activation": random.choice([None] * 5 + ["relu", "relu6", random.choice(_ACTIVATIONS)]),
        "layout": random.choice(LAYOUTS),
    }


def _variations(random: Random) -> Iterator[Sketch]:
    def sizes(largest: int) -> dict[str, Any]:
        taps = tuple(random.randint(1, largest) for _ in range(3))
        extras = {"taps": taps, "bias": random.random() < 0.7, "spare": random.randrange(3)}
        return common.small_sizes(random, "NDHWIO", largest) | extras

    for layout in LAYOUTS:
        chosen = {"layout": layout, "activation": None}
        for axis, choices in itertools.product("NDHWIO", (common.PAST_A_TILE, common.AROUND_TILES)):
            plain = {"dilation": (1, 1, 1)} if choices is common.PAST_A_TILE else {}
            stretched = sizes(2) | {"N": 1} | {axis: random.choice(choices)}
            yield Sketch(stretched, _random_attrs(random) | chosen | plain)
    for long in range(3):
        taps = tuple(random.choice(common.PAST_A_TILE[:4]) if i == long else 1 for i in range(3))
        yield Sketch(_SLIM | {"taps": taps}, {"layout": random.choice(LAYOUTS)})
    for _ in range(30):
        yield Sketch(sizes(4), _random_attrs(random))


_X, _W = (1, 3, 3, 3, 2), (2, 2, 2, 2, 4)
OPERATORS = [
    Operator(
        name="conv3d",
        reference=convolution.conv3d,
        bound=_bound,
        output_shape=convolution.output_shape,
        input_dtypes=lambda dtype: {2: "int32"} if dtype in QUANTIZED else {},
        attributes={
            "stride": parse_ints(3, minimum=1),
            "padding": parse_padding(3),
            "dilation": parse_ints(3, minimum=1),
            "activation": parse_activation,
            "mixed_precision": parse_flag,
            "layout": Choice(*LAYOUTS),
        },
        arithmetics=ACL_ARITHMETICS,
        check=_check,
        channel_axis=_filter_axis,
        invalid=(
            Invalid("input channels", (_X, (2, 2, 2, 3, 4))),
            Invalid("bias", (_X, _W, (3,))),
            Invalid("larger than the padded input", (_X, _W), {"dilation": (1, 3, 1)}),
            Invalid("stride", (_X, _W), {"stride": (1, 1)}),
            Invalid("Did you mean 'gelu'", (_X, _W), {"activation": "gelou"}),
            Invalid("layout", (_X, _W), {"layout": "NHWC"}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=common.by_dtype(FLOAT_FILLS, CODE_FILLS),
        inputs=lambda request: product_inputs(request, _filter_axis(request.attrs)),
        terms=_terms,
        dequantized=_dequantized,
        growth=_growth,
        split=_split,
    )
]

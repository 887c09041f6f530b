"""Pooling."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from jaxval.bounds.elementary import evaluation_error
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.selection import enclose_extreme
from jaxval.bounds.sums import Combine
from jaxval.cases.generate import Request, tensor
from jaxval.catalog import blocks, common
from jaxval.catalog.record import ACL_ARITHMETICS, Attrs, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import (
    Choice,
    optional,
    parse_flag,
    parse_ints,
    parse_padding,
    spatial_axes,
)
from jaxval.core.call import Call
from jaxval.core.errors import require
from jaxval.core.quantized import QArray
from jaxval.reference import pooling
from jaxval.reference.quantization import real_values

KINDS = ("max", "avg", "l2")
LAYOUTS = ("NHWC", "NCHW")
_GEOMETRY = ("window", "stride", "padding", "ceil_mode", "layout")


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), window, padding = shapes, attrs["window"], attrs["padding"]
    common.require_rank("x", shape, attrs["layout"])
    sizes = [shape[axis] for axis in spatial_axes(attrs["layout"])]
    require(0 not in sizes, f"x has no cells to pool: its shape is {shape}")
    if window is None:
        require(not any(map(any, padding)), f"a global window takes no padding, got {padding}")
        return
    for size, cells, pair, stride in zip(sizes, window, padding, attrs["stride"]):
        overhang = stride - 1 if attrs["ceil_mode"] else 0
        require(max(pair) < cells, f"padding {padding} must be less than the window {window}")
        require(
            not common.is_known(size) or cells <= size + sum(pair) + overhang,
            f"window {window} is larger than the padded input: x is {shape}, padding {padding}",
        )


def _bound(call: Call, model: Model) -> Enclosure:
    (x,), attrs = call.inputs, call.attrs
    geometry = {name: attrs[name] for name in _GEOMETRY}
    counting = geometry | {"exclude_padding": attrs["exclude_padding"]}
    whole = spatial_axes(attrs["layout"]) if attrs["window"] is None else ()
    pool: Combine = functools.partial(pooling.pool2d, kind=attrs["kind"], **counting)
    if attrs["kind"] == "max":
        parts = (
            real_values(p) if isinstance(p, QArray) else p for p in blocks.reduced_parts(x, whole)
        )
        return enclose_extreme(functools.reduce(np.maximum, map(pool, parts)), x, model)
    divisor = pooling.divisor(x.shape, **counting)
    add_up: Combine = functools.partial(pooling.window_sum, **geometry)
    if attrs["kind"] == "avg":
        return common.enclose_average(call, model, pool, add_up, divisor, whole)
    squares = common.enclose_average(
        call, model, lambda x: pool(x) ** 2, lambda a, b: add_up(a * b), divisor, whole, factors=2
    )
    format = accumulator(call.dtype, attrs["mixed_precision"])
    return squares.image(
        lambda mean: np.sqrt(np.maximum(mean, 0)), lambda _, y: evaluation_error("sqrt", y, format)
    )


def _terms(shapes: Shapes, attrs: Attrs) -> int:
    return math.prod(attrs["window"] or [shapes[0][i] for i in spatial_axes(attrs["layout"])])


def _inputs(request: Request) -> tuple[Any, ...]:
    attrs = request.attrs
    whole = spatial_axes(attrs["layout"]) if attrs["window"] is None else ()
    draw = replace(request.draw, factors=2 if attrs["kind"] == "l2" else 1, axes=whole)
    return (tensor(request.fill, draw),)


def _fills(dtype: str, attrs: Attrs) -> tuple[str, ...]:
    if attrs["kind"] == "max":
        return common.by_dtype(common.MAX_FILLS, common.MAX_CODE_FILLS)(dtype, attrs)
    return common.by_dtype(common.SUM_FILLS, common.SUM_CODE_FILLS)(dtype, attrs)


def _arrange(sizes: dict[str, Any], attrs: Attrs, fixed: frozenset[str]) -> tuple[Shapes, Attrs]:
    """`sizes` counts outputs along the spatial axes, or cells if the window is global."""
    layout, window, padding = attrs["layout"], attrs["window"], attrs["padding"]
    if "padding" not in fixed:
        limits = window or [1] * len(padding)
        padding = tuple((min(a, k - 1), min(b, k - 1)) for (a, b), k in zip(padding, limits))
    if window is None:
        return (common.shape_in(layout, sizes),), attrs | {"padding": padding}
    if "window" not in fixed:
        window = tuple(max(cells, max(pair) + 1) for cells, pair in zip(window, padding))
    inputs = {
        layout[axis]: common.input_size(
            sizes[layout[axis]], cells, stride, pair, sizes.get("spare", 1)
        )
        for axis, cells, stride, pair in zip(spatial_axes(layout), window, attrs["stride"], padding)
    }
    return (common.shape_in(layout, sizes | inputs),), attrs | {
        "window": window,
        "padding": padding,
    }


def _split(call: Call, pieces: int) -> Iterator[blocks.Block]:
    (shape,), attrs = call.shapes, call.attrs
    if shape[0] > 1:
        return blocks.along(call, pieces, {0: 0}, 0)
    if attrs["window"]:
        output = pooling.output_shape(shape, **attrs)
        parts = list(blocks.across_windows(call, pieces, output, attrs["window"], attrs["stride"]))
        if parts:
            return iter(parts)
    channels = attrs["layout"].index("C")
    return blocks.along(call, pieces, {0: channels}, channels)


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    strides = dict(zip(spatial_axes(attrs["layout"]), attrs["stride"]))
    return (tuple(strides.get(axis, 1) for axis in range(len(shapes[0]))),)


# No two sides alike. In ceil mode the last window overhangs along one axis and is dropped along
# the other.
_UNEVEN = (
    {"window": (3, 4), "stride": (3, 2), "padding": ((1, 2), (2, 1))},
    {"window": (5, 2), "stride": (2, 3), "padding": ((0, 1), (1, 0))},
    {"window": (4, 3), "stride": (2, 3), "padding": ((3, 1), (0, 2))},
)
_SMALL = {"N": 2, "H": 3, "W": 4, "C": 3}
_FAST_PATHS: tuple[Attrs, ...] = (
    {"window": (3, 3), "padding": ((1, 1), (1, 1))},
    {"window": (2, 2), "stride": (2, 2)},
    {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1)), "exclude_padding": False},
    {"window": (1, 1)},
    {"window": (2, 2), "stride": (3, 3), "ceil_mode": True},
    {"window": (3, 3), "stride": (2, 2), "ceil_mode": True, "exclude_padding": False},
)


def _sketches() -> Iterator[Sketch]:
    flags: list[Attrs] = [
        {"kind": kind, "ceil_mode": ceil, "exclude_padding": exclude, "layout": layout}
        for kind, ceil, layout in itertools.product(("avg", "max", "l2"), (True, False), LAYOUTS)
        for exclude in ((False, True) if kind == "avg" else (ceil == (layout == "NHWC"),))
    ]
    for i, attrs in enumerate(flags):
        yield Sketch(_SMALL, attrs | _UNEVEN[i % 3])
    for i, attrs in enumerate(_FAST_PATHS):
        aligned = {"N": 1 + i % 2, "H": 8, "W": 8, "C": 16 if i < 3 else 4, "spare": i // 3}
        yield Sketch(aligned, {"kind": KINDS[(i + 1) % 2], "layout": LAYOUTS[i // 2 % 2]} | attrs)
    for i, kind in enumerate(KINDS):
        one, other = ({"kind": kind, "layout": LAYOUTS[(i + j) % 2]} for j in range(2))
        narrow = {"window": (2, 3), "padding": ((0, 1), (1, 1))}
        yield Sketch({"N": 259, "H": 1, "W": 263, "C": 1}, one | narrow)
        yield Sketch({"N": 1, "H": 263, "W": 1, "C": 261}, other | narrow)
        long = (259, 2) if i % 2 else (2, 263)
        yield Sketch({"N": 1, "H": 2, "W": 2, "C": 11}, one | {"window": long, "stride": (2, 1)})
        yield Sketch({"N": 2, "H": 17, "W": 19, "C": 5}, other | {"window": None})
    yield Sketch({"N": 1, "H": 259, "W": 263, "C": 1}, {"kind": "avg", "window": None})
    wide = {"kind": "max", "window": (1, 3), "stride": (1, 500), "layout": "NCHW"}
    yield Sketch({"N": 1, "H": 1, "W": 135, "C": 1}, wide)
    padded = {"kind": "avg", "window": (19, 17), "stride": (5, 4), "padding": ((9, 8), (7, 8))}
    yield Sketch(_SMALL, padded)
    for kind in ("avg", "l2"):
        yield Sketch(_SMALL, {"kind": kind, "mixed_precision": False} | _UNEVEN[1])
    yield Sketch(_SMALL | {"N": 0}, {"kind": "avg"} | _UNEVEN[0], needs="empty")


def _random_attrs(random: Random) -> Attrs:
    window = random.choice([(2, 2), (3, 3), *[(random.randint(1, 7), random.randint(1, 7))] * 4])
    sides = [[random.randrange(cells) for _ in range(2)] for cells in window]
    padding: Any = random.choice([[(0, 0)] * 2, [(a, a) for a, _ in sides], sides, sides])
    return {
        "kind": random.choice([*KINDS, "avg"]),
        "window": window,
        "stride": random.choice(
            [(1, 1), window, *[(random.randint(1, 4), random.randint(1, 4))] * 4]
        ),
        "padding": tuple(map(tuple, padding)),
        "exclude_padding": random.random() < 0.5,
        "ceil_mode": random.random() < 0.5,
        "layout": random.choice(LAYOUTS),
    }


def _variations(random: Random) -> Iterator[Sketch]:
    for kind, layout in itertools.product(KINDS, LAYOUTS):
        chosen = {"kind": kind, "layout": layout}
        for axis, choices in itertools.product("NHWC", (common.PAST_A_TILE, common.AROUND_TILES)):
            sizes = common.small_sizes(random, "NHWC", 2) | {axis: random.choice(choices)}
            yield Sketch(sizes | {"spare": random.randrange(4)}, _random_attrs(random) | chosen)
        long = random.choice(common.PAST_A_TILE)
        for window in ((long, 1), (2, long)):
            yield Sketch({"N": 1, "H": 2, "W": 2, "C": 9}, chosen | {"window": window})
        cells = {"H": random.randint(1, 9), "W": random.randint(1, 9)}
        for sizes in (cells | {"C": random.choice(common.PAST_A_TILE)}, {"H": 65, "W": 67, "C": 2}):
            yield Sketch({"N": 1} | sizes, chosen | {"window": None})
    for _ in range(40):
        sizes = common.small_sizes(random, "NHWC") | {"spare": random.randrange(4)}
        yield Sketch(sizes, _random_attrs(random))


_X = ((1, 4, 4, 2),)
OPERATORS = [
    Operator(
        name="pool2d",
        reference=pooling.pool2d,
        bound=_bound,
        output_shape=pooling.output_shape,
        attributes={
            "kind": Choice(*KINDS),
            "window": optional(parse_ints(2, minimum=1)),
            "stride": parse_ints(2, minimum=1),
            "padding": parse_padding(2),
            "exclude_padding": parse_flag,
            "ceil_mode": parse_flag,
            "mixed_precision": parse_flag,
            "layout": Choice(*LAYOUTS),
        },
        arithmetics=ACL_ARITHMETICS,
        check=_check,
        invalid=(
            Invalid("window", _X, {"kind": "max", "window": (5, 2)}),
            Invalid("window", _X, {"kind": "max", "window": (0, 2)}),
            Invalid("padding", _X, {"kind": "avg", "window": (2, 2), "padding": ((2, 0), (0, 0))}),
            Invalid("stride", _X, {"kind": "avg", "window": (2, 2), "stride": (0, 1)}),
            Invalid("Did you mean 'avg'", _X, {"kind": "average", "window": None}),
            Invalid("Did you mean 'NHWC'", _X, {"kind": "avg", "window": None, "layout": "nhwc"}),
            Invalid("x must have the axes", ((4, 4),), {"kind": "avg", "window": None}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=_fills,
        inputs=_inputs,
        terms=_terms,
        growth=_growth,
        split=_split,
    )
]

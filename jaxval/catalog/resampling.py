"""Resizing of images."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from random import Random

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.interpolation import BLENDING_ROUNDINGS, enclose_bilinear, enclose_nearest
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.catalog import blocks, common, windows
from jaxval.catalog.common import Dimensions
from jaxval.catalog.record import Arranged, Attrs, FillsByType, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import AttrValue, Choice, optional, parse_ints
from jaxval.core.call import Call
from jaxval.core.errors import require
from jaxval.core.quantized import QArray
from jaxval.reference import resampling

METHODS = ("bilinear", "nearest")
COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
ROUNDINGS = tuple(resampling.ROUNDINGS)
_FILLS = FillsByType(
    ("normal", "offset", "sparse", "nan", "infinite", "large", "tiny", "subnormal", "limits"),
    ("uniform", "same", "narrow", "ties", "saturating", "high", "shifted", "coarse"),
)


def _parse_scale(argument: str, value: AttrValue) -> tuple[float, ...]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    require(
        isinstance(items, tuple | list)
        and len(items) == 2
        and all(isinstance(item, Real) and 0 < float(item) < math.inf for item in items),
        f"{argument} must be 2 positive numbers, got {value!r}",
    )
    return tuple(map(float, items))


def _check(shapes: Shapes, attrs: Attrs) -> None:
    (shape,), size, scale = shapes, attrs["size"], attrs["scale"]
    common.require_rank("x", shape, attrs["layout"])
    require((size is None) != (scale is None), "resize takes one of size and scale")
    cells = windows.cells(shape, attrs)
    require(common.is_known(*cells), f"x must have a fixed height and width, got {shape}")
    require(all(cells), f"x has no cells to sample: its shape is {shape}")
    output = resampling.output_shape(shape, **attrs)
    require(all(windows.cells(output, attrs)), f"scale {scale} leaves no cells of {shape}")


def _bound(call: Call, model: Model) -> Enclosure:
    (x,), attrs = call.inputs, call.attrs
    grid, ball = resampling.samples(x.shape, **attrs), operand(x, model)
    if attrs["method"] == "nearest":
        picked = enclose_nearest(ball.value, grid, resampling.ROUNDINGS[attrs["rounding"]])
        return replace(picked, multiplier=x.qinfo.scale) if isinstance(x, QArray) else picked
    format = model.coarsened(accumulator(call.dtype, attrs["mixed_precision"]))
    blended = enclose_bilinear(ball, grid, format, model)
    if not isinstance(x, QArray):
        return blended
    # A kernel may as well blend the raw codes.
    return blended.widened(
        lambda _: BLENDING_ROUNDINGS * format.unit * abs(x.qinfo.zero_point) * x.qinfo.scale
    )


def _arrange(sizes: Dimensions, attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    """Turns the sketch's target into a size or a scale, unless one of them is pinned."""
    cells = sizes["H"], sizes["W"]
    shape, size, scale = common.shape_in(attrs["layout"], sizes), attrs["size"], attrs["scale"]
    if size or scale:
        return (shape,), attrs
    lengths = sizes["to"]
    if "size" not in fixed and ("scale" in fixed or all(type(n) is int for n in lengths)):
        return (shape,), attrs | {"size": tuple(map(int, lengths))}
    if "scale" in fixed:
        return (shape,), attrs
    # Rounded up to a short binary fraction, so that float32 finds the same output size.
    scale = tuple(math.ceil(1024 * n / m) / 1024 for n, m in zip(lengths, cells))
    return (shape,), attrs | {"scale": scale}


def _image(height: int, width: int, *to: float, **others: int) -> Dimensions:
    """The sizes of an input, and those `to` resize it to. A fraction there calls for a scale."""
    return {"N": 2, "H": height, "W": width, "C": 3, "to": to} | others


def _sketches() -> Iterator[Sketch]:
    planar, nearest = {"layout": "NCHW"}, {"method": "nearest"}
    corners, asymmetric = {"coordinates": "align_corners"}, {"coordinates": "asymmetric"}
    yield Sketch(_image(5, 11, 13, 4))
    yield Sketch(_image(7, 4, 3, 9), planar | corners)
    yield Sketch(_image(3, 9, 8, 7), asymmetric)
    yield Sketch(_image(4, 8, 8, 16, C=16), planar)
    # Steps that are powers of two land on ties, and leave no doubt about where they fall.
    yield Sketch(_image(8, 3, 4, 12), nearest)
    yield Sketch(_image(3, 5, 9, 9), nearest | corners | planar | {"rounding": "round_prefer_ceil"})
    yield Sketch(_image(5, 13, 12, 7), nearest | asymmetric | {"rounding": "floor"})
    yield Sketch(_image(7, 4, 4.5, 10.5), nearest | planar | {"rounding": "ceil"})
    yield Sketch(_image(5, 7, 8.5, 4.25))
    yield Sketch(_image(4, 1, 1, 5), {"coordinates": "pytorch_half_pixel"})
    yield Sketch(_image(6, 3, 1, 3), corners | {"mixed_precision": False})
    yield Sketch(_image(300, 7, 259, 263, N=1, C=1))
    yield Sketch(_image(259, 263, 5, 301, N=1, C=1), nearest | planar)
    yield Sketch(_image(1, 2, 1, 1, N=259, C=130))
    yield Sketch(_image(2, 2, 3, 5, N=1, C=261), nearest)
    yield Sketch(_image(2, 3, 4, 4, N=0), needs="empty")


def _variations(random: Random) -> Iterator[Sketch]:
    def resized(size: int) -> float:
        """Doubled, halved or any other, and one time in six a fraction."""
        length = random.choice([2 * size, -(-size // 2), *[random.randint(1, 2 * size + 5)] * 3])
        return length + random.choice([0, 0, 0, 0, 0, 0.5])

    def sketch(method: str, coordinates: str, **chosen: int) -> Sketch:
        sizes = common.small_sizes(random, "NHWC", 3 if chosen else 8) | chosen
        to = [resized(sizes[axis]) for axis in "HW"]
        layout = random.choice(common.LAYOUTS[2])
        attrs = {"method": method, "coordinates": coordinates, "layout": layout}
        rounding = {"rounding": random.choice(ROUNDINGS)} if method == "nearest" else {}
        return Sketch(sizes | {"to": to}, attrs | rounding)

    for method, axis, choices in itertools.product(METHODS, "NHWC", common.LONG_SIZES):
        yield sketch(method, random.choice(COORDINATES), **{axis: random.choice(choices)})
    for method, coordinates, _ in itertools.product(METHODS, COORDINATES, range(5)):
        yield sketch(method, coordinates)


_X = ((1, 4, 4, 2),)
OPERATORS = [
    Operator(
        reference=resampling.resize,
        bound=_bound,
        output_shape=resampling.output_shape,
        attributes={
            "size": optional(parse_ints(2, minimum=1)),
            "scale": optional(_parse_scale),
            "method": Choice(*METHODS),
            "coordinates": Choice(*COORDINATES),
            "rounding": Choice(*ROUNDINGS),
            "layout": Choice(*common.LAYOUTS[2]),
        },
        check=_check,
        invalid=(
            Invalid("one of size and scale", _X),
            Invalid("one of size and scale", _X, {"size": (2, 2), "scale": (2, 2)}),
            Invalid("size", _X, {"size": (0, 2)}),
            Invalid("scale", _X, {"scale": (-1, 2)}),
            Invalid("leaves no cells", _X, {"scale": (0.2, 1)}),
            Invalid("Did you mean 'bilinear'", _X, {"size": (2, 2), "method": "linear"}),
            Invalid("x must have the axes", ((4, 4),), {"size": (2, 2)}),
        ),
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=_FILLS,
        terms=lambda shapes, attrs: 4 if attrs["method"] == "bilinear" else 1,
        growth=lambda shapes, attrs: (windows.growth(attrs, strides=(0, 0)),),
        split=blocks.across_planes,
    )
]

"""Resizing of images."""

import math
from dataclasses import replace
from numbers import Real

import numpy as np

from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.interpolation import BLENDING_ROUNDINGS, enclose_bilinear, enclose_nearest
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.operands import operand
from jaxval.cases.sizes import HUGE
from jaxval.cases.space import Point, Rule, Space, among, each, one, only_with
from jaxval.catalog import blocks, common, windows
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import AttrValue, Choice, optional, parse_ints
from jaxval.core.call import Call, Shape
from jaxval.core.errors import require
from jaxval.core.quantized import QArray
from jaxval.reference import resampling

METHODS = ("bilinear", "nearest")
COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
ROUNDINGS = tuple(resampling.ROUNDINGS)
_FILLS = FillsByType(
    ("normal", "offset", "sparse", "nan", "infinite", "large", "tiny", "subnormal", "limits"),
    ("uniform", "same", "narrow", "ties", "saturating", "high", "shifted", "coarse", "customary"),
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


def _scale(point: Point) -> tuple[float, ...] | None:
    """Rounded up to a short binary fraction, so that float32 finds the same output size."""
    if point["size"]:
        return None
    return tuple(math.ceil(1024 * length / cells) / 1024 for cells, length in zip(*point["ratio"]))


def _times(*ratios: float, plus: float = 0) -> Rule:
    """Gives the sides of the input, and those to resize to. Only a scale can give a fraction."""

    def rule(point: Point) -> tuple[Shape, tuple[float, ...]]:
        cells = point["height"], point["width"]
        return cells, tuple(math.ceil(size * ratio) + plus for size, ratio in zip(cells, ratios))

    return rule


def _shrunk(*factors: int) -> Rule:
    return lambda point: _times(*factors)(point)[::-1]


def _shapes(point: Point) -> Shapes:
    sizes = {"N": point["batch"], "C": point["channels"], **dict(zip("HW", point["ratio"][0]))}
    return (common.shape_in(point["layout"], sizes),)


_SPACE = Space(
    _shapes,
    {
        **windows.image(),
        # A float32 coordinate cannot tell the cells of a longer row apart.
        "width": tuple(each for each in windows.image()["width"] if each is not HUGE),
        "ratio": (
            each("up and down", _times(2.5, 0.6), _times(0.4, 1.7, plus=0.5)),
            # Steps that are powers of two land on ties, and leave no doubt about where they fall.
            one(_times(2, 2), "2"),
            each("1/2 to 1/4", _shrunk(2, 2), _shrunk(4, 4), _shrunk(3, 3), _shrunk(4, 2)),
            each("3 to 8", _times(4, 4), _times(3, 3), _times(8, 4), _times(2, 2, plus=-1)),
            each(
                "the same size or area",
                *(_times(1, 1), _times(1, 2), _times(0.6, 1)),
                lambda point: (_times(1, 2)(point)[1], _times(2, 1)(point)[1]),
            ),
            among("up", _times(1.5, 1.5), _times(1.2, 2.3, plus=0.5)),
            among("down", _times(0.7, 0.3), _times(0.3, 0.8, plus=0.25)),
            each("to one cell", _times(1e-9, 1.5), _times(0.7, 1e-9)),
            one(_times(0, 0, plus=259), "to 259"),
        ),
        "size": (one(lambda point: tuple(map(int, point["ratio"][1])), "given"), None),
        "scale": (one(_scale, "given if size is not"),),
        "method": METHODS,
        "coordinates": COORDINATES,
        "rounding": (ROUNDINGS[0], *only_with("method", "nearest", *ROUNDINGS[1:])),
        **common.MIXED_PRECISION,
    },
    ("ratio", "method", "coordinates", "rounding", "size", "layout"),
    windows.TYPICAL,
    layers=[{"ratio": "2", "method": method} for method in ("nearest", "bilinear")],
)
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
        space=_SPACE,
        fills=_FILLS,
        terms=lambda shapes, attrs: 4 if attrs["method"] == "bilinear" else 1,
        growth=lambda shapes, attrs: (windows.growth(attrs, strides=(0, 0)),),
        split=blocks.across_planes,
    )
]

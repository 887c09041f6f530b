"""Softmax, and attention, which weights values by it."""

import functools
import math

import numpy as np

from jaxval.cases import float_fills, row_fills
from jaxval.cases.generate import Request
from jaxval.cases.sizes import BESIDE, EMPTY, FEW, LONG, ONE, PAST_A_TILE, SMALL, TILES, VECTORS
from jaxval.cases.space import ABSENT, FLAG, Point, Space, among, each, equal_to, one
from jaxval.catalog import axes, blocks, common, formulas
from jaxval.catalog.common import Reference
from jaxval.catalog.record import Attrs, FillsByType, Invalid, Operator, Shapes
from jaxval.core.attributes import Choice, optional, parse_flag, parse_int, parse_positive
from jaxval.core.dtypes import FLOATS
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor
from jaxval.reference import weighting

LAYOUTS = ("BHSD", "BSHD")
_SOFTMAX_FACTORS = {"scale": (1.0, each("another", 0.3, 2.0, 0.125)), **common.MIXED_PRECISION}
_SOFTMAX_FILLS = (
    "normal",
    "peaks",
    "deep",
    "raised",
    "masked",
    "flat",
    "wide",
    "nan",
    "distant",
    "abyss",
)
_ATTENTION_FILLS = FillsByType(
    (
        "normal",
        "peaks",
        "flat",
        "deep",
        "raised",
        "sparse",
        "rising",
        "large_scores",
        "nan",
        "abyss",
        "towering",
    )
)
_FLOAT_MASK = "float_mask"
_VALID = ((1, 2, 3, 4),) * 3


def _scores(request: Request) -> tuple[HostTensor, ...]:
    """The fills that are not made for scores are brought to their spread."""
    if request.fill in ("normal", "nan"):
        return (float_fills.floats(request.fill, request.draw, row_fills.SCORE_SPREAD),)
    return axes.inputs(request)


def _softmax_operator(reference: Reference, formula: formulas.Formula) -> Operator:
    return axes.along_rows(
        reference=reference,
        space=axes.along_an_axis(_SOFTMAX_FACTORS),
        bound=functools.partial(formulas.formula_bound, formula),
        attributes={"axis": parse_int(), "scale": parse_positive},
        invalid=(*axes.INVALID_AXIS, Invalid("scale", ((2, 3),), {"scale": 0})),
        fills=FillsByType(_SOFTMAX_FILLS, axes.ROW_CODE_FILLS),
        inputs=_scores,
    )


def _check(shapes: Shapes, attrs: Attrs) -> None:
    layout = attrs["layout"]
    for name, shape in zip("qkv", shapes):
        common.require_rank(name, shape, layout)
    q, k, v = (dict(zip(layout, shape)) for shape in shapes[:3])
    require(
        all(q[axis] == k[axis] for axis in "BD") and q["D"] != 0,
        f"k must have the batch and the depth of q, which is not zero: got {shapes[:2]}",
    )
    require(shapes[1][:3] == shapes[2][:3], f"v may differ from k only in depth, got {shapes[1:3]}")
    require(v["H"] != 0, f"k must have a head, got shape {shapes[1]}")
    common.require_divisible(f"the {k['H']} heads of k", k["H"], "those of q", q["H"])
    scores = (q["B"], q["H"], q["S"], k["S"])
    for mask in shapes[3:]:
        fits = len(mask) <= 4 and all(m in (1, s) for m, s in zip(mask[::-1], scores[::-1]))
        require(fits, f"mask of shape {mask} must broadcast to the scores, {scores}")


def _shapes(point: Point) -> Shapes:
    """A `mask` spells its axes, with 1 for one that it broadcasts along."""
    size = {"B": point["batch"], "G": point["heads"], "Q": point["queries"], "K": point["keys"]}
    size |= {"H": point["heads"] * point["sharing"], "D": point["depth"], "E": point["values"]}
    tensors = (dict(zip("BHSD", common.shape_in(axes, size))) for axes in ("BHQD", "BGKD", "BGKE"))
    shapes = tuple(common.shape_in(point["layout"], each) for each in tensors)
    if point["mask"] and point["mask_dtype"]:
        return *shapes, common.shape_in(point["mask"], size | {"1": 1})
    return shapes


_SEQUENCE = (SMALL, ONE, VECTORS, TILES, BESIDE, PAST_A_TILE)
_AS_KEYS, _TWO_TILES = equal_to("keys"), one(130)
_ATTENTION_SPACE = Space(
    _shapes,
    {
        "keys": (*_SEQUENCE, _TWO_TILES, LONG),
        "queries": (*_SEQUENCE, _AS_KEYS),
        "depth": (
            *(among("4 to 16", 8, 16, 4), among("odd", 5, 33, 3, 261), 32, 64, 80, 96, 128, 256),
        ),
        "values": (equal_to("depth"), among("another depth", 3, 24, 64)),
        "batch": (FEW, ONE, PAST_A_TILE, EMPTY),
        "heads": (FEW, ONE, among("8 to 32", 8, 12, 32)),
        "sharing": (1, among("2 to 8", 2, 4, 3, 8)),
        "mask": (ABSENT, "BHQK", "B11K", among("shared", "B1QK", "QK", "1HQK", "11QK")),
        "mask_dtype": ("bool", one("float", variant=_FLOAT_MASK)),
        "causal": FLAG,
        "scale": (None, each("given", 0.6, 0.125)),
        "softcap": (None, each("given", 2.0, 30.0)),
        "layout": LAYOUTS,
        **common.MIXED_PRECISION,
    },
    ("queries", "keys", "causal", "sharing", "mask_dtype", "softcap"),
    typical={"queries": _AS_KEYS, "keys": _TWO_TILES, "heads": ONE, "batch": ONE},
    layers=(
        {"causal": "True", "depth": "128"},
        {"queries": "1", "depth": "128", "sharing": "2 to 8"},
        {"mask": "BHQK", "mask_dtype": "float", "depth": "64"},
    ),
)


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    attrs, layout = request.attrs, request.attrs["layout"]
    shapes = [common.shape_in("BHSD", dict(zip(layout, s))) for s in request.shapes[:3]]
    scale = weighting.score_scale(attrs["scale"], shapes[0])
    is_towering = request.fill == "towering"
    tensors = row_fills.attended(
        "normal" if is_towering else request.fill, request.draw, shapes, scale
    )
    masks = [row_fills.visibility(draw, attrs["causal"]) for draw in request.draws[3:]]
    # In half precision, a towering score would overflow before it is masked.
    if is_towering and attrs["mixed_precision"] and tensors[1].size:
        queries, keys = shapes[0][2], shapes[1][2]
        if not attrs["causal"]:  # the run of hidden keys goes to the end
            masks = [np.flip(seen, -1).copy() for seen in masks]
        sees_last = np.arange(queries) >= (keys - 1 if attrs["causal"] else 0)
        row_fills.raise_hidden(
            tensors[0], tensors[1], sees_last & (masks[0][..., -1] if masks else True)
        )
    if _FLOAT_MASK in request.variants:
        if not is_towering and request.draw.rng.random() < 1 / 3:  # a bias, which hides no key
            masks = list(map(np.ones_like, masks))
        masks = [row_fills.additive(seen, request.draw) for seen in masks]
    laid_out = (np.moveaxis(x, 1, layout.index("H")) for x in tensors)
    return tuple(map(np.ascontiguousarray, (*laid_out, *masks)))


def _more_work(shapes: Shapes, attrs: Attrs) -> float:
    """Each head of q gets a copy of its keys and values, and each score takes several steps."""
    q, k = (dict(zip(attrs["layout"], shape)) for shape in shapes[:2])
    return 2 * q["B"] * q["H"] * k["S"] * (q["S"] + q["D"])


def _growth(shapes: Shapes, attrs: Attrs) -> Shapes:
    """The batch grows, and the sequences where no mask is tied to them."""
    grown = "B" if shapes[3:] else "BS"
    steps = tuple(int(axis in grown) for axis in attrs["layout"])
    masks = (tuple(int(len(s) - i == 4 and n > 1) for i, n in enumerate(s)) for s in shapes[3:])
    return steps, steps, steps, *masks


OPERATORS = [
    _softmax_operator(weighting.softmax, formulas.softmax),
    _softmax_operator(weighting.log_softmax, formulas.log_softmax),
    Operator(
        reference=weighting.attention,
        bound=formulas.attention_bound,
        output_shape=weighting.attention_shape,
        dtypes=FLOATS,
        input_dtypes=lambda dtype: {3: "bool"},
        other_dtypes=lambda dtype: {3: dtype},
        attributes={
            "causal": parse_flag,
            "scale": optional(parse_positive),
            "softcap": optional(parse_positive),
            "layout": Choice(*LAYOUTS),
        },
        check=_check,
        invalid=(
            Invalid("heads", ((1, 3, 3, 4), *_VALID[1:])),
            Invalid("depth of q", ((1, 2, 3, 5), *_VALID[1:])),
            Invalid("v may differ", (*_VALID[1:], (1, 2, 5, 4))),
            Invalid("mask", (*_VALID, (3, 2))),
            Invalid("scale", _VALID, {"scale": math.inf}),
        ),
        space=_ATTENTION_SPACE,
        fills=_ATTENTION_FILLS,
        inputs=_inputs,
        terms=lambda shapes, attrs: shapes[1][attrs["layout"].index("S")],
        more_work=_more_work,
        growth=_growth,
        split=functools.partial(blocks.elementwise, whole=3),
    ),
]

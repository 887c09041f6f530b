"""Softmax, and attention, which weights values by it."""

import functools
import math
from collections.abc import Iterator
from random import Random

import numpy as np

from jaxval.cases import float_fills, row_fills
from jaxval.cases.generate import Request
from jaxval.catalog import axes, blocks, common, formulas
from jaxval.catalog.common import Dimensions, Reference
from jaxval.catalog.record import Arranged, Attrs, FillsByType, Invalid, Operator, Shapes, Sketch
from jaxval.core.attributes import Choice, optional, parse_flag, parse_int, parse_positive
from jaxval.core.dtypes import FLOATS
from jaxval.core.errors import require
from jaxval.core.quantized import HostTensor
from jaxval.reference import weighting

LAYOUTS = ("BHSD", "BSHD")
_SOFTMAX_OPTIONS = axes.among_defaults({"mixed_precision": False}, {"scale": 0.3}, {"scale": 2.0})
_SOFTMAX_FILLS = ("normal", "peaks", "deep", "raised", "masked", "flat", "wide", "nan", "distant")
_ATTENTION_FILLS = FillsByType(
    ("normal", "peaks", "flat", "deep", "raised", "sparse", "rising", "large_scores", "nan")
)
_VALID = ((1, 2, 3, 4),) * 3


def _scores(request: Request) -> tuple[HostTensor, ...]:
    """The fills that are not made for scores are brought to their spread."""
    if request.fill in ("normal", "nan"):
        return (float_fills.floats(request.fill, request.draw, row_fills.SCORE_SPREAD),)
    return axes.inputs(request)


def _softmax_operator(reference: Reference, formula: formulas.Formula) -> Operator:
    return axes.along_rows(_SOFTMAX_OPTIONS, [{}, {"scale": 0.125}])(
        reference=reference,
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


def _sketch(sizes: tuple[int, ...], mask: str = "", **attrs: object) -> Sketch:
    """`sizes` are the batch, the heads of k, how many of q share each, queries, keys and depths.

    `mask` spells the axes of a mask, with 1 for one that it broadcasts along.
    """
    return Sketch((dict(zip("BGRQKDE", sizes)), mask), attrs, "" if all(sizes) else "empty")


def _sketches() -> Iterator[Sketch]:
    yield _sketch((2, 2, 1, 5, 5, 8, 8))
    yield _sketch((2, 3, 1, 7, 7, 4, 4), causal=True, layout="BSHD")
    yield _sketch((2, 2, 3, 4, 9, 8, 8), "B1QK", scale=0.6)
    yield _sketch((1, 3, 2, 6, 6, 5, 3), "BHQK", causal=True)
    yield _sketch((2, 1, 4, 3, 8, 16, 16), "QK", causal=True, layout="BSHD")
    yield _sketch((3, 2, 2, 9, 4, 8, 8), "B11K", softcap=2.0, layout="BSHD")
    yield _sketch((1, 2, 1, 32, 32, 64, 64), causal=True)
    yield _sketch((1, 1, 1, 259, 259, 8, 8), causal=True)
    yield _sketch((1, 1, 2, 5, 263, 16, 16), "11QK")
    yield _sketch((1, 1, 1, 2, 8195, 16, 16))
    yield _sketch((1, 1, 1, 3, 5, 261, 261), scale=0.125)
    yield _sketch((1, 2, 1, 4, 6, 4, 4), mixed_precision=False)
    yield _sketch((0, 2, 1, 3, 3, 4, 4))


def _variations(random: Random) -> Iterator[Sketch]:
    for long in (*"BGRQKD" * 2, *"QK" * 2, *[""] * 8):
        sizes = {name: random.randint(1, 2) for name in "BGR"}
        sizes |= {name: random.randint(2, 9) for name in "QKD"}
        if long:
            sizes[long] = random.choice(common.AROUND_TILES + common.PAST_A_TILE[:4] * 2)
        yield _sketch(
            (*sizes.values(), sizes["D"]),
            random.choice(("", "", "BHQK", "B1QK", "1HQK", "B11K")),
            causal=random.random() < 0.5,
            scale=random.choice((None, None, 0.25)),
            softcap=random.choice((None, None, None, 30.0)),
            layout=random.choice(LAYOUTS),
        )


def _arrange(sizes: tuple[Dimensions, str], attrs: Attrs, fixed: frozenset[str]) -> Arranged:
    size, mask = sizes
    size = size | {"H": size["G"] * size["R"], "1": 1}
    layouts = ("BHQD", "BGKD", "BGKE")
    tensors = [dict(zip("BHSD", common.shape_in(names, size))) for names in layouts]
    shapes = tuple(common.shape_in(attrs["layout"], each) for each in tensors)
    if not mask and "mask" in fixed:
        mask = "BHQK"
    return (*shapes, common.shape_in(mask, size)) if mask else shapes, attrs


def _inputs(request: Request) -> tuple[HostTensor, ...]:
    layout = request.attrs["layout"]
    shapes = [common.shape_in("BHSD", dict(zip(layout, s))) for s in request.shapes[:3]]
    scale = weighting.score_scale(request.attrs["scale"], shapes[0])
    tensors = row_fills.attended(request.fill, request.draw, shapes, scale)
    masks = [row_fills.visibility(draw, request.attrs["causal"]) for draw in request.draws[3:]]
    return *(np.ascontiguousarray(np.moveaxis(x, 1, layout.index("H"))) for x in tensors), *masks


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
        sketches=_sketches,
        variations=_variations,
        arrange=_arrange,
        fills=_ATTENTION_FILLS,
        inputs=_inputs,
        terms=lambda shapes, attrs: shapes[1][attrs["layout"].index("S")],
        growth=_growth,
        split=functools.partial(blocks.elementwise, whole=3),
    ),
]

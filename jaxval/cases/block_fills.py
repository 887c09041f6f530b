"""Fills that know where the blocks lie: for a quantizer, and for products of its results."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxval.cases.draw import Draw, Request
from jaxval.cases.float_fills import floats, nudged, real_values
from jaxval.cases.registry import FillRule, declare
from jaxval.core.block_formats import BlockFormat, block_format, operand_formats, scale_shape
from jaxval.core.dtypes import float_format
from jaxval.reference.block_scaling import quantize_blocks
from jaxval.reference.narrow import magnitudes
from jaxval.reference.quantization import of_each_element

# The product of two such scales, or of one with a sum of codes, is still a normal float32.
_FARTHEST_EXPONENT = 60

declare(
    FillRule("uneven_blocks", "normal values, of another size in each block"),
    FillRule("zero_blocks", "blocks of zeros among the others"),
    FillRule("block_ties", "values halfway between two elements of a block, and their neighbours"),
    FillRule("block_edges", "blocks whose largest value is at or beside a step of the scale"),
    FillRule("exact_blocks", "whole codes under uneven powers of two, so that sums are exact"),
    FillRule("every_code", "codes of every value, times an operand that is mostly zeros"),
    FillRule("distant_scales", "scales far from 1, which those of the other operand undo"),
)


def quantizer_inputs(request: Request) -> tuple[np.ndarray]:
    attrs, draw = request.attrs, request.draw
    if request.fill not in _FOR_A_QUANTIZER:
        return (floats(request.fill, draw),)
    real = _FOR_A_QUANTIZER[request.fill](draw, block_format(attrs["format"]), attrs["axis"])
    with np.errstate(over="ignore"):
        return ((real * (attrs["tensor_scale"] or 1)).astype(draw.type.storage),)


def _by_block(
    draw: Draw, format: BlockFormat, axis: int, form: Callable[[Draw], np.ndarray]
) -> np.ndarray:
    """One value of `form` for all the elements of each block."""
    block = format.block(draw.shape, axis)
    each = form(replace(draw, shape=scale_shape(draw.shape, block)))
    return of_each_element(each, block, draw.shape)


def _powers(draw: Draw, low: int, high: int) -> np.ndarray:
    return np.exp2(draw.rng.integers(low, high + 1, draw.shape))


def _led_by(largest: np.ndarray, others: np.ndarray, format: BlockFormat, axis: int) -> np.ndarray:
    """`others`, with `largest` at the start of each block."""
    starts = np.indices(others.shape, sparse=True)[axis] % format.length == 0
    return np.where(starts, np.copysign(largest, others), others)


def _uneven(draw: Draw, format: BlockFormat, axis: int) -> np.ndarray:
    return draw.normal() * _by_block(draw, format, axis, lambda each: each.binades(-3, 8))


def _with_zeros(draw: Draw, format: BlockFormat, axis: int) -> np.ndarray:
    return draw.normal() * _by_block(draw, format, axis, lambda each: each.signs() > 0)


def _ties(draw: Draw, format: BlockFormat, axis: int) -> np.ndarray:
    """The top element leads each block, so that every rule gives the same power of two."""
    sizes = magnitudes(format.element)[:-1]
    halfway = draw.rng.choice((sizes[:-1] + sizes[1:]) / 2, draw.shape) * draw.signs()
    scale = _by_block(draw, format, axis, lambda each: _powers(each, -4, 0))
    return _led_by(sizes[-1], nudged(draw, halfway), format, axis) * scale


def _edges(draw: Draw, format: BlockFormat, axis: int) -> np.ndarray:
    """`floor` steps at a power of two, and saturates below it. `rceil` steps at the top element."""

    def edge(each: Draw) -> np.ndarray:
        mantissa = each.rng.choice([1, 2 * math.frexp(format.elements.max)[0], 1.97], each.shape)
        return nudged(each, mantissa) * _powers(each, -8, 13)

    return _led_by(np.ones(()), draw.uniform(-1, 1), format, axis) * _by_block(
        draw, format, axis, edge
    )


_FOR_A_QUANTIZER = {
    "uneven_blocks": _uneven,
    "zero_blocks": _with_zeros,
    "block_ties": _ties,
    "block_edges": _edges,
}


def scaled_inputs(request: Request) -> tuple[np.ndarray, ...]:
    """The elements of both operands, and then the scales of both."""
    fill, formats = request.fill, operand_formats(request.attrs["format"])
    draws = [replace(each, dtype="float32", factors=2) for each in request.draws]
    reach = min(int(math.log2(float_format(formats[0].scale).max)) - 2, _FARTHEST_EXPONENT)
    distances = _powers(replace(draws[2], shape=draws[2].shape[-1:]), -reach, reach)

    def operand(side: int) -> tuple[np.ndarray, np.ndarray]:
        draw, blocks, format = draws[side], draws[side + 2], formats[side]
        if fill in ("exact_blocks", "distant_scales"):
            distance = distances ** (1 - 2 * side) if fill == "distant_scales" else 1
            return real_values("integers", draw), _powers(blocks, -1, 1) * distance
        if fill == "every_code":
            codes = draw.rng.choice(magnitudes(format.element)[:-1], draw.shape) * draw.signs()
            codes = codes * (real_values("sparse", draw) != 0) if side else codes
            return codes, np.abs(blocks.binades(0, 3)) / format.elements.max
        if fill == "zero_blocks":
            real = _with_zeros(draw, format, -1)
        else:
            real = real_values("normal" if side and fill != "positive" else fill, draw)
            real = real * np.abs(_by_block(draw, format, -1, lambda each: each.binades(-2, 1)))
        quantized = quantize_blocks(real.astype(np.float32), format=format.name)
        return quantized.values, quantized.qinfo.scale

    codes, scales = zip(operand(0), operand(1))
    return *(x.astype(formats[0].element) for x in codes), *(
        x.astype(formats[0].scale) for x in scales
    )


def weight_only_inputs(request: Request) -> tuple[np.ndarray, ...]:
    """The activations, random bytes of codes, their scales, and any zero points."""
    fill, (x, w, groups, *zero_points) = request.fill, request.draws
    levels = 2 ** request.attrs["bits"]
    of_x = {"exact_blocks": "integers", "every_code": "sparse", "zero_blocks": "normal"}
    # Sums stay near 1, where every half type has room.
    typical = 2.0 ** -min(round(math.log2(levels * math.sqrt(x.terms) / 4)), 10)
    scale = typical * (_powers(groups, -1, 1) if fill == "exact_blocks" else groups.binades(-1, 2))
    scale = scale if fill == "every_code" else np.abs(scale)
    if fill == "zero_blocks":
        scale = scale * (groups.signs() > 0)
    return (
        floats(of_x.get(fill, fill), replace(x, factors=2)),
        w.rng.integers(0, 256, w.shape, np.uint8),
        scale.astype(x.type.storage),
        *(each.rng.integers(0, levels, each.shape, np.uint8) for each in zero_points),
    )

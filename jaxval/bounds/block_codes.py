"""What a right kernel may store for a block. docs/block-formats.md has the derivations."""

import math

import numpy as np

from jaxval.bounds.budgets import evaluation_error, inner_share
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.grid import Array, is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.operands import flushable
from jaxval.core.block_formats import BlockFormat
from jaxval.core.dtypes import FLOAT32, ElementType, element_type, float_format
from jaxval.core.quantized import BlockInfo, QArray
from jaxval.reference.block_scaling import largest_of_blocks, power_scales, quantize_blocks
from jaxval.reference.narrow import nearest
from jaxval.reference.quantization import block_affine, of_each_element

Interval = tuple[Array, Array]
_DIVISION = inner_share("div")
# So as not to divide by zero, a kernel may count a block's largest magnitude as at least this.
_LEAST_MAGNITUDE = 1e-4


def enclose_blocks(
    x: np.ndarray,
    format: BlockFormat,
    axis: int,
    rule: str,
    tensor_scale: float | None,
    model: Model,
) -> tuple[Enclosure, Enclosure]:
    """The elements and the scales."""
    ours = quantize_blocks(x, format=format.name, axis=axis, rule=rule, tensor_scale=tensor_scale)
    real, block = x.astype(np.float64), format.block(x.shape, axis)
    largest, scale = largest_of_blocks(real, block), ours.qinfo.scale.astype(np.float64)
    outer, codes = tensor_scale or 1.0, element_type(format.element)

    def spread(part: Array) -> Array:
        return of_each_element(part, block, x.shape)

    def elements(low: Array, high: Array) -> Interval:
        # A float32 scale is itself inexact, so that no quotient is sure to be a tie.
        is_exact = (low == high) & is_power_of_two(low) & is_power_of_two(outer)
        slack = spread(np.where(is_exact, 0.0, 3 * _DIVISION))
        inner, far = real / spread(high * outer), np.where(real, real / spread(low * outer), 0.0)
        least = np.where(spread(low) == 0, 0.0, inner * (1 - slack))
        return _rounded((least, far * (1 + slack)), codes)

    usual, small = _scales(largest, scale, format, rule, outer, model)
    values = Enclosure(ours.values.astype(np.float64), *elements(*usual))
    if (is_small := (small[0] < usual[0]) | (small[1] > usual[1])).any():
        values = values.also(*elements(*small), spread(is_small))
    values = _or_flushed(values, real, model)
    values = values.also(-np.inf, np.inf, is_open := spread(~np.isfinite(largest)))
    least = np.where(format.has_rules & (small[0] == 0), scale, small[0])
    scales = Enclosure(scale, *usual).also(least, small[1], is_small)
    scales = scales.also(0.0, float_format(format.scale).max, largest == 0)
    scales = scales.also(scale, np.inf, np.isinf(largest)).also_nan(np.isinf(largest))
    return values.also_nan(is_open), scales


def _scales(
    largest: Array, scale: Array, format: BlockFormat, rule: str, outer: float, model: Model
) -> tuple[Interval, Interval]:
    """Those that rounding explains, and those that a kernel may take for a very small block."""
    top = format.elements.max
    if format.has_rules:
        # A float32 logarithm that is nearly whole may come out whole.
        logarithm = np.log2(largest / top if rule == "rceil" else largest)
        share = np.minimum(math.log(2) * evaluation_error("log2", logarithm) + _DIVISION, 2.0**-12)
        moved = largest * (1 - share if rule == "rceil" else 1 + share)
        other = power_scales(moved, top, rule, format.scale)
        low, high = np.minimum(scale, other), np.maximum(scale, other)
        is_lost = (low < FLOAT32.tiny) & model.flushes(FLOAT32)
        return (low, high), (np.where(is_lost, 0.0, low), np.where(is_lost, FLOAT32.tiny, high))
    low, high = (largest / top / outer * (1 + sign * 2 * _DIVISION) for sign in (-1, 1))
    tiny = float_format(format.scale).tiny
    if format.takes_tensor_scale:
        low, high = (nearest(end, format.scale).astype(np.float64) for end in (low, high))
        floor = tiny
    else:
        low, floor = np.where(low < tiny, 0.0, low), _LEAST_MAGNITUDE / top * (1 + 2 * _DIVISION)
    return (np.maximum(low, tiny), np.maximum(high, tiny)), (low, np.maximum(high, floor))


def enclose_codes(x: np.ndarray, ours: QArray, model: Model) -> Enclosure:
    """For scales that are given, in units of codes. `ours` holds the reference's."""
    assert isinstance(ours.qinfo, BlockInfo)
    real, codes = x.astype(np.float64), element_type(ours.values.dtype)
    scale, zero_point = block_affine(ours.qinfo, x.shape)
    steps = real / scale
    is_exact = is_power_of_two(np.abs(scale)) & is_power_of_two(ours.qinfo.tensor_scale or 1.0)
    slack = np.where(is_exact, 0.0, 2 * _DIVISION)
    ends = (steps * (1 + sign * slack) for sign in (-1, 1))
    if codes.is_float:
        # Where a zero point is added, that rounds too.
        low, high = ((end + zero_point).astype(np.float32) for end in ends)
    else:
        low, high = (np.rint(end) + np.rint(zero_point) for end in ends)
    found = Enclosure(ours.values.astype(np.float64), *_rounded((low, high), codes))
    found = _or_flushed(found, real, model, np.clip(zero_point, codes.lowest, codes.highest))
    is_open = np.isnan(steps) & (not codes.format or not codes.format.has_nan)
    is_open = is_open | (model.flushes(FLOAT32) & (np.abs(scale) < FLOAT32.tiny))
    return found.also(-np.inf, np.inf, is_open)


def _rounded(ends: Interval, codes: ElementType) -> Interval:
    if codes.is_float:
        first, second = (nearest(end, codes.name).astype(np.float64) for end in ends)
    else:
        first, second = (np.clip(end, codes.lowest, codes.highest) for end in ends)
    return np.minimum(first, second), np.maximum(first, second)


def _or_flushed(codes: Enclosure, real: Array, model: Model, zero: Array = 0.0) -> Enclosure:
    flushed = flushable(real, model)
    return codes.also(zero, zero, flushed is not None and flushed)

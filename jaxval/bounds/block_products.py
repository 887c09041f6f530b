"""Values under a scale for each block, and their products. See docs/block-formats.md."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.budgets import STEPS, roundings
from jaxval.bounds.enclosure import Drawn, Enclosure, around
from jaxval.bounds.grid import Array, is_power_of_two, ulp
from jaxval.bounds.model import Model
from jaxval.bounds.noise import Noise
from jaxval.bounds.operands import Ball, narrowed, operand, radius_of
from jaxval.bounds.sums import Combine, common_quantum, enclose_sum, terms_of
from jaxval.core.dtypes import FLOAT32, FORMATS, FloatFormat
from jaxval.core.quantized import BlockInfo, HostTensor, QArray, dtype_of, type_of
from jaxval.reference.quantization import block_affine

# Two scales above this have a normal product, as has one with any sum of products of codes.
_SAFE_SCALE = 2.0**-63


class Factor(NamedTuple):
    """An operand, as scale * code - offset."""

    ball: Ball
    codes: Array
    scale: Array = 1.0
    offset: Array = 0.0
    has_inexact_scale: bool = False
    """Whether a kernel may apply it in two parts, whose product it then never rounds."""
    has_integer_codes: bool = False

    @property
    def reach(self) -> Array:
        """What a kernel adds up, if it takes the zero points off afterwards."""
        return np.abs(self.ball.value + self.offset) + np.abs(self.offset)

    @property
    def quantum(self) -> float:
        """A power of two that divides every scaled code and every offset."""
        both = (np.nan_to_num(np.abs(x), posinf=0) for x in (self.ball.value, self.offset))
        return 0.0 if self.has_inexact_scale else min(map(common_quantum, both))


def enclose_block_values(x: QArray, to: str, model: Model) -> Enclosure:
    """A dequantization in float32. It is exact, unless there is an offset or a tensor scale."""
    found = _factor(x, FLOAT32, Model(model.subnormals))
    may_round = (found.offset != 0) | found.has_inexact_scale
    share = roundings("dequantization") if to == FLOAT32.name else roundings("block scaling")
    error = np.where(may_round | (to != FLOAT32.name), share * found.reach, 0.0)
    radius = radius_of(found.ball)
    return around(found.ball.value, error + np.where(np.isinf(radius), 0.0, radius))


def enclose_block_products(
    inputs: tuple[HostTensor, ...],
    combine: Combine,
    count: int,
    accumulator: FloatFormat,
    stored: FloatFormat,
    model: Model,
    alpha: float = 1.0,
) -> Enclosure:
    """`alpha * combine(a, b)`, with `count` products each. `b` has blocks, and `a` may."""
    held = FORMATS.get(dtype_of(inputs[0]), FLOAT32)
    factors = a, b = [_factor(x, held, model) for x in inputs]

    def scaled(*arrays: Array) -> Array:
        return combine(*arrays) * abs(alpha)

    total = combine(a.ball.value, b.ball.value) * alpha
    terms = terms_of(scaled, [Ball(x.reach, x.ball.radius) for x in factors], count)
    has_offsets = any(np.any(x.offset) for x in factors)
    is_exact = terms.quantum and is_power_of_two(abs(alpha))
    # An addition is allowed two roundings, so the scales count as so many more terms.
    more = STEPS["block scaling"].amount / STEPS["addition"].amount + has_offsets
    terms = terms._replace(
        count=np.where(terms.count, terms.count + more, 0),
        quantum=a.quantum * b.quantum * abs(alpha) if is_exact else 0.0,
    )
    found = enclose_sum(total, terms, accumulator, model, _underflow(a, b, scaled, model))
    if not np.isfinite(total).all():
        found = _with_any_infinity(found, a, b, combine)

    def drawn(seed: int) -> Drawn | None:
        if not all(np.isfinite(x.ball.value + radius_of(x.ball)).all() for x in factors):
            return None
        noise = Noise(seed)
        left, right = (noise.moved(Drawn(x.ball.value), _spread(x)) for x in factors)
        sums = noise.summed(combine, [left, right], count, accumulator, stored, model)
        for x, y in ((a.ball.value, b.offset), (a.offset, b.ball.value), (a.offset, b.offset)):
            if np.any(x) and np.any(y):
                # The offsets are summed twice: within the codes, and to be taken off.
                whole = (Drawn(np.broadcast_to(z, t.shape)) for z, t in zip((x, y), inputs))
                part = noise.summed(combine, list(whole), count, accumulator, accumulator, model)
                errors = Drawn(0.0, list(math.sqrt(2) * part.errors))
                sums = Drawn.combined(np.add, [sums, errors])
        return sums.map(lambda each: each * alpha)

    return replace(found, drawn=drawn)


def _factor(x: HostTensor, held: FloatFormat, model: Model) -> Factor:
    """`held` is the format to which a kernel may dequantize."""
    if not (isinstance(x, QArray) and isinstance(x.qinfo, BlockInfo)):
        ball = operand(x, model)
        return Factor(ball, ball.value)
    scale, zero_point = block_affine(x.qinfo, x.shape)
    codes = x.values.astype(np.float64) - zero_point
    value, offset = codes * scale, np.where(zero_point, zero_point * scale, 0.0)
    size, radius = np.abs(value), np.zeros(x.shape)
    if held != FLOAT32:
        radius = np.abs(codes) * _half_ulp(scale, held) + _half_ulp(offset, held)
        radius += np.where(radius, ulp(size + radius, held) / 2, _half_ulp(value, held))
    is_small = (size < FLOAT32.tiny) | (np.abs(scale) < FLOAT32.tiny)
    if is_small.any():
        lost = size if model.flushes(FLOAT32) else _half_ulp(value, FLOAT32)
        radius = np.where(is_small, np.maximum(radius, lost), radius)
    radius = np.where(np.isfinite(value), np.where(size > held.max, np.inf, radius), 0.0)
    ball = narrowed(Ball(value, radius if radius.any() else None), model)
    is_inexact = not is_power_of_two(x.qinfo.tensor_scale or 1.0)
    return Factor(ball, codes, scale, offset, is_inexact, type_of(x).is_integer)


def _with_any_infinity(sums: Enclosure, a: Factor, b: Factor, combine: Combine) -> Enclosure:
    """Under an infinity, to scale a sum or take an offset from it is not to do so to its terms."""
    if not any(x.has_integer_codes or np.isinf(x.scale).any() for x in (a, b)):
        return sums
    nans = (np.where(np.isnan(x.codes + x.scale), np.nan, 0.0) for x in (a, b))
    where = ~np.isfinite(sums.value) & ~np.isnan(combine(*nans))
    return sums.also(np.inf, np.inf, where).also(-np.inf, -np.inf, where).also_nan(where)


def _half_ulp(x: Array, format: FloatFormat) -> Array:
    """The most that rounding to nearest moves `x`, which is nothing if it fits."""
    spacing = ulp(x, format)
    return np.where(x / spacing % 1 > 0, spacing / 2, 0.0)


def _spread(x: Factor) -> Array:
    scaling = roundings("block scaling") / 2 * np.abs(x.ball.value)
    return (radius_of(x.ball) + scaling) / math.sqrt(3)


def _underflow(a: Factor, b: Factor, combine: Combine, model: Model) -> Array:
    """What is lost if the product of two scales underflows, or that of one with a block's sum."""
    if not any(np.any((np.abs(x.scale) < _SAFE_SCALE) & (x.codes != 0)) for x in (a, b)):
        return 0.0
    sizes = (np.where(x.codes, np.abs(x.codes) + np.abs(x.scale) + 1, 0.0) for x in (a, b))
    return model.underflow() * combine(*(np.nan_to_num(each, posinf=0) for each in sizes))

"""Sums of products plus a bias, as in a convolution or a matrix product."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxval.bounds.budgets import roundings
from jaxval.bounds.codes import REQUANTIZATION_ERROR
from jaxval.bounds.enclosure import Drawn, Enclosure, around
from jaxval.bounds.grid import Array
from jaxval.bounds.model import Model, accumulator
from jaxval.bounds.noise import Noise
from jaxval.bounds.operands import operand
from jaxval.bounds.sums import FLOAT8_ACCUMULATOR, Combine, enclose_sum, terms_of
from jaxval.core.dtypes import FLOAT32, FORMATS, FloatFormat, element_type
from jaxval.core.quantized import HostTensor, QArray, dtype_of, has_64_bit_sums
from jaxval.reference.products import over_channels
from jaxval.reference.quantization import centered


def product_accumulator(dtype: str, mixed_precision: bool, model: Model) -> FloatFormat:
    element = element_type(dtype)
    if element.is_float and element.bits <= 8:
        is_narrow = "float8-sums" in model.allow or not mixed_precision
        return FLOAT8_ACCUMULATOR if is_narrow else FLOAT32
    return accumulator(dtype, mixed_precision)


def enclose_products(
    inputs: tuple[HostTensor, ...],
    combine: Combine,
    channel_axis: int,
    count: int,
    format: FloatFormat,
    model: Model,
    extra: Array = 0.0,
) -> Enclosure:
    """`combine(x, w)` plus the bias, with `count` products each."""
    x, w, *bias = (operand(tensor, model) for tensor in inputs)
    total, terms = combine(x.value, w.value), terms_of(combine, [x, w], count)
    for vector in bias:
        spread = partial(over_channels, total=total, channel_axis=channel_axis)
        total, terms = total + spread(vector.value), terms.merged(terms_of(spread, [vector], 1))

    def drawn(seed: int) -> Drawn | None:
        if not (np.isfinite(x.value).all() and np.isfinite(w.value).all()):
            return None
        noise, stored = Noise(seed), FORMATS.get(dtype_of(inputs[0]), FLOAT32)
        operands = [noise.operand(each.value, model) for each in (x, w)]
        # Before a bias is added, the sums are held as intermediates.
        held = model.coarsened(format) if bias else stored
        sums = noise.summed(combine, operands, count, format, held, model, bool(np.any(extra)))
        if not bias:
            return sums
        offsets = noise.operand(total - sums.value, model)
        return noise.rounded(Drawn.combined(np.add, [sums, offsets]), stored, model)

    return replace(enclose_sum(total, terms, format, model, extra), drawn=drawn)


def enclose_code_products(
    inputs: tuple[HostTensor, ...], combine: Combine, channel_axis: int, filter_axis: int
) -> Enclosure:
    """The sum is an exact integer. Parts of it that float32 holds may be scaled one by one."""
    x, w, *bias = inputs
    assert isinstance(x, QArray) and isinstance(w, QArray)
    x_steps, w_steps = centered(x), centered(w, filter_axis)
    total, magnitude = combine(x_steps, w_steps), combine(np.abs(x_steps), np.abs(w_steps))
    for vector in bias:
        steps = over_channels(vector, total, channel_axis)
        total, magnitude = total + steps, magnitude + np.abs(steps)
    parts = np.maximum(np.minimum(magnitude, 2.0**FLOAT32.precision), np.abs(total))
    scale = x.qinfo.scale * over_channels(w.qinfo.scale, total, channel_axis)
    radius = REQUANTIZATION_ERROR * scale * parts
    if has_64_bit_sums(x, *bias):
        radius = radius + roundings("16-bit multiplier") * scale * np.abs(total)
    return replace(around(total * scale, radius), multiplier=scale)

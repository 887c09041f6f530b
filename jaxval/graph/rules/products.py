"""Products of matrices, and convolutions."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.grid import Array, as_array
from jaxval.bounds.operands import Ball, narrowed, radius_of
from jaxval.bounds.sums import Combine, Scaling
from jaxval.bounds.transforms import transform_error
from jaxval.core.dtypes import element_type
from jaxval.graph.blocks import BLOCK, Assembly, Index, are_on_host
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled_whole
from jaxval.graph.rules.common import Rule, at_least_float32, sum_accumulator
from jaxval.graph.rules.windows import window_view
from jaxval.graph.values import Value, between, ends, unknown
from jaxval.graph.vocabulary import Precision, Window, summed_terms


def sums_of_products(
    step: Step, context: Context, combine: Combine, a: Value, b: Value, terms: Array = None
) -> Value:
    """`terms` counts those of each sum, where some have fewer than the longest."""
    if not step.is_float:
        value = _integer_products(combine, a.value, b.value).astype(step.dtype)
        return Value(value) if a.is_exact and b.is_exact else unknown(value)
    a, b = settled_whole(a, context), settled_whole(b, context)
    format, most = sum_accumulator(step, context), summed_terms(step) if terms is None else terms
    precision, leeway = step.params.get("precision", Precision()), context.leeway(step)
    if precision.is_tf32 and not context.model.operands:
        context = replace(context, model=replace(context.model, operands="tf32"))
    scaling = leeway.scaling
    if leeway.regrouped and (scaling is None or scaling.is_exact):
        # A sum that is added to something may start from it, and is then no longer exact.
        scaling = Scaling(format)
    operands = [_operand(step, context, x) for x in (a, b)]
    ball = balls.contraction(combine, operands, most, format, context.model, scaling)
    if not (a.limits or b.limits):
        return Value(*ball, step.format)
    value = combine(a.value, b.value)
    return between(value, *ends(Value(*ball)), Value(*ball))._replace(pending=step.format)


def _integer_products(combine: Combine, a: Array, b: Array) -> Array:
    """Through float64 where that is exact, since NumPy multiplies integer matrices slowly."""
    # Products of 16-bit integers leave 21 of its 53 bits for the sum.
    wide = np.float64 if max(element_type(x.dtype).bits for x in (a, b)) <= 16 else np.int64
    return combine(a.astype(wide), b.astype(wide)).astype(np.int64)


def _operand(step: Step, context: Context, x: Value) -> Ball:
    """A lopsided interval becomes the ball around its middle."""
    ball = Ball(as_array(x.value, np.float64), x.radius)
    if x.limits:
        (low, high), is_bounded = x.limits, np.isfinite(x.radius + x.value)
        middle, radius = (low + high) / 2, (high - low) / 2
        ball = Ball(np.where(is_bounded, middle, x.value), np.where(is_bounded, radius, x.radius))
    if context.model.operands and context.leeway(step).scaling:
        # Once scaled, even an operand that the narrow format holds is rounded.
        ball = Ball(ball.value, radius_of(ball))
    return narrowed(ball, context.model)


def _dot(step: Step, context: Context, a: Value, b: Value) -> Value:
    left = a.map(functools.partial(as_matrices, step, 0))
    right = settled_whole(b, context).map(functools.partial(as_matrices, step, 1))
    (batch, rows, depth), columns = left.value.shape, right.value.shape[2]

    if not are_on_host([left, right]):
        product = sums_of_products(step, context, np.matmul, left, right)
        return product.map(lambda array: array.reshape(step.shape))
    result = Assembly((batch, rows, columns))
    for at in _blocks(batch, rows, depth, columns):
        operands = left.map(operator.itemgetter(at)), right.map(operator.itemgetter(at[0]))
        result.put(at, sums_of_products(step, context, np.matmul, *operands))
    return result.whole().map(lambda array: array.reshape(step.shape))


def contracted(step: Step, a: Array, b: Array) -> Array:
    """The value of a `dot`."""
    return (as_matrices(step, 0, a) @ as_matrices(step, 1, b)).reshape(step.shape)


def as_matrices(step: Step, position: int, x: Array) -> Array:
    """With the axes (batch, free, summed) for the first operand, and the last two swapped after."""
    batched, summed = step.params["batched"][position], step.params["contracted"][position]
    if position:
        batched = (*batched, *step.params.get("grouped", ()))
    free = [axis for axis in range(x.ndim) if axis not in (*batched, *summed)]
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batched, free, summed)]
    matrices = x.transpose(*batched, *free, *summed).reshape(sizes)
    return matrices.swapaxes(1, 2) if position else matrices


def _blocks(batch: int, rows: int, depth: int, columns: int) -> Iterator[Index]:
    """Enough rows that preparing the right operand for each block costs little."""
    height = max(BLOCK // max(depth, columns, 1), min(depth, columns), 1)
    count = max(height // max(rows, 1), 1)
    for first in range(0, max(batch, 1), count):
        for row in range(0, max(rows, 1), height):
            yield slice(first, first + count), slice(row, row + height)


def _convolution(step: Step, context: Context, x: Value, w: Value) -> Value:
    of_input, of_weights, of_result = step.params["orders"]
    x = settled_whole(x, context).map(lambda array: array.transpose(of_input))
    w = settled_whole(w, context).map(lambda array: array.transpose(of_weights))
    result = sums_of_products(step, context, functools.partial(_correlate, step), x, w)
    if context.model.algorithm and step.is_float:
        result = _transformed(step, context, result, x.value, w.value)
    result = _open_over_padding(step, result, x, w).spread(result.value.shape)
    return result.map(lambda array: array.transpose(np.argsort(of_result)))


def convolved(step: Step, x: Array, w: Array) -> Array:
    """The value of a `conv`."""
    of_input, of_weights, of_result = step.params["orders"]
    result = _correlate(step, x.transpose(of_input), w.transpose(of_weights))
    return result.transpose(np.argsort(of_result))


def _open_over_padding(step: Step, result: Value, x: Value, w: Value) -> Value:
    """A weight that is not finite may give NaN over the padding, or be skipped there."""
    is_wild = ~np.isfinite(w.value + radius_of(w.ball)).all(tuple(range(1, w.value.ndim)))
    if not is_wild.any():
        return result
    cells = _correlate(step, np.ones(x.value.shape), np.ones(w.value.shape))
    lost = (cells < summed_terms(step)) & is_wild[(..., *[None] * (w.value.ndim - 2))]
    return Value(result.value, np.where(lost, np.inf, radius_of(result.ball)), result.pending)


def _correlate(step: Step, x: Array, w: Array) -> Array:
    """From (N, C, *spatial) and (O, I, *taps) to (N, O, *spatial), a tap at a time."""
    params, taps = step.params, w.shape[2:]
    is_transposed = math.prod(params["window"].input_dilation) > 1 and params["batch_groups"] == 1
    if is_transposed and isinstance(x, np.ndarray) and isinstance(w, np.ndarray):
        return _spread(step, x, w)
    # The window does not move along the batch and the channels, which come first and last.
    still = Window((1,), (1,), ((0, 0),), (1,), (1,))
    window = Window._make((*edge, *part, *edge) for edge, part in zip(still, params["window"]))
    view = window_view(np.copy(np.moveaxis(x, 1, -1), order="C"), window, 0)
    batch, outputs, *spatial = (step.shape[axis] for axis in params["orders"][2])
    groups = params["feature_groups"] * params["batch_groups"]
    rows, depth = batch * math.prod(spatial), w.shape[1]
    total = np.zeros((groups, rows, outputs // groups), x.dtype, like=view)
    for tap in np.ndindex(*taps):
        cells = view[(..., 0, *tap, 0)]
        if params["batch_groups"] > 1:
            cells = cells.reshape(groups, rows, depth)
        else:
            cells = cells.reshape(rows, groups, depth).swapaxes(0, 1)
        weights = np.copy(w[(..., *tap)], order="C").reshape(groups, outputs // groups, depth)
        total += cells @ weights.swapaxes(1, 2)
    return np.moveaxis(total.swapaxes(0, 1).reshape(batch, *spatial, outputs), -1, 1)


def _spread(step: Step, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """As `_correlate`, but each cell goes to its outputs, so the gaps in the input cost nothing."""
    batch, outputs, *spatial = (step.shape[axis] for axis in step.params["orders"][2])
    groups, depth = step.params["feature_groups"], w.shape[1]
    cells = np.ascontiguousarray(np.moveaxis(x, 1, -1)).reshape(-1, groups, depth).swapaxes(0, 1)
    total = np.zeros((groups, batch, *spatial, outputs // groups), x.dtype)
    for tap in np.ndindex(*w.shape[2:]):
        weights = np.ascontiguousarray(w[(..., *tap)]).reshape(groups, -1, depth).swapaxes(1, 2)
        terms = (cells @ weights).reshape(groups, batch, *x.shape[2:], outputs // groups)
        axes = zip(tap, x.shape[2:], spatial, zip(*step.params["window"][1:]))
        sources, targets = zip(*(_reach(*each) for each in axes))
        total[:, :, *targets] += terms[:, :, *sources]
    return np.moveaxis(np.moveaxis(total, 0, -2).reshape(batch, *spatial, outputs), -1, 1)


def _reach(tap: int, inputs: int, outputs: int, window: tuple[Any, ...]) -> tuple[slice, slice]:
    """Along one axis, the cells that a tap reads and the outputs that they go to."""
    stride, (before, _), gap, dilation = window
    places, rest = np.divmod(np.arange(inputs) * gap + before - tap * dilation, stride)
    (read,) = np.nonzero((rest == 0) & (places >= 0) & (places < outputs))
    if not read.size:
        return slice(0), slice(0)
    common = math.gcd(gap, stride)
    written = slice(places[read[0]], places[read[-1]] + 1, gap // common)
    return slice(read[0], read[-1] + 1, stride // common), written


def _transformed(step: Step, context: Context, result: Value, x: Array, w: Array) -> Value:
    params, format = step.params, at_least_float32(step.format)
    axes = zip(x.shape[2:], params["window"].input_dilation, params["window"].padding)
    extent = tuple(size * gap + sum(edges) for size, gap, edges in axes)
    error, peak = transform_error(x, w, extent, format, context.model)
    error = np.where(peak < format.max, error, np.inf)
    if params["batch_groups"] > 1:
        error = error.max(axis=0, keepdims=True)
    return result._replace(radius=radius_of(result.ball) + error[(..., *[None] * len(extent))])


RULES: dict[str, Rule] = {"dot": _dot, "conv": _convolution}

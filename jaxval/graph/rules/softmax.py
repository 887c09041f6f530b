"""The two steps that `rewriting` makes of a softmax's subtraction and its exponential."""

import math

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.budgets import inner_share, roundings
from jaxval.bounds.grid import Array
from jaxval.bounds.operands import radius_of
from jaxval.graph.blocks import blockwise
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.rounding import settled
from jaxval.graph.rules.arithmetic import add
from jaxval.graph.rules.common import Rule
from jaxval.graph.rules.elementary import exp
from jaxval.graph.values import Value, widened

# A score below this stands for minus infinity, as the lowest float does.
_MASKED = -(2.0**60)
# The exponential of this is zero even in float64.
_UNDERFLOWING = -800.0


def _shift(step: Step, context: Context, *operands: Value) -> Value:
    """Softmax is the same for any shift, so an error in that only moves what is rounded."""

    def on_block(x: Value, shift: Value) -> Value:
        shift = settled(shift, context)
        share = roundings("folding", step.format) + roundings("argument", step.format)
        radius = None if shift.is_exact else share * shift.radius
        x = settled(_without_masks(x, shift.value), context)
        return add(step, context, x, Value(-shift.value, radius))

    return blockwise(on_block, operands, step.shape)._replace(pending=step.format)


def _without_masks(x: Value, shift: Array) -> Value:
    """Raises each masked score to one that still weighs zero, so that nothing overflows."""
    if x.limits or not np.min(x.value, initial=0) < _MASKED:
        return x
    low = 2 * np.minimum(shift, 0.0) + _UNDERFLOWING
    is_masked = x.value + radius_of(x.ball) < np.minimum(low, _MASKED)
    radius = None if x.is_exact else np.where(is_masked, 0.0, x.radius)
    return Value(np.where(is_masked, low, x.value), radius, x.pending)


def _online_exp(step: Step, context: Context, x: Value) -> Value:
    """A kernel may rescale its terms whenever a greater one comes, or subtract their log-sum."""
    axes, format = step.params["axes"], step.params["sum"]
    length = math.prod(step.shape[axis] for axis in axes)
    each_rescaling = inner_share("exp") + roundings("rescaling", format)

    def on_rows(part: Value) -> Value:
        weights = exp(step, context, settled(part, context)).spread(part.value.shape)
        total = np.sum(weights.value, axes, keepdims=True)
        peak = np.max(weights.value, axes, keepdims=True, initial=0)
        # A term is rescaled at most once for each greater one, and those cannot outweigh the total.
        rescalings = np.fmin(total / weights.value, length) * (weights.value < peak)
        detour = np.log(total / peak) * (inner_share("log") + roundings("logsumexp", format))
        drift = np.expm1(np.fmax(rescalings * each_rescaling, detour))
        radius = radius_of(weights.ball) + drift * (weights.value + radius_of(weights.ball))
        limits = weights.limits and widened(weights.limits, drift)
        return Value(*balls.mended(weights.value, radius, weights.ball), step.format, limits)

    return blockwise(on_rows, [x], step.shape, whole_axes=axes)


RULES: dict[str, Rule] = {"softmax_shift": _shift, "online_exp": _online_exp}

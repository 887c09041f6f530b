"""Softmax, normalization and attention, in ball arithmetic.

Each bound follows the textbook steps, and makes room for the stable ways to rearrange them.
docs/bounds-reductions.md has the derivations.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxval.bounds import balls
from jaxval.bounds.enclosure import finite_only
from jaxval.bounds.grid import Array, is_power_of_two
from jaxval.bounds.model import Model
from jaxval.bounds.operands import Ball, narrowed, operand, radius_of
from jaxval.core.dtypes import FloatFormat

Axes = tuple[int, ...]
_MASKING_DEPTH = 2.0**100


@dataclass(frozen=True)
class Steps:
    """A kernel that works in `format`, on tensors that are kept in `storage`."""

    format: FloatFormat
    storage: FloatFormat
    model: Model

    def rounded(self, ball: Ball, format: FloatFormat | None = None) -> Ball:
        """After one rounding. Nothing is known of a finite value that may overflow."""
        format = format or self.format
        value, radius = balls.rounded(ball, format, self.model)
        reach = np.abs(value) + radius
        if np.max(reach, initial=0) <= format.max:
            return Ball(value, radius)
        return Ball(value, np.where(np.isfinite(value) & (reach > format.max), np.inf, radius))

    def stored(self, ball: Ball) -> Ball:
        """After a rounding to the tensors' own format, if that is narrower."""
        return ball if self.storage == self.format else self.rounded(ball, self.storage)

    def constant(self, number: float) -> Ball:
        return self.rounded(Ball(np.float64(number)))

    def times(self, a: Ball, b: Ball) -> Ball:
        return self.rounded(balls.multiply(a, b))

    def over(self, a: Ball, b: Ball) -> Ball:
        return self.rounded(balls.divide(a, b, self.format))

    def total(self, a: Ball, axes: Axes, scaled: bool = False, exactly: bool = False) -> Ball:
        parts = balls.total(a, axes, self.format, self.model, scaled, exactly)
        return Ball(*(None if part is None else np.expand_dims(part, axes) for part in parts))

    def mean(self, a: Ball, axes: Axes) -> Ball:
        count = math.prod(a.value.shape[axis] for axis in axes)
        total = self.total(a, axes, scaled=True, exactly=is_power_of_two(count))
        return self.over(total, self.constant(count))

    def difference(self, a: Ball, b: Ball) -> Ball:
        """a - b, where a factor that follows may be applied to each before they are subtracted."""
        folding = 3 * self.format.unit * (_finite_size(a.value) + _finite_size(b.value))
        return self.rounded(_widened(balls.subtract(a, b), folding))

    def matmul(self, a: Ball, b: Ball) -> Ball:
        """Either operand may be scaled before it is narrowed, so none stays exact."""
        if self.model.operands:
            inexact = (narrowed(self.rounded(each), self.model) for each in (a, b))
            a, b = (Ball(value, finite_only(radius, value)) for value, radius in inexact)
        depth = a.value.shape[-1]
        return balls.contraction(np.matmul, [a, b], depth, self.format, self.model, self.format)


def _finite_size(x: Array) -> Array:
    return finite_only(np.abs(x), x)


def _widened(ball: Ball, extra: Array) -> Ball:
    return Ball(ball.value, radius_of(ball) + extra)


def _hiding(scores: Ball, hidden: Any) -> Ball:
    return Ball(np.where(hidden, -np.inf, scores.value), np.where(hidden, 0.0, scores.radius))


def rescaling_error(weights: Array, axes: Axes, format: FloatFormat) -> Array:
    """What an online softmax may add to the logarithm of each of these `weights`."""
    # A term is rescaled at most once for each greater one, and those cannot outweigh the total.
    total, length = weights.sum(axes, keepdims=True), math.prod(weights.shape[i] for i in axes)
    is_lesser = weights < weights.max(axes, keepdims=True, initial=0)
    rescalings = np.fmin(total / weights, length) * is_lesser
    return rescalings * (balls.relative_budget("exp") + 2 * format.unit)


def _exponentials(scores: Ball, axis: int, steps: Steps) -> tuple[Ball, Ball]:
    """The scores less their maximum, and the exponential of that, found at once or online."""
    # Whatever a kernel subtracts cancels, so the maximum brings no error of its own.
    peak = Ball(np.max(scores.value, axis, keepdims=True, initial=-np.inf))
    below = steps.difference(scores, peak)
    # A score masked with the lowest float may overflow to -inf, which changes nothing.
    is_masked = below.value < -_MASKING_DEPTH
    exponents = _hiding(below, is_masked) if is_masked.any() else below
    weights = steps.rounded(balls.exp(exponents, steps.format))
    drift = np.expm1(rescaling_error(weights.value, (axis,), steps.format))
    return below, balls.multiply(weights, Ball(np.float64(1), drift))


def softmax(x: Ball, axis: int, scale: float, steps: Steps) -> Ball:
    _, weights = _exponentials(_scaled(x, scale, steps), axis, steps)
    total = steps.total(weights, (axis,))
    # As exp(log_softmax), the logarithm's error becomes a relative one.
    detour = np.log(total.value) * (balls.relative_budget("log") + 4 * steps.format.unit)
    return steps.over(weights, _widened(total, _finite_size(detour * total.value)))


def log_softmax(x: Ball, axis: int, scale: float, steps: Steps) -> Ball:
    below, weights = _exponentials(_scaled(x, scale, steps), axis, steps)
    return steps.difference(below, steps.rounded(balls.log(steps.total(weights, (axis,)))))


def _scaled(x: Ball, scale: float, steps: Steps) -> Ball:
    return x if scale == 1 else steps.times(x, steps.constant(scale))


def attention(
    q: Ball, k: Ball, v: Ball, bias: Array, scale: float, softcap: float | None, steps: Steps
) -> Ball:
    """`k` is transposed. `bias` is added to the scores, and -inf hides a key."""
    scores = _scaled(steps.matmul(q, k), scale, steps)
    overflows = np.isinf(scores.radius).any(-1, keepdims=True)
    if softcap:
        cap = steps.constant(softcap)
        squashed = balls.monotonic(np.tanh, "tanh", steps.over(scores, cap))
        scores = steps.times(steps.rounded(squashed), cap)
    hidden = np.broadcast_to(bias == -np.inf, scores.value.shape)
    if np.any(bias):
        scores = _hiding(steps.difference(scores, Ball(-bias)), hidden)
    _, weights = _exponentials(scores, -1, steps)
    total = steps.total(steps.stored(weights), (-1,))
    shares = steps.stored(steps.over(weights, total))
    # A kernel that divides last holds sums that are larger by the total.
    mixed = steps.matmul(balls.multiply(shares, Ball(total.value)), v)
    value, radius = steps.rounded(balls.divide(mixed, Ball(total.value), steps.format))
    if hidden.any():
        # A key or a value that is hidden and not finite may be skipped, or may give NaN.
        is_finite = [np.isfinite(x.value).all((-1, -2), keepdims=True) for x in (k, v)]
        radius = np.where(hidden.all(-1, keepdims=True), 0.0, radius)
        radius = np.where(is_finite[0] & is_finite[1], radius, np.inf)
    return Ball(value, np.where(overflows, np.inf, radius))


def standardized(x: Ball, axes: Axes, epsilon: float, steps: Steps) -> Ball:
    return unit_power(steps.difference(x, steps.mean(x, axes)), axes, epsilon, steps)


def unit_power(x: Ball, axes: Axes, epsilon: float, steps: Steps) -> Ball:
    return over_deviation(x, steps.mean(steps.times(x, x), axes), epsilon, steps)


def over_deviation(x: Ball, variance: Ball, epsilon: float, steps: Steps) -> Ball:
    spread = steps.rounded(balls.add(variance, steps.constant(epsilon)))
    return steps.over(x, steps.rounded(balls.sqrt(spread)))


def unit_length(x: Ball, axis: int, epsilon: float, steps: Steps) -> Ball:
    # The floor goes under the root, where it keeps the ball of a zero row positive.
    floor = steps.times(steps.constant(epsilon), steps.constant(epsilon))
    squares = balls.maximum(steps.total(steps.times(x, x), (axis,), scaled=True), floor)
    return steps.over(x, steps.rounded(balls.sqrt(squares)))


def affine(y: Ball, parameters: list[Any], steps: Steps, in_storage: bool) -> Ball:
    """`y` times a scale, plus a bias, as far as there are `parameters`.

    ONNX defines most norms to return to the tensors' format first: that is `in_storage`.
    """
    for apply, parameter in zip((balls.multiply, balls.add), parameters):
        y = steps.stored(y) if in_storage else y
        y = steps.rounded(apply(y, steps.rounded(operand(parameter, steps.model))))
    return y

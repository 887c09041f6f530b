"""Sets of values that a right kernel may hold for each element, before its last rounding."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxval.bounds.grid import Array, as_array
from jaxval.core.result import Grade

DRAWS = 16


class Drawn(NamedTuple):
    """An exact value, and random examples of what rounding may make of it: usually `DRAWS`."""

    value: Array
    draws: Sequence[Array] | None = None
    """None if nothing has been rounded."""

    @property
    def each(self) -> Sequence[Array]:
        return [self.value] * DRAWS if self.draws is None else self.draws

    @property
    def errors(self) -> np.ndarray:
        """How far each draw is from the value, along a new first axis."""
        return np.stack(self.each).astype(np.float64, copy=False) - self.value

    @property
    def width(self) -> Array:
        """The spread of the draws."""
        return np.sqrt(np.mean(np.square(self.errors), 0))

    def map(self, function: Callable[[Array], Array]) -> "Drawn":
        return Drawn.combined(function, [self])

    @staticmethod
    def combined(function: Callable[..., Array], operands: Sequence["Drawn"]) -> "Drawn":
        """`function` of the values, and of each draw in turn. It adds no error of its own."""
        value = function(*(x.value for x in operands))
        if all(x.draws is None for x in operands):
            return Drawn(value)
        return Drawn(value, list(map(function, *(x.each for x in operands))))


class Drawing(NamedTuple):
    """What the second judge needs of an enclosure, whose fields these are."""

    drawn: Callable[[int], Drawn | None] | None
    has_choices: bool
    is_deep: bool

    def draws(self, count: int) -> Drawn | None:
        """At least so many. None if they cannot be made."""
        each: list[Array] = []
        for seed in itertools.count():
            if not (self.drawn and (more := self.drawn(seed))):
                break
            each += more.each
            if len(each) >= count:
                return Drawn(more.value, each)
        return None


class Picks(NamedTuple):
    """An output holds distinct indices along `axis` of `keys`. Equal keys may trade places."""

    keys: Array
    axis: int


class Span(NamedTuple):
    """The values from `low` to `high`, at the elements `where`. NaN ends stand for NaN."""

    low: Array
    high: Array
    where: Array = True


@dataclass(frozen=True)
class Enclosure:
    """The exact `value`, the interval around it, and `others` such as an overflow to infinity."""

    value: Array
    low: Array
    high: Array
    others: tuple[Span, ...] = ()
    signed_zero: bool = False
    """Whether a zero must have the sign of `value`."""
    multiplier: Array = None
    """What a fixed-point kernel would scale its integer result by, to reach real units."""
    integers: Array = None
    """The exact values of a 64-bit integer output, which float64 cannot hold."""
    branches: tuple[Grade, ...] = ()
    """The terms of a spec's sums, each with whether a kernel that dropped it would show."""
    drawn: Callable[[int], Drawn | None] | None = None
    """Makes draws of the stored output from a seed, or gives None if it cannot."""
    picks: Picks | None = None
    has_choices: bool = False
    """Whether two elements may trade places in a kernel, and yet in none of a few draws."""
    is_deep: bool = False
    """Whether so many products follow each other that no fill can make this bound narrow."""

    @property
    def spans(self) -> tuple[Span, ...]:
        return Span(self.low, self.high), *self.others

    @property
    def is_exact(self) -> bool:
        return self.low is self.value and self.high is self.value

    def also(self, low: Array, high: Array, where: Array) -> "Enclosure":
        """This, and the values from `low` to `high` at the elements `where`."""
        if not np.any(where):
            return self
        return replace(self, others=(*self.others, Span(low, high, where)))

    def also_nan(self, where: Array) -> "Enclosure":
        return self.also(np.nan, np.nan, where)

    @property
    def drawing(self) -> Drawing:
        return Drawing(self.drawn, self.has_choices, self.is_deep)

    def at(self, index: tuple[int, ...]) -> "Enclosure":
        """The spans of one element, on the host."""

        def element(x: Array) -> np.ndarray:
            pairs = zip(reversed(index), reversed(np.shape(x)))
            return np.asarray(as_array(x)[*[i if size > 1 else 0 for i, size in pairs][::-1]])

        value = element(self.value)
        main, *others = (Span(*map(element, span)) for span in self.spans)
        low, high = (value, value) if self.is_exact else main[:2]
        return Enclosure(value, low, high, tuple(others))

    def as_finite_as(self, other: "Enclosure", largest: float) -> "Enclosure":
        """This, but within ±`largest` and without NaN wherever `other` is well within that."""
        stays = np.True_
        for low, high, where in other.spans:
            stays = stays & (~as_array(where) | (low > -largest / 2) & (high < largest / 2))
        low = np.where(stays, np.fmax(self.low, -largest), self.low)
        high = np.where(stays, np.fmin(self.high, largest), self.high)
        others = (
            s._replace(where=s.where & (~stays | np.isfinite(s.low + s.high))) for s in self.others
        )
        return replace(self, low=low, high=high, others=tuple(others))

    def scaled(self, factor: Array) -> "Enclosure":
        """Times a positive `factor`, with no rounding."""
        return self._with_ends(lambda x: x * factor, lambda x: x * factor, self.value * factor)

    def widened(self, error: Callable[[Array], Array]) -> "Enclosure":
        """Each finite end moved outward by `error` of it."""
        return self._with_ends(
            lambda low: low - finite_only(error(low), low),
            lambda high: high + finite_only(error(high), high),
            self.value,
        )

    def image(
        self,
        function: Callable[[Array], Array],
        turning_point: float | None = None,
        domain_start: float | None = None,
    ) -> "Enclosure":
        """What `function` gives on these values.

        It is monotonic on either side of its `turning_point`, and NaN below `domain_start`.
        """

        def mapped(span: Span) -> Span:
            low, high = np.asarray(span.low), np.asarray(span.high)
            if domain_start is not None:
                low = np.where((low < domain_start) & (high >= domain_start), domain_start, low)
            results = [function(low), function(high)]
            if turning_point is not None:
                results.append(function(np.clip(turning_point, low, high)))
            return Span(np.fmin.reduce(results), np.fmax.reduce(results), span.where)

        main, *others = map(mapped, self.spans)
        result = Enclosure(function(self.value), main.low, main.high, tuple(others))
        if domain_start is not None:
            for span in self.spans:
                result = result.also_nan(span.where & (span.low < domain_start))
        return result

    def _with_ends(
        self, lower: Callable[[Array], Array], upper: Callable[[Array], Array], value: Array
    ) -> "Enclosure":
        others = tuple(Span(lower(low), upper(high), where) for low, high, where in self.others)
        return replace(self, value=value, low=lower(self.low), high=upper(self.high), others=others)


def exactly(value: Array, signed_zero: bool = False) -> Enclosure:
    value = as_array(value, np.float64)
    return Enclosure(value, value, value, signed_zero=signed_zero)


def around(value: Array, radius: Array) -> Enclosure:
    radius = finite_only(radius, value)
    return Enclosure(value, value - radius, value + radius)


def finite_only(error: Array, value: Array) -> Array:
    """`error`, but zero where `value` is infinite or NaN, since those must match."""
    finite = np.isfinite(value)
    return error if finite.all() else np.where(finite, error, 0.0)

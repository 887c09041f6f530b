"""Notices a part of a spec that a kernel could drop unseen, since its own bound has swallowed it.

In `x + f(x)` with a deep `f`, the sum may be judged sharply while `f` is not judged at all.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from jaxval.bounds.grid import Array
from jaxval.bounds.sharpness import CANCELLED, picked, spaced
from jaxval.core.privacy import without_paths
from jaxval.core.result import SHOWN, WIDE, Grade
from jaxval.graph.context import Context
from jaxval.graph.program import Step
from jaxval.graph.values import Value
from jaxval.graph.vocabulary import ADDITIONS, PRODUCTS

_SAMPLE = 64
# A term below this share of the sum, or below two roundings of it, does not matter.
_NEGLIGIBLE = 2.0**-12


class _Branch(NamedTuple):
    source: str
    number: int
    """Of the step's result."""
    side: str = ""
    """Which term of a sum it is, or nothing for a product."""

    def name(self, turn: int) -> str:
        """`turn` counts the parts of this kind on its line."""
        kind = "sum" if self.side else "product"
        whole = f"the {kind}" if turn == 1 else f"{kind} {turn}"
        what = f"{self.side} term" if self.side else "result"
        return f"the {what} of {whole} at {without_paths(self.source)}"


class Branches:
    """Watches the sums and the matrix products of one evaluation."""

    def __init__(self) -> None:
        self._marks: dict[_Branch, set[str]] = {}

    def watch(self, step: Step, terms: list[Value], total: Value, context: Context) -> None:
        if not (step.is_float and total.value.size):
            return
        if step.name in ADDITIONS:
            self._watch_sum(step, terms, total, context.leeway(step).repeats)
        elif step.name in PRODUCTS:
            self._watch_product(step, total)

    def _watch_product(self, step: Step, result: Value) -> None:
        """A deep part may also join the output through a scatter, a broadcast or a factor."""
        key, at = _Branch(step.source, step.outputs[0].number), spaced(result.value.size, _SAMPLE)
        size = np.abs(picked(result.value, step.shape, at))
        radius = 0.0 if result.is_exact else picked(result.radius, step.shape, at)
        # What is far below its bound is zero by cancellation, or was lost in an earlier product.
        self._note(
            key, size, is_lost=(size <= radius) & (size > CANCELLED * radius), shows=size > radius
        )

    def _watch_sum(
        self, step: Step, terms: list[Value], total: Value, repeats: tuple[bool, ...]
    ) -> None:
        shape, at = step.shape, spaced(math.prod(step.shape), _SAMPLE)
        least = max(2 * step.format.unit, _NEGLIGIBLE) * np.abs(picked(total.value, shape, at))
        for side, term, is_repeated in zip(("left", "right"), terms, repeats):
            key = _Branch(step.source, step.outputs[0].number, side)
            if is_repeated:  # as a row's mean is, which makes it no branch
                continue
            size = np.abs(picked(term.value, shape, at))
            matters = size > least
            is_lost, is_hidden = (
                size <= (0.0 if x.is_exact else picked(x.radius, shape, at)) for x in (term, total)
            )
            self._note(key, size, is_lost=matters & is_lost, shows=matters & ~is_hidden)

    def _note(self, key: _Branch, size: Array, is_lost: Array, shows: Array) -> None:
        """A step of a loop, or of a large tensor, comes several times. The worst counts.

        A branch is lost if most of its elements are. It shows if a quarter of them do, since a
        gate such as relu may hide half.
        """
        nonzero, marks = np.count_nonzero(size), self._marks.setdefault(key, set())
        if np.count_nonzero(is_lost) > nonzero / 2:
            marks.add(WIDE)
        elif np.count_nonzero(shows) > nonzero / 4:
            marks.add(SHOWN)

    def graded(self) -> tuple[Grade, ...]:
        """Names that stay the same at other sizes, each with WIDE, SHOWN or no mark."""
        turns: Counter[tuple[str, str]] = Counter()
        grades = []
        for part in sorted(self._marks):
            mark = next((each for each in (WIDE, SHOWN) if each in self._marks[part]), "")
            turns[part.source, part.side] += 1
            grades.append(Grade(part.name(turns[part.source, part.side]), mark))
        return tuple(grades)

"""Notices a term of a sum that a kernel could drop unseen, since its own bound has swallowed it.

In `x + f(x)` with a deep `f`, the sum may be judged sharply while `f` is not judged at all.
"""

import math
from collections import Counter

import numpy as np

from jaxval.bounds.sharpness import picked, spaced
from jaxval.core.privacy import without_paths
from jaxval.core.result import SHOWN, WIDE, Grade
from jaxval.interpret.program import Step
from jaxval.interpret.values import Value

_SUMS = ("add", "add_any", "sub")
_SAMPLE = 64
# A term below this share of the sum, or below two roundings of it, does not matter.
_NEGLIGIBLE = 2.0**-12


class Branches:
    """Watches the sums of one evaluation."""

    def __init__(self) -> None:
        self._grades: dict[tuple[str, int, int], str | None] = {}

    def watch(self, step: Step, terms: list[Value], total: Value) -> None:
        if step.name not in _SUMS or not step.is_float or not total.value.size:
            return
        shape, at = step.shape, spaced(math.prod(step.shape), _SAMPLE)
        least = max(2 * step.format.unit, _NEGLIGIBLE) * np.abs(picked(total.value, shape, at))
        for side, term in enumerate(terms):
            key = step.source, step.outputs[0].number, side
            if not _is_whole(term, shape) or self._grades.get(key) == WIDE:
                continue
            size = np.abs(picked(term.value, shape, at))
            matters, half = size > least, np.count_nonzero(size) / 2
            is_lost, is_hidden = (
                size <= (0.0 if x.is_exact else picked(x.radius, shape, at)) for x in (term, total)
            )
            if np.count_nonzero(matters & is_lost) > half:
                self._grades[key] = WIDE
            elif np.count_nonzero(matters & ~is_hidden) > half / 2:
                self._grades[key] = SHOWN
            else:
                self._grades.setdefault(key, None)

    def graded(self) -> tuple[Grade, ...]:
        """Names that stay the same at other sizes, each with WIDE or SHOWN."""
        turns: Counter[tuple[str, int]] = Counter()
        named = []
        for (source, _, side), grade in self._grades.items():
            turns[source, side] += 1
            which = f"sum {turns[source, side]}" if turns[source, side] > 1 else "the sum"
            name = f"the {('left', 'right')[side]} term of {which} at {without_paths(source)}"
            named += [Grade(name, grade)] if grade else []
        return tuple(named)


def _is_whole(term: Value, shape: tuple[int, ...]) -> bool:
    """A term that is broadcast, such as a row's mean, is no branch."""
    array = np.asarray(term.value)
    return array.shape == shape and all(s or n == 1 for s, n in zip(array.strides, shape))

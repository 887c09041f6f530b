"""The error of each step of an audit, in the order of the model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxval.core.result import Result

_DIGITS_IN_A_LINE = 72


class StepError(NamedTuple):
    source: str
    share: float
    """Its worst error over its bound."""
    failed: bool

    @classmethod
    def of(cls, result: Result) -> "StepError":
        return cls(result.source, result.share, result.failed)


def binned(steps: Sequence[StepError], most: int) -> Iterator[StepError]:
    """The worst of each run of neighbours, so that there are at most so many."""
    for run in itertools.batched(steps, math.ceil(len(steps) / most) or 1):
        yield max(run, key=lambda step: (step.failed, step.share))


def first_wrong(steps: Sequence[StepError]) -> str:
    """A sentence, unless none has failed."""
    wrong = [step for step in steps if step.failed]
    count = f"{len(wrong)} of {len(steps)} steps {'is' if len(wrong) == 1 else 'are'} wrong"
    return f"{count}. The first is at {wrong[0].source}" if wrong else ""


def strip(steps: Sequence[StepError]) -> str:
    marks = (
        "X" if step.failed else str(int(min(step.share, 0.99) * 10))
        for step in binned(steps, _DIGITS_IN_A_LINE)
    )
    legend = "error from first step to last, in tenths of the bound, with X for wrong"
    legend += ", and several steps to a mark" * (len(steps) > _DIGITS_IN_A_LINE)
    return f"{legend}:\n  {''.join(marks)}"

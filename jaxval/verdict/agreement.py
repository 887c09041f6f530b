"""What can be said of a failure only once the kernel's other failures are known.

A trait of the kernel shows in most of its wrong outputs, and a coincidence in few.
"""

import math
from collections import Counter
from dataclasses import replace

from jaxval.catalog import Operator
from jaxval.core.result import Mismatch, Result

AS_ZEROS, WITH_WRONG_SIGN = "as zeros", "with the wrong sign"
_AT_SPECIAL_VALUES = "at NaN, infinity or the sign of zero"
_LEAST_SHARE_EXPLAINED = 1 / 4


def reconciled(results: list[Result], operator: Operator) -> list[Result]:
    """All the results of one program, with their failures' causes, symptoms and inputs settled."""
    if not any(result.failed for result in results):
        return results
    agreed = _with_symptom(_without_rare_causes(results))
    return [replace(r, inputs=_inputs_in_words(r, operator)) if r.failed else r for r in agreed]


class CauseCount:
    """How many wrong outputs each cause explains in a whole run, by operator and dtype."""

    def __init__(self) -> None:
        self._explained: Counter[tuple[str, str, str]] = Counter()
        self._wrong: Counter[tuple[str, str]] = Counter()

    def add(self, failure: Result) -> None:
        self._explained[failure.op, failure.dtype, failure.cause] += 1
        self._wrong[failure.op, failure.dtype] += failure.mismatch is not None

    def vetted(self, result: Result) -> Result:
        """`result` without its cause, if that explains so few outputs as to be chance."""
        count = self._explained[result.op, result.dtype, result.cause]
        is_rare = 0 < count < _LEAST_SHARE_EXPLAINED * self._wrong[result.op, result.dtype]
        return replace(result, cause="") if result.cause and is_rare else result


def _without_rare_causes(results: list[Result]) -> list[Result]:
    """A cause must explain more of the wrong outputs than are left unexplained."""
    counts = Counter(result.cause for result in results if result.mismatch)
    rare = {cause for cause, count in counts.items() if cause and count <= counts[""]}
    return [replace(r, cause="") if r.cause in rare else r for r in results]


def _with_symptom(results: list[Result]) -> list[Result]:
    """If all the outputs go wrong in one telling way, that sets them apart from other failures."""
    symptoms = {_symptom(result.mismatch) for result in results if result.mismatch}
    if len(symptoms) > 1:
        symptoms.discard(_AT_SPECIAL_VALUES)  # a fault on finite values shows on special ones too
    if len(symptoms) != 1:
        return results
    (shared,) = symptoms
    return [
        replace(r, symptom=f"{r.symptom} {shared}".strip()) if r.mismatch else r for r in results
    ]


def _symptom(mismatch: Mismatch) -> str:
    actual, expected = mismatch.actual, mismatch.expected
    if actual == expected or not math.isfinite(actual - expected):
        return _AT_SPECIAL_VALUES
    if actual == 0:
        return AS_ZEROS
    return WITH_WRONG_SIGN if abs(actual + expected) <= mismatch.bound else ""


def _inputs_in_words(result: Result, operator: Operator) -> str:
    assert result.case
    fill, shapes = result.case.fill.name, result.case.program.shapes
    lines = []
    if sizes := operator.describe_sizes(shapes):
        lines.append(f"sizes: {sizes}")
    if meaning := operator.describe_fill(fill, shapes, result.dtype):
        lines.append(f"fill {fill}: {meaning}")
    return "\n".join(lines)

"""Gives outputs their status: by the sound bound, and where that is wide by the second judge."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import graded, resolution
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import element_type
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.quantized import dtype_of, has_blocks
from jaxval.core.result import (
    CLOSE,
    EMPTY,
    FAIL,
    INCONCLUSIVE,
    PASS,
    SHARP,
    SHOWN,
    THE_OUTPUT,
    WIDE,
    Grade,
    Mismatch,
    Result,
)
from jaxval.verdict import second
from jaxval.verdict.comparison import Rounding, compare_outputs, is_valid
from jaxval.verdict.contract import Arrays, checked_arrays
from jaxval.verdict.findings import Comparison
from jaxval.verdict.location import describe_location, picture_of

Rerun = Callable[[Call], object]
"""Calls the kernel of a program on other inputs."""
FLUSHED = "subnormals are flushed to zero, which subnormals='any' accepts"


def named_specs(operator: Operator, call: Call) -> tuple[OutputSpec, ...]:
    specs = operator.output_specs(call)
    if len(specs) == 1:
        return (specs[0]._replace(name=THE_OUTPUT),)
    return tuple(spec._replace(name=spec.name or f"output {i}") for i, spec in enumerate(specs))


@dataclass(frozen=True)
class Attempt:
    """A call, and the outputs that a kernel gave, which have the right shapes and dtypes."""

    blank: Result
    operator: Operator
    call: Call
    outputs: Arrays
    model: Model
    is_dense: bool
    """Whether the inputs are dense and random, so that the second judge may speak."""

    def again(self, rerun: Rerun | None) -> "Attempt | None":
        """With what the kernel gives for `call` now, if it is within reach and gives anything."""
        if rerun is None:
            return None
        try:
            outputs = checked_arrays(rerun(self.call), self.operator.output_specs(self.call))
        except KERNEL_ERRORS:
            return None
        return replace(self, outputs=tuple(array.copy() for array in outputs))

    def fits(
        self, call: Call | None = None, model: Model | None = None, rounding: Rounding | None = None
    ) -> bool:
        """Whether the outputs are within the bound of another call, model or way of rounding."""
        operator, outputs, call = self.operator, self.outputs, call or self.call
        if not is_valid(operator, call):
            return False
        specs = operator.output_specs(call)
        if [(s.shape, s.storage) for s in specs] != [(y.shape, y.dtype) for y in outputs]:
            return False
        return compare_outputs(operator, call, outputs, model or self.model, rounding).wrong is None

    def with_floats(
        self, change: Callable[[np.ndarray], np.ndarray], first: int | None = None
    ) -> Call:
        """The call with `change` made to the floats among its inputs, or among the `first` few."""
        inputs = list(self.call.inputs)
        for i, x in enumerate(inputs[:first]):
            if element_type(dtype_of(x)).is_float and not has_blocks(x):
                inputs[i] = change(x.astype(np.float64)).astype(x.dtype)
        return self.call.with_inputs(*inputs)

    @np.errstate(all="ignore")
    def assessed(self) -> tuple[Result, Comparison]:
        """`blank` with its status, and the comparison that decided it."""
        operator, call, model = self.operator, self.call, self.model
        specs, layout = named_specs(operator, call), call.attrs.get("layout")
        result, found = self._bounded()
        if found.wrong is not None:
            return _failure(result, found, specs, layout), found
        if result.case and not any(output.size for output in self.outputs):
            # Its shape and dtype are all that there is to get right.
            grades = [Grade(spec.name, EMPTY) for spec in specs]
            return replace(result, status=PASS, ordinary=False, grades=tuple(grades)), found
        if found.saturated:
            return replace(result, status=INCONCLUSIVE, detail="every output is saturated"), found

        grades, opinion = graded(found.joined_samples, specs), None
        if self.is_dense and second.is_needed(found, grades, specs, model):
            opinion = second.second_opinion(operator, call, self.outputs, specs, model)
        if opinion is None:
            return _graded_pass(result, found, grades, specs), found
        result = replace(result, draws=opinion.draws)
        if opinion.found.wrong is not None:
            detail = f"the error is {opinion.ratio:.3g} times what rounding explains"
            detail = detail if np.isfinite(opinion.ratio) else "rounding explains no such error"
            result = replace(result, share=opinion.found.worst.share, detail=detail)
            failure = _failure(result, opinion.found, specs, layout)
            return failure.with_note(second.RESTS_ON_IT), opinion.found
        found = _sharpened(found, opinion.found)
        return _graded_pass(result, found, graded(found.joined_samples, specs), specs), found

    def _bounded(self) -> tuple[Result, Comparison]:
        """First with subnormals kept, so that a pass can say whether it needed flushing."""
        compare = functools.partial(compare_outputs, self.operator, self.call, self.outputs)
        strict, result = replace(self.model, subnormals="keep"), self.blank
        found = compare(strict, sample=True)
        may_flush = self.model != strict and not element_type(self.call.dtype).is_quantized
        if found.wrong is not None and may_flush and self._may_be_flushing(found, strict):
            found = compare(self.model, sample=True)
            result = result.with_note(FLUSHED) if found.wrong is None else result
        return replace(result, share=found.worst.share), found

    def _may_be_flushing(self, found: Comparison, strict: Model) -> bool:
        """Where one bound serves both models, flushing can excuse nothing but a zero."""
        instance, call = self.operator.instance, self.call
        is_shared = instance and instance(call, strict) is instance(call, self.model)
        return not is_shared or not np.all(self.outputs[found.output][found.wrong] != 0)


def _sharpened(sound: Comparison, drawn: Comparison) -> Comparison:
    """The output has passed both judges, so the narrower reach holds. And no branch is lost."""
    samples, rejecting_zeros = {}, set(sound.rejecting_zeros)
    for i, pair in enumerate(zip(sound.joined_samples, drawn.joined_samples)):
        sample = min(
            reversed(pair), key=lambda each: np.median(each.reach) if each.reach.size else 0
        )
        samples[i] = [sample]
        if np.any(np.abs(sample.value) > sample.reach):
            rejecting_zeros.add(i)
    branches = tuple(branch._replace(mark=SHOWN) for branch in sound.branches)
    return replace(sound, samples=samples, rejecting_zeros=rejecting_zeros, branches=branches)


def _failure(
    result: Result, found: Comparison, specs: tuple[OutputSpec, ...], layout: str | None
) -> Result:
    wrong, worst, spec = found.wrong, found.worst, specs[found.output]
    assert wrong is not None
    which = f"in {spec.name}" if len(specs) > 1 else ""
    where = ", ".join(filter(None, [which, describe_location(wrong, layout, spec.axes)]))
    count, picture = int(np.count_nonzero(wrong)), picture_of(wrong, layout, spec.axes)
    mismatch = Mismatch(
        count, wrong.size, worst.at, worst.actual, worst.expected, worst.bound, where, picture
    )
    return replace(result, status=FAIL, reason="wrong values", mismatch=mismatch, symptom=which)


def _graded_pass(
    result: Result, found: Comparison, of_outputs: list[Grade], specs: tuple[OutputSpec, ...]
) -> Result:
    """A pass, unless the bounds are so wide that nonsense would have passed too."""
    samples = found.joined_samples
    has_finite = [np.isfinite(sample.value).any() for sample in samples]
    grades, conclusive, is_wide = [], [], False
    for i, grade in enumerate(of_outputs):
        if i in found.rejecting_zeros:
            conclusive += [i] if grade.mark != WIDE else []
            grades.append(grade)
        # Zeros would pass. That counts against the bound only if it is wide or nothing is finite.
        elif samples[i].value.size and (grade.mark in (CLOSE, WIDE) or not has_finite[i]):
            is_wide = True
            if result.ordinary:
                grades.append(Grade(grade.part, WIDE))
    if not conclusive:
        what = "the bound is too wide: nonsense" if grades or is_wide else "an all-zero output"
        detail = f"{what} would pass too"
        return replace(result, status=INCONCLUSIVE, detail=detail, grades=tuple(grades))
    grades += (b for b in found.branches if b.mark == SHOWN or (b.mark and result.ordinary))
    stored = () if grades == [Grade(THE_OUTPUT, SHARP)] else tuple(grades)
    result = replace(result, status=PASS, grades=stored)
    if not (result.ordinary and any(has_finite)):
        return replace(result, ordinary=False)
    coarsest = max(resolution(samples[i], specs[i]) for i in conclusive)
    return replace(result, resolution=float(f"{coarsest:.2g}"))

"""The one function that turns an output into a result. The package's docstring lists its steps."""

import zlib
from dataclasses import replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import Sample, graded
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import compact
from jaxval.core.errors import Violation
from jaxval.core.grounds import Grounds
from jaxval.core.result import (
    CLOSE,
    ERROR,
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
from jaxval.verdict.comparison import Comparison, compare_outputs
from jaxval.verdict.contract import Arrays, checked_arrays
from jaxval.verdict.diagnosis import Diagnoser
from jaxval.verdict.location import describe_location, picture_of
from jaxval.verdict.matching import Matcher
from jaxval.verdict.outcomes import from_exception
from jaxval.verdict.suspects import FLUSHED


def judge(
    blank: Result,
    operator: Operator,
    call: Call,
    output: object,
    model: Model,
    matcher: Matcher | None = None,
    diagnoser: Diagnoser | None = None,
) -> Result:
    """`blank`, filled in with the verdict on `output`: what a kernel returned, now on the host.

    The `matcher` and the `diagnoser` remember what earlier outputs of the same kernel have shown,
    which spares most of their work. If either is None, its step is left out.
    """
    specs = _named(operator.output_specs(call))
    try:
        outputs = checked_arrays(output, specs)
    except Violation as violation:
        return from_exception(blank, violation)

    # First judge with subnormals kept, so that a pass can say whether it needed flushing.
    strict, notes = replace(model, subnormals="keep"), blank.notes
    found = compare_outputs(operator, call, outputs, strict, sample=True)
    if found.wrong is not None and model != strict and not element_type(call.dtype).is_quantized:
        found = compare_outputs(operator, call, outputs, model, sample=True)
        if found.wrong is None:
            notes = (*notes, FLUSHED)

    result = replace(blank, share=found.worst.share, digest=_digest(outputs), notes=notes)
    if found.wrong is None:
        result = _graded_pass(result, found, specs)
    else:
        result = _failure(result, found, specs, call.attrs.get("layout"))

    if matcher and specs[0].qinfo:
        matched, refuted = matcher.match(operator, call, outputs[0])
        result = replace(result, arithmetics=matched, refuted=refuted)
    if diagnoser and result.mismatch:
        result = replace(result, cause=diagnoser.cause(result, operator, call, outputs, model))
    return result


def judge_alone(operator: Operator, call: Call, output: object, model: Model) -> Result:
    """`judge` for an output that is part of no run, and so must meet the rule for ok by itself."""
    name = f"{operator.name}/{call.dtype}/{compact(call.shapes)}/given"
    layout = call.attrs.get("layout", "")
    blank = Result(name, operator.name, call.dtype, ERROR, ordinary=True, layout=layout)
    result = judge(blank, operator, call, output, model, Matcher(), Diagnoser())
    # The user chose these inputs, so they count as ordinary even if no output is finite.
    if result.ok and (gaps := Grounds().add(replace(result, ordinary=True)).gaps):
        return replace(result, status=INCONCLUSIVE, detail=gaps[0].what)
    return result


def _named(specs: tuple[OutputSpec, ...]) -> tuple[OutputSpec, ...]:
    if len(specs) == 1:
        return (specs[0]._replace(name=THE_OUTPUT),)
    return tuple(spec._replace(name=spec.name or f"output {i}") for i, spec in enumerate(specs))


def _digest(outputs: Arrays) -> str:
    crc = 0
    for array in outputs:
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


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


@np.errstate(all="ignore")
def _graded_pass(result: Result, found: Comparison, specs: tuple[OutputSpec, ...]) -> Result:
    """A pass, unless the bounds are so wide that nonsense would have passed too."""
    if found.saturated:
        return replace(result, status=INCONCLUSIVE, detail="every output is saturated")
    samples = [Sample(*map(np.concatenate, zip(*found.samples[i]))) for i in range(len(specs))]
    has_finite = [np.isfinite(sample.value).any() for sample in samples]
    grades, is_conclusive, is_wide = [], False, False
    for i, grade in enumerate(graded(samples, specs)):
        if i in found.rejecting_zeros:
            is_conclusive |= grade.mark != WIDE
            grades.append(grade)
        # Zeros would pass. That counts against the bound only if it is wide or nothing is finite.
        elif samples[i].value.size and (grade.mark in (CLOSE, WIDE) or not has_finite[i]):
            is_wide = True
            if result.ordinary:
                grades.append(Grade(grade.part, WIDE))
    if not is_conclusive:
        what = "the bound is too wide: nonsense" if grades or is_wide else "an all-zero output"
        detail = f"{what} would pass too"
        return replace(result, status=INCONCLUSIVE, detail=detail, grades=tuple(grades))
    grades += (branch for branch in found.branches if branch.mark == SHOWN or result.ordinary)
    stored = () if grades == [Grade(THE_OUTPUT, SHARP)] else tuple(grades)
    return replace(result, status=PASS, grades=stored, ordinary=result.ordinary and any(has_finite))

"""From an output, or an exception, to a result."""

import traceback
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxval.bounds.model import Model
from jaxval.bounds.sharpness import Sample, graded
from jaxval.cases.generate import is_ordinary
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.case import Case
from jaxval.core.dtypes import QUANTIZED, code_range
from jaxval.core.errors import Violation
from jaxval.core.privacy import public
from jaxval.core.quantized import QArray, values_of
from jaxval.core.result import (
    CLOSE,
    ERROR,
    FAIL,
    INCONCLUSIVE,
    PASS,
    SHARP,
    SHOWN,
    THE_OUTPUT,
    UNSUPPORTED,
    WIDE,
    Grade,
    Mismatch,
    Result,
)
from jaxval.report.groups import agreed_causes, with_symptoms
from jaxval.targets.importing import is_installed
from jaxval.verdict.examine import Arrays, Finding, as_tuple, examine
from jaxval.verdict.location import describe_location
from jaxval.verdict.picture import picture_of

WRONG_VALUES = "wrong values"
FLUSHED = "subnormals are flushed to zero, which subnormals='any' accepts"
_PACKAGE = str(Path(__file__).parents[1])
_LONGEST_TRACEBACK = 6000


def pending(operator: Operator, case: Case) -> Result:
    """The result of `case`, with nothing filled in but what it is."""
    program = case.program
    layout = (operator.defaults | dict(program.attrs)).get("layout", "")
    return Result(
        case.id,
        program.op,
        program.dtype,
        ERROR,
        ordinary=is_ordinary(case),
        layout=layout,
        case=case,
    )


def judge(blank: Result, operator: Operator, call: Call, output: Any, model: Model) -> Result:
    """`blank` with the verdict on `output`, which is on the host."""
    specs = _named(operator.output_specs(call))
    try:
        outputs = checked_arrays(output, specs)
    except Violation as violation:
        return from_exception(blank, violation)
    digest = 0
    for array in outputs:
        digest = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, digest)
    strict = replace(model, subnormals="keep")
    finding, notes = examine(operator, call, outputs, strict, sample=True), blank.notes
    if finding.wrong is not None and model != strict and call.dtype not in QUANTIZED:
        finding = examine(operator, call, outputs, model, sample=True)
        if finding.wrong is None:
            notes = (*notes, FLUSHED)
    result = replace(blank, share=finding.worst.share, digest=f"{digest:08x}", notes=notes)
    if finding.wrong is None:
        return _within_bounds(result, finding, specs)
    layout, spec = call.attrs.get("layout"), specs[finding.output]
    which = f"in {spec.name}" * (len(specs) > 1)
    where = ", ".join(filter(None, [which, describe_location(finding.wrong, layout, spec.axes)]))
    count, picture = np.count_nonzero(finding.wrong), picture_of(finding.wrong, layout, spec.axes)
    mismatch = Mismatch(int(count), finding.wrong.size, *finding.worst[1:], where, picture)
    return replace(result, status=FAIL, reason=WRONG_VALUES, mismatch=mismatch, symptom=which)


@np.errstate(all="ignore")
def _within_bounds(result: Result, finding: Finding, specs: tuple[OutputSpec, ...]) -> Result:
    """A pass, unless the bounds are such that nonsense would have passed too."""
    if finding.saturated:
        return replace(result, status=INCONCLUSIVE, detail="every output is saturated")
    samples = [Sample(*map(np.concatenate, zip(*finding.samples[i]))) for i in range(len(specs))]
    is_finite = [np.isfinite(sample.value).any() for sample in samples]
    grades, passes, is_wide = [], False, False
    for i, grade in enumerate(graded(samples, specs)):
        if i in finding.telling:
            passes |= grade.mark != WIDE
            grades.append(grade)
        # Zeros would pass. That counts against the bound only if it is wide or nothing is finite.
        elif samples[i].value.size and (grade.mark in (CLOSE, WIDE) or not is_finite[i]):
            is_wide = True
            grades += [Grade(grade.part, WIDE)] * result.ordinary
    if not passes:
        what = "the bound is too wide: nonsense" if grades or is_wide else "an all-zero output"
        detail = f"{what} would pass too"
        return replace(result, status=INCONCLUSIVE, detail=detail, grades=tuple(grades))
    grades += (branch for branch in finding.branches if branch.mark == SHOWN or result.ordinary)
    stored = () if grades == [Grade(THE_OUTPUT, SHARP)] else tuple(grades)
    return replace(result, status=PASS, grades=stored, ordinary=result.ordinary and any(is_finite))


def _named(specs: tuple[OutputSpec, ...]) -> tuple[OutputSpec, ...]:
    if len(specs) == 1:
        return (specs[0]._replace(name=THE_OUTPUT),)
    return tuple(spec._replace(name=spec.name or f"output {i}") for i, spec in enumerate(specs))


def reconciled(results: list[Result], operator: Operator) -> list[Result]:
    """The results of one program, with what can be said of its failures once all are in."""
    if not any(result.failed for result in results):
        return results
    agreed = with_symptoms(agreed_causes(results))
    return [replace(r, inputs=_inputs_in_words(r, operator)) if r.failed else r for r in agreed]


def _inputs_in_words(result: Result, operator: Operator) -> str:
    assert result.case
    fill, shapes = result.case.fill.name, result.case.program.shapes
    sizes, meaning = (
        operator.describe_sizes(shapes),
        operator.describe_fill(fill, shapes, result.dtype),
    )
    return "\n".join(
        filter(None, [sizes and f"sizes: {sizes}", meaning and f"fill {fill}: {meaning}"])
    )


def checked_arrays(output: Any, specs: tuple[OutputSpec, ...]) -> Arrays:
    """The plain arrays in `output`, if their number, types, shapes and dtypes are right."""
    outputs = as_tuple(output) if len(specs) > 1 else (output,)
    if len(outputs) != len(specs):
        raise Violation("wrong type", f"got {len(outputs)} outputs, expected {len(specs)}")
    return tuple(map(_checked_array, outputs, specs))


def _checked_array(output: Any, spec: OutputSpec) -> np.ndarray:
    if not isinstance(output, np.ndarray) and not (spec.qinfo and isinstance(output, QArray)):
        raise Violation("wrong type", f"wrong type: got {type(output).__name__}, expected an array")
    array = values_of(output)
    if array.shape != spec.shape:
        raise Violation("wrong shape", f"wrong shape: got {array.shape}, expected {spec.shape}")
    if spec.may_be_int64 and array.dtype == np.int64:
        # An index that is too large must stay wrong, and not wrap around to the right one.
        array = np.asarray(np.clip(array, *code_range(np.int32)), np.int32)
    if array.dtype != spec.storage:
        raise Violation("wrong dtype", f"wrong dtype: got {array.dtype}, expected {spec.storage}")
    if isinstance(output, QArray) and output.qinfo != spec.qinfo:
        raise Violation("wrong qinfo", f"wrong qinfo: got {output.qinfo}, expected {spec.qinfo}")
    return array


def from_exception(blank: Result, error: BaseException) -> Result:
    if isinstance(error, Violation):
        return replace(blank, status=FAIL, reason=error.reason, detail=public(error.detail))
    if isinstance(error, NotImplementedError):
        return replace(blank, status=UNSUPPORTED, detail=public(str(error))[:_LONGEST_TRACEBACK])
    return as_error(blank, error)


def as_error(blank: Result, error: BaseException) -> Result:
    trace = traceback.TracebackException.from_exception(error)
    # The frames that led to the kernel say nothing about it.
    while len(trace.stack) > 1 and trace.stack[0].filename.startswith(_PACKAGE):
        del trace.stack[0]
    text = public("".join(trace.format()).rstrip())
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    own = [f for f in trace.stack if not (is_installed(Path(f.filename)) or _PACKAGE in f.filename)]
    place = f"at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    return replace(blank, status=ERROR, reason=type(error).__name__, detail=text, symptom=place)

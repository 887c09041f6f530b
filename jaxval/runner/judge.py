"""From an output, or an exception, to a result."""

import traceback
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import jaxval
from jaxval.bounds.model import Model
from jaxval.cases.generate import is_ordinary
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.case import Case
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import Violation
from jaxval.core.quantized import QArray, values_of
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, PASS, UNSUPPORTED, Mismatch, Result
from jaxval.report.location import describe_location
from jaxval.report.picture import picture_of
from jaxval.runner.examine import Arrays, as_tuple, examine

WRONG_VALUES = "wrong values"
FLUSHED = "subnormals are flushed to zero, which subnormals='any' accepts"
_PACKAGE = str(Path(jaxval.__file__).parent)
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
    try:
        outputs = checked_arrays(output, operator.output_specs(call))
    except Violation as violation:
        return from_exception(blank, violation)
    digest = 0
    for array in outputs:
        digest = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, digest)
    strict = replace(model, subnormals="keep")
    finding, notes = examine(operator, call, outputs, strict), blank.notes
    if finding.wrong is not None and model != strict and call.dtype not in QUANTIZED:
        finding = examine(operator, call, outputs, model)
        if finding.wrong is None:
            notes = (*notes, FLUSHED)
    fields: dict[str, Any] = {
        "share": finding.worst.share,
        "digest": f"{digest:08x}",
        "notes": notes,
    }
    if finding.wrong is not None:
        where = describe_location(finding.wrong, call.attrs.get("layout"))
        where = f"in output {finding.output}, {where}" if len(outputs) > 1 else where
        count = int(np.count_nonzero(finding.wrong))
        picture = picture_of(finding.wrong, call.attrs.get("layout"))
        mismatch = Mismatch(count, finding.wrong.size, *finding.worst[1:], where, picture)
        return replace(blank, status=FAIL, reason=WRONG_VALUES, mismatch=mismatch, **fields)
    if finding.saturated or not finding.telling:
        why = (
            "every output is saturated"
            if finding.saturated
            else "an all-zero output would pass too"
        )
        return replace(blank, status=INCONCLUSIVE, detail=why, **fields)
    idle = [i for i, array in enumerate(outputs) if i not in finding.telling and array.any()]
    if blank.ordinary:
        fields["notes"] += tuple(f"an all-zero output {i} would pass too" for i in idle)
    return replace(blank, status=PASS, **fields)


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
    if array.dtype != spec.storage:
        raise Violation("wrong dtype", f"wrong dtype: got {array.dtype}, expected {spec.storage}")
    if isinstance(output, QArray) and output.qinfo != spec.qinfo:
        raise Violation("wrong qinfo", f"wrong qinfo: got {output.qinfo}, expected {spec.qinfo}")
    return array


def from_exception(blank: Result, error: BaseException) -> Result:
    if isinstance(error, Violation):
        return replace(blank, status=FAIL, reason=error.reason, detail=error.detail)
    if isinstance(error, NotImplementedError):
        return replace(blank, status=UNSUPPORTED, detail=str(error)[:_LONGEST_TRACEBACK])
    trace = traceback.TracebackException.from_exception(error)
    # The frames that led to the kernel say nothing about it.
    while len(trace.stack) > 1 and trace.stack[0].filename.startswith(_PACKAGE):
        del trace.stack[0]
    text = "".join(trace.format()).rstrip()
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return replace(blank, status=ERROR, reason=type(error).__name__, detail=text)

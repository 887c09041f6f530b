"""The one function that turns an output into a result. The package's docstring lists its steps."""

import zlib
from dataclasses import replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.generate import is_dense
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.encoding import compact
from jaxval.core.errors import Violation
from jaxval.core.grounds import Grounds
from jaxval.core.quantized import QArray
from jaxval.core.result import ERROR, INCONCLUSIVE, Result
from jaxval.core.threads import in_threads
from jaxval.verdict.assessment import Attempt, named_specs
from jaxval.verdict.contract import Arrays, checked_arrays
from jaxval.verdict.diagnosis import Diagnoser
from jaxval.verdict.matching import Matcher
from jaxval.verdict.outcomes import from_exception

_CHUNK = 2**23
"""In bytes. A larger output is digested in threads."""


def judge(
    blank: Result,
    operator: Operator,
    call: Call,
    output: object,
    model: Model,
    matcher: Matcher | None = None,
    diagnoser: Diagnoser | None = None,
    is_as_generated: bool = True,
) -> Result:
    """`blank`, filled in with the verdict on `output`: what a kernel returned, now on the host.

    The `matcher` and the `diagnoser` remember what earlier outputs of the same kernel have shown,
    which spares most of their work. If either is None, its step is left out. A call that is no
    longer as its case generated it, as when it is shrunk, is not for the second judge.
    """
    specs = named_specs(operator, call)
    try:
        outputs = checked_arrays(output, specs)
    except Violation as violation:
        return from_exception(blank, violation)
    is_random = is_as_generated and (blank.case is None or is_dense(blank.case))
    attempt = Attempt(
        replace(blank, digest=_digest(outputs)), operator, call, outputs, model, is_random
    )
    result, found = attempt.assessed()
    if matcher and specs[0].qinfo:
        matched, refuted = matcher.match(operator, call, outputs[0])
        result = replace(result, arithmetics=matched, refuted=refuted)
    return diagnoser.diagnosed(result, attempt, found) if diagnoser else result


def judge_alone(operator: Operator, call: Call, output: object, model: Model) -> Result:
    """`judge` for an output that is part of no run, and so must meet the rule for ok by itself."""
    name = f"{operator.name}/{call.dtype}/{compact(call.shapes)}/given"
    layout = call.attrs.get("layout", "")
    blank = Result(name, operator.name, call.dtype, ERROR, ordinary=True, layout=layout)
    try:
        output = operator.as_outputs(output, call) if operator.as_outputs else output
    except Violation as violation:
        return from_exception(blank, violation)
    result = judge(blank, operator, call, output, model, Matcher(), Diagnoser())
    # The user chose these inputs, so they count as ordinary even if no output is finite.
    if result.ok and (gaps := Grounds().add(replace(result, ordinary=True)).gaps):
        return replace(result, status=INCONCLUSIVE, detail=gaps[0].what)
    return result


def fingerprint(output: object) -> object:
    """Equal for two outputs on the host only if they would be judged alike."""
    if isinstance(output, tuple):
        return tuple(map(fingerprint, output))
    if isinstance(output, QArray):
        return output.qinfo, fingerprint(output.values)
    if isinstance(output, np.ndarray) and not output.dtype.hasobject:
        return output.shape, output.dtype, _digest((output,))
    return object()


def _digest(outputs: Arrays) -> str:
    crc = 0
    for array in outputs:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if len(data) > _CHUNK:
            chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
            data = np.array(list(in_threads(zlib.crc32, chunks)), "<u4").data
        crc = zlib.crc32(data, crc)
    return f"{crc:08x}"

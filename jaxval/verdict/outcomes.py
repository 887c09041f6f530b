"""Results for which there is no output to judge: not yet, or because the kernel raised."""

import traceback
from dataclasses import replace
from pathlib import Path

from jaxval.cases.generate import is_ordinary
from jaxval.catalog import Operator
from jaxval.core.case import Case
from jaxval.core.errors import Violation
from jaxval.core.privacy import public
from jaxval.core.result import ERROR, FAIL, UNSUPPORTED, Result
from jaxval.targets.importing import is_installed

_PACKAGE = str(Path(__file__).parents[1])
_LONGEST_TRACEBACK = 6000


def pending(operator: Operator, case: Case) -> Result:
    """A blank result, which says only which case it is about. It is an error until it is judged."""
    program = case.program
    layout = (operator.defaults | dict(program.attrs)).get("layout", "")
    ordinary = is_ordinary(case)
    return Result(
        case.id, program.op, program.dtype, ERROR, ordinary=ordinary, layout=layout, case=case
    )


def from_exception(blank: Result, error: BaseException) -> Result:
    """A failure if the kernel broke its contract, unsupported if it declined, or else an error."""
    if isinstance(error, Violation):
        return replace(blank, status=FAIL, reason=error.reason, detail=public(error.detail))
    if isinstance(error, NotImplementedError):
        return replace(blank, status=UNSUPPORTED, detail=public(str(error))[:_LONGEST_TRACEBACK])
    return as_error(blank, error)


def as_error(blank: Result, error: BaseException) -> Result:
    """An error with its traceback. Its symptom is the last line of the user's own that ran."""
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

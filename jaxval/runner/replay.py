"""Runs a saved case again."""

from dataclasses import replace

from jaxval import catalog
from jaxval.api.checking import compare
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.case import CALL, JIT
from jaxval.core.errors import require
from jaxval.core.result import ERROR, Result
from jaxval.runner.investigate import attempt
from jaxval.runner.pool import Pool
from jaxval.runner.process import Crash
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.targets.naming import Kernel


def replay_case(
    saved: SavedCase,
    kernel: Kernel | str | None,
    arrays: str | None = None,
    device: str | None = None,
) -> Result:
    """A file names its kernel for people to read. Only the caller's `kernel` is ever imported."""
    original = saved.result
    if saved.attachment:
        from jaxval.frontends.stored import revived

        operator, kernel = revived(saved, kernel)
    else:
        operator = catalog.lookup_stored(original.op)
    call = operator.bind(saved.call.inputs, saved.call.attrs)
    if kernel is None and (saved.kernel or original.case is None):
        require(
            saved.outputs,
            f"the case holds no output: name its kernel, {saved.kernel}, with --kernel",
        )
        output = saved.outputs if len(saved.outputs) > 1 else saved.outputs[0]
        result = compare(operator, output, *call.inputs, **saved.model.declared(), **call.attrs)
        note = f"this judges the saved output of {saved.kernel}; --kernel runs a kernel again"
        if not result.failed and original.failed:
            result = original  # the fault was not in the output: a changed input, say
        return replace(result, id=original.id, notes=(*result.notes, note))
    require(original.case, "the file does not say how its case was run")
    assert original.case
    if kernel and not saved.kernel and original.case.program.mode == JIT:
        program = replace(original.case.program, mode=CALL)
        original = replace(original, case=replace(original.case, program=program))
    settings = Settings(
        ops=(operator,),
        kernel=kernel,
        dtypes=(original.dtype,),
        model=saved.model,
        arrays=arrays or (saved.arrays if kernel and saved.kernel else None),
        device=device,
        switches=saved.configuration,
    )
    pool = Pool(settings)
    try:
        return pool.with_session(_attempt, original, call)
    except Crash as crash:
        return Result(original.id, original.op, original.dtype, ERROR, crash.reason, str(crash))
    finally:
        pool.close()


def _attempt(session: Session, original: Result, call: Call) -> Result:
    return attempt(session, original, call)[0]

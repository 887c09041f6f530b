"""Runs a saved case again."""

import functools
from dataclasses import replace

from jaxval import catalog
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.case import CALL, JIT
from jaxval.core.errors import UsageError, require
from jaxval.core.result import ERROR, Result
from jaxval.runner.pool import Pool
from jaxval.runner.process import Crash
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.runner.trial import retried
from jaxval.targets.naming import Kernel
from jaxval.verdict.contract import as_returned
from jaxval.verdict.judge import judge_alone

_ONLY_A_PATCH = (
    "the case is large, so only a patch of each output was judged: check the kernel again"
)


def replay_case(
    saved: SavedCase,
    kernel: Kernel | str | None,
    arrays: str | None = None,
    device: str | None = None,
) -> Result:
    """A file names its kernel for people to read. Only the caller's `kernel` is ever imported."""
    original = saved.result
    if saved.attachment:
        from jaxval.frontends.stored import revived  # it loads JAX

        operator, kernel = revived(saved, kernel)
    else:
        operator = catalog.lookup_stored(original.op)
    call = operator.bind(saved.call.inputs, saved.call.attrs)
    if kernel is None and (saved.kernel or original.case is None):
        advice = f"name its kernel, {saved.kernel}, with --kernel"
        require(saved.outputs, f"the case holds no output: {advice}")
        result = judge_alone(operator, call, as_returned(saved.outputs), saved.model)
        note = f"this judges the saved output of {saved.kernel}; --kernel runs a kernel again"
        if not result.failed and original.failed:
            result = original  # the fault was not in the output: a changed input, say
        return replace(result, id=original.id, source=original.source).with_note(note)
    if original.case is None:
        raise UsageError("the file does not say how its case was run")
    if kernel and not saved.kernel and original.case.program.mode == JIT:
        # Our own operator was jitted, but a user's kernel is simply called.
        program = replace(original.case.program, mode=CALL)
        original = replace(original, case=replace(original.case, program=program))
    settings = Settings(
        ops=(operator,),
        kernel=kernel,
        dtypes=() if saved.attachment else (original.dtype,),
        model=saved.model,
        arrays=arrays or (saved.arrays if kernel and saved.kernel else None),
        device=device,
        switches=saved.configuration,
    )
    pool = Pool(settings)
    try:
        result = pool.with_session(_run_again, original, call)
        return result.with_note(_ONLY_A_PATCH) if operator.patches else result
    except Crash as crash:
        return Result(original.id, original.op, original.dtype, ERROR, crash.reason, str(crash))
    finally:
        pool.close()


def _run_again(session: Session, original: Result, call: Call) -> Result:
    assert original.case
    return retried(functools.partial(session.trial, original.case.program), original, call)[0]

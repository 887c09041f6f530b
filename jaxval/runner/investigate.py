"""From a failure to a small saved case, and from a saved case back to a result."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.cases.generate import make_call
from jaxval.cases.saved import SavedCase
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.case import DYNAMIC, IN_PLACE
from jaxval.core.encoding import compact
from jaxval.core.quantized import QArray, values_of, with_values
from jaxval.core.result import Result
from jaxval.reproducer.choice import tested_script, untested_script
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.runner.shrink import shrink
from jaxval.runner.trial import Leads
from jaxval.targets import configuration
from jaxval.targets.device import Device
from jaxval.targets.direct import Target
from jaxval.targets.interface import Interface
from jaxval.targets.naming import kernel_name
from jaxval.verdict.examine import as_tuple
from jaxval.verdict.judge import pending


def unshrunk(
    settings: Settings, failure: Result, interface: Interface, environment: dict[str, Any]
) -> SavedCase:
    """The case as it was generated. The kernel is neither imported nor called."""
    saved = _generated(settings, failure, environment)
    operator = settings.operators()[failure.op]
    kernel: Any = settings.kernel_for(failure.op)
    kernel = operator.kernel() if kernel is None else kernel
    device = Device(**environment["device"], library=interface.arrays)
    target = Target(operator, kernel, interface, device)
    with configuration.adopted(saved.configuration):
        saved = _completed(saved, operator)
        return replace(saved, reproducer=untested_script(target, saved))


def _completed(saved: SavedCase, operator: Operator) -> SavedCase:
    call, defaults = saved.call, operator.defaults
    attrs = [f"{n}={compact(v)}" for n, v in call.attrs.items() if v != defaults.get(n, ...)]
    return replace(
        saved,
        attachment=operator.attachment(saved.call, saved.model),
        input_names=tuple(map(operator.input_name, range(len(saved.call.inputs)))),
        description=", ".join(
            [operator.describe_sizes(call.shapes) or compact(call.shapes), *attrs]
        ),
    )


def _generated(settings: Settings, failure: Result, environment: dict[str, Any]) -> SavedCase:
    assert failure.case
    call = make_call(settings.operators()[failure.op], failure.case)
    chosen = settings.kernel_for(failure.op)
    return SavedCase(
        failure,
        call,
        (),
        settings.model,
        None if chosen is None else kernel_name(chosen),
        environment["arrays"],
        address=chosen if isinstance(chosen, str) else settings.address,
        configuration=configuration.among(environment["flags"]),
    )


def shrunk(session: Session, failure: Result) -> SavedCase:
    """The smallest call found that fails for the same reason, and by the same cause."""
    with session.surroundings():
        return _shrunk(session, failure)


def _shrunk(session: Session, failure: Result) -> SavedCase:
    saved = _generated(session.settings, failure, session.environment)
    assert failure.case

    def fails(call: Call) -> bool:
        nonlocal saved
        # Once the process is unusable every smaller case fails too, and that proves nothing.
        if session.health.is_lost:
            return False
        result, output = attempt(session, failure, call)
        if (result.status, result.reason) != (failure.status, failure.reason):
            return False
        if failure.cause and result.cause != failure.cause:
            return False
        if failure.mismatch is None and _last_words(result) != _last_words(failure):
            return False
        saved = replace(saved, result=result, call=call, outputs=_copied(output))
        return True

    # Exports and donated buffers hold for their own shapes only.
    reshape = failure.case.program.mode not in (DYNAMIC, IN_PLACE)
    operator = session.operators[failure.op]
    if fails(saved.call):
        shrink(operator, saved.call, fails, session.settings.pins, reshape)
    saved = _completed(saved, operator)
    script = untested_script if session.health.is_lost else tested_script
    return replace(saved, reproducer=script(session.target(failure.op), saved))


def attempt(session: Session, original: Result, call: Call) -> tuple[Result, Any]:
    """Runs `call` in the way that the case of `original` was run."""
    assert original.case
    blank = replace(pending(session.operators[original.op], original.case), ordinary=True)
    return session.trial(original.case.program, Leads({original.cause})).attempt(
        blank, call, bool(original.cause)
    )


def _last_words(result: Result) -> str:
    """The end of a message without its numbers, which tells one exception from another."""
    return "".join(filter(str.isalpha, result.detail.rpartition("\n")[2]))


def _copied(output: Any) -> tuple[Any, ...]:
    outputs = as_tuple(output)
    if not all(isinstance(each, np.ndarray | QArray) for each in outputs):
        return ()
    return tuple(with_values(each, np.array(values_of(each))) for each in outputs)

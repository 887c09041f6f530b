"""Runs the cases of one program, outside any pack, and has their outputs judged."""

from collections.abc import Callable
from dataclasses import replace

from jaxval.bounds.model import Model
from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Case, Program
from jaxval.core.errors import KERNEL_ERRORS, Violation
from jaxval.core.result import ERROR, UNSUPPORTED, Result
from jaxval.runner.declining import declined_by_value, is_blind_to_codes, takes_other_values
from jaxval.runner.health import Health
from jaxval.targets.direct import Target, call_directly
from jaxval.verdict.diagnosis import Diagnoser, Leads
from jaxval.verdict.judge import judge
from jaxval.verdict.matching import Matcher
from jaxval.verdict.outcomes import as_error, from_exception, pending


class Caller:
    """Calls the kernel as one program asks. It compiles when first needed, and then only once."""

    def __init__(self, target: Target, program: Program, health: Health) -> None:
        self.target, self.health, self._program = target, health, program
        self.subject = f"a case of {program.id}"
        """What is blamed if a call leaves the process unusable."""
        self._compiled: Callable[[Call], object] | BaseException | None = None

    def __call__(self, call: Call) -> object:
        """The output, on the host."""
        try:
            output = self._output(call)
        except (NotImplementedError, Violation):
            raise
        except KERNEL_ERRORS as error:
            self.health.has_raised(error, self.subject)
            raise
        self.health.has_worked(lambda: self._output(call), call.elements)
        return output

    def _output(self, call: Call) -> object:
        mode = self._program.mode
        if mode == CALL or self.target.device.library != "jax":
            return call_directly(self.target, call, mode == IN_PLACE)
        if self._compiled is None:
            from jaxval.targets.compiled import compile_alone  # it loads JAX

            try:
                self._compiled = compile_alone(self.target, self._program, call)
            except KERNEL_ERRORS as error:
                self._compiled = error
        if isinstance(self._compiled, BaseException):
            raise self._compiled
        return self._compiled(call)


class Trial:
    """Gives the results of one program.

    Args:
        is_one_of_many: the program has several cases, and so has the run.
        has_unasked_codes: a user's kernel gets codes here only because no dtypes were named.
    """

    def __init__(
        self,
        caller: Caller,
        model: Model,
        leads: Leads,
        is_one_of_many: bool = True,
        has_unasked_codes: bool = False,
    ) -> None:
        self.caller, self.operator, self._model = caller, caller.target.operator, model
        self._diagnoser = Diagnoser(leads, caller, is_one_of_many)
        self._has_unasked_codes, self._is_blind_to_codes = has_unasked_codes, False
        self._accepted: Call | None = None

    def result(self, case: Case, call: Call, packed: object, matcher: Matcher | None) -> Result:
        """The verdict on the output from a pack. Without one, or if that fails, it runs alone."""
        self.caller.subject = f"the case {case.id}"
        blank = pending(self.operator, case)
        if packed is None:
            return self.run(blank, call, matcher)[0]
        in_pack = self.judge(blank, call, packed, matcher, diagnose=False)
        if not in_pack.failed:
            return in_pack
        alone, _ = self.run(blank, call, matcher)
        packed_outcome = in_pack.status
        if in_pack.digest != alone.digest or not alone.failed:
            packed_outcome += f" ({in_pack.mismatch or in_pack.detail})".replace("\n", "; ")
        return alone.with_note(f"in a pack: {packed_outcome}; alone: {alone.status}")

    def run(
        self, blank: Result, call: Call, matcher: Matcher | None = None, diagnose: bool = True
    ) -> tuple[Result, object]:
        """Calls the kernel. Returns the result, and the output if there is one."""
        try:
            output = self.caller(call)
        except KERNEL_ERRORS as error:
            return self._from_exception(blank, call, error), None
        self._accepted = call
        return self.judge(blank, call, output, matcher, diagnose), output

    def judge(
        self,
        blank: Result,
        call: Call,
        output: object,
        matcher: Matcher | None = None,
        diagnose: bool = True,
    ) -> Result:
        diagnoser = self._diagnoser if diagnose else None
        return judge(blank, self.operator, call, output, self._model, matcher, diagnoser)

    def _from_exception(self, blank: Result, call: Call, error: BaseException) -> Result:
        if isinstance(error, NotImplementedError):
            if takes_other_values(self.caller, call, self._accepted):
                return declined_by_value(as_error(blank, error))
        elif self._has_unasked_codes and not isinstance(error, Violation):
            is_usable, target = not self.caller.health.is_lost, self.caller.target
            if is_usable and (self._is_blind_to_codes or is_blind_to_codes(target, call)):
                self._is_blind_to_codes = True
                detail = "the kernel does not take a QArray"
                return replace(blank, status=UNSUPPORTED, detail=detail)
        return from_exception(blank, error)


TrialMaker = Callable[[Leads], Trial]
"""Makes a fresh trial of one program, which may then be given other shapes than before."""


def retried(new_trial: TrialMaker, old: Result, call: Call) -> tuple[Result, object]:
    """Runs `call` in place of the inputs of `old`, and looks for a cause only if that had one."""
    blank = Result(old.id, old.op, old.dtype, ERROR, ordinary=True, layout=old.layout)
    blank = replace(blank, case=old.case, source=old.source)
    return new_trial(Leads({old.cause})).run(blank, call, diagnose=bool(old.cause))

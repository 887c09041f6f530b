"""Runs one program on its own, and finds the likely cause of what goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Case, Program
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import KERNEL_ERRORS, Violation
from jaxval.core.result import UNSUPPORTED, Result
from jaxval.runner.declining import declined_by_value, is_blind_to_codes, takes_other_values
from jaxval.runner.health import Health
from jaxval.runner.settings import Settings
from jaxval.targets.direct import Target, call_directly
from jaxval.verdict.diagnosis import Evidence
from jaxval.verdict.examine import Arrays
from jaxval.verdict.judge import as_error, checked_arrays, from_exception, judge, pending
from jaxval.verdict.matching import Matcher

Run = Callable[[Call], Any]
# Which of a program's failures may get a search through every cause, and how many searches a batch
# may waste. A large case counts for more.
_SEARCHED, _WASTED_SEARCHES, _ELEMENTS_A_SEARCH = (1, 4), 4, 30_000


@dataclass
class Leads:
    """The causes found in a batch, which its later failures try first."""

    causes: set[str] = field(default_factory=set)
    wasted: int = 0


class Trial:
    """One program on its own. It is compiled when first needed, and then only once."""

    def __init__(
        self, settings: Settings, target: Target, program: Program, leads: Leads, health: Health
    ) -> None:
        self._settings, self._target, self._program = settings, target, program
        self.operator = self._target.operator
        self._compiled: Run | BaseException | None = None
        self._leads, self._failures = leads, 0
        self._probes: dict[str, Any] = {}
        self._health, self._subject = health, f"a case of {program.id}"
        self._accepted: Call | None = None
        self._is_blind = False

    def result(self, case: Case, call: Call, packed: Any, matcher: Matcher) -> Result:
        self._subject = f"the case {case.id}"
        result, output = self._packed_or_alone(pending(self.operator, case), call, packed)
        if self._target.interface.own:
            return result
        return matcher.marked(result, self.operator, call, output)

    def _packed_or_alone(self, blank: Result, call: Call, packed: Any) -> tuple[Result, Any]:
        """The verdict on the output from a pack. Without one, or if that fails, it runs alone."""
        if packed is None:
            return self.attempt(blank, call)
        in_pack = judge(blank, self.operator, call, packed, self._settings.model)
        if not in_pack.failed:
            return in_pack, packed
        alone, output = self.attempt(blank, call)
        differs = in_pack.digest != alone.digest or not alone.failed
        summary = str(in_pack.mismatch or in_pack.detail).replace("\n", "; ")
        note = f"in a pack: {in_pack.status}{f' ({summary})' * differs}; alone: {alone.status}"
        return replace(alone, notes=(*alone.notes, note)), output

    def attempt(self, blank: Result, call: Call, diagnose: bool = True) -> tuple[Result, Any]:
        """The result of `call`, and the output if there is one."""
        try:
            output = self._run(call)
        except KERNEL_ERRORS as error:
            return self._from_exception(blank, call, error), None
        self._accepted = call
        result = judge(blank, self.operator, call, output, self._settings.model)
        if result.mismatch and diagnose:
            result = replace(
                result, cause=self._cause(call, output, result.mismatch.wrong, result.share)
            )
        return result, output

    def _run(self, call: Call) -> Any:
        try:
            output = self._call(call)
        except (NotImplementedError, Violation):
            raise
        except KERNEL_ERRORS as error:
            self._health.has_raised(error, self._subject)
            raise
        self._health.has_worked(lambda: self._call(call), call.elements)
        return output

    def _call(self, call: Call) -> Any:
        mode = self._program.mode
        if mode == CALL or self._target.device.library != "jax":
            return call_directly(self._target, call, mode == IN_PLACE)
        if self._compiled is None:
            from jaxval.targets.compiled import compile_alone

            try:
                self._compiled = compile_alone(self._target, self._program, call)
            except KERNEL_ERRORS as error:
                self._compiled = error
        if isinstance(self._compiled, BaseException):
            raise self._compiled
        return self._compiled(call)

    def _from_exception(self, blank: Result, call: Call, error: BaseException) -> Result:
        if isinstance(error, NotImplementedError):
            if takes_other_values(self._run, call, self._accepted):
                return declined_by_value(as_error(blank, error))
        elif self._is_unasked(error) and self._is_blind_to_codes(call):
            return replace(blank, status=UNSUPPORTED, detail="the kernel does not take a QArray")
        return from_exception(blank, error)

    def _is_blind_to_codes(self, call: Call) -> bool:
        self._is_blind = self._is_blind or is_blind_to_codes(self._target, call)
        return self._is_blind

    def _is_unasked(self, error: BaseException) -> bool:
        """Whether a user's kernel raised on codes that it got only by default."""
        is_default = self._program.dtype in QUANTIZED and not self._settings.dtypes
        is_users = not (self._target.interface.own or self._settings.target)
        return (
            is_default and is_users and not (isinstance(error, Violation) or self._health.is_lost)
        )

    def _cause(self, call: Call, output: Any, wrong: int, share: float) -> str:
        specs = self.operator.output_specs(call)

        def rerun(other: Call) -> Arrays | None:
            try:
                return checked_arrays(self._run(other), specs)
            except KERNEL_ERRORS:
                return None

        # A kernel may hand back the same buffer on every call.
        outputs = tuple(array.copy() for array in checked_arrays(output, specs))
        model, leads = self._settings.model, self._leads
        evidence = Evidence(
            self.operator,
            call,
            outputs,
            model,
            wrong,
            rerun,
            share,
            self._probes,
            shown=leads.causes,
            is_one_of_many=True,
        )
        cause = evidence.cause(frozenset(leads.causes))
        self._failures += 1
        if not cause and self._failures in _SEARCHED and leads.wasted < _WASTED_SEARCHES:
            cause = evidence.cause()
            leads.wasted += 0 if cause else 1 + call.elements // _ELEMENTS_A_SEARCH
        leads.causes.add(cause)
        return cause

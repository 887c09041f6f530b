"""Hands a kernel the inputs of a case again, in other ways, and finds the faults of memory.

docs/memory.md tells what each way is for.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxval.core import handovers as ways
from jaxval.core.call import Call
from jaxval.core.errors import KERNEL_ERRORS, Violation
from jaxval.core.grounds import listing
from jaxval.core.handovers import Handover
from jaxval.core.result import Result
from jaxval.runner.caller import Caller
from jaxval.targets.handing import as_handed, viewed_inputs
from jaxval.verdict.comparison import is_valid
from jaxval.verdict.judge import fingerprint
from jaxval.verdict.outcomes import as_error, from_exception

RAISES_ON_VIEWS = "the kernel raises on some views that are not contiguous, which is fine"
BITS_VARY = "the output's bits vary from call to call, within the bound"
_ADVICE = "If it is never handed a view, add assume='contiguous'"
_NOT_JUDGED = {
    ways.POISONED: "the kernel raises when what it allocates is poisoned, so that was not judged",
    ways.REUSED: "the kernel raises when its input buffers are reused, so that was not judged",
    ways.DONATED: "the kernel raises when its inputs are donated, so that was not judged",
    **dict.fromkeys(
        ways.REPEATS, "a large tensor was not judged: the kernel raises, or time or memory is short"
    ),
    ways.FAR: "offsets past 2^31 were not judged: the kernel raises, or memory is short",
}
_CAUSES = {
    ways.GIVEN: "it ignores the strides of a given array, and is right on a contiguous copy",
    ways.REUSED: "it keeps something by the address of an input, whose values have changed",
    ways.DONATED: "it is wrong once its inputs are donated",
    **dict.fromkeys(ways.REPEATS, "it is wrong on a large tensor, and right on a few of its rows"),
    ways.FAR: "it is wrong on a view with huge strides: an offset may overflow 32 bits",
}
_STRIDES = "it ignores strides: it is wrong on a view, and right on a contiguous copy"
_EQUAL_ROWS = "it is wrong where rows are equal, as in a broadcast, even on a contiguous copy"
_UNSET = "it reads memory that it has allocated and never set"
_STRAY_READ = "it reads outside its inputs"
_RACE = "its result changes from call to call on the same inputs"

Judge = Callable[[Call, object, Handover | None], Result]
"""Takes a call, its output and, if a failure is to be diagnosed, how to hand over more calls."""


@dataclass
class Examiner:
    """Works on one case. `blank` is its result before it was judged."""

    caller: Caller
    judge: Judge
    blank: Result
    call: Call
    output: object
    """Of the plain call, until a handover fails. It is then of that."""

    def __post_init__(self) -> None:
        self._plain = fingerprint(self.output)
        self._passing: dict[object, bool] = {}
        """By fingerprint, whether an output for `call` passes."""

    def examined(self, plain: Result, handovers: tuple[Handover, ...]) -> Result:
        """`plain` with what the `handovers` add. A fault outweighs any imprecision."""
        result, notes = plain, dict.fromkeys(plain.notes)
        for handover in handovers:
            found, output = self._tried(handover, notes)
            if found is None:
                continue
            if not found.imprecision:
                self.output = output
                return self._blamed(found, handover)
            if not result.failed:
                result, self.output = replace(found, handover=handover), output
        return result if result.failed else replace(result, notes=tuple(notes))

    def explained(self, failure: Result) -> Result:
        """A failure of the plain call, with its cause if that lies in memory."""
        if failure.reason == "stray write":
            return replace(failure, handover=ways.PLAIN)
        if not failure.mismatch or self.caller.target.device.library == "jax":
            return failure
        self._passing[self._plain] = False
        if self.caller.has_given_views and self._passes(Handover(ways.CONTIGUOUS)):
            cause = _CAUSES[ways.GIVEN]
            return _with_cause(failure, ways.PLAIN, cause).with_note(_ADVICE)
        poisoned = Handover(ways.POISONED)
        if not (cause := self._poison_cause(poisoned)):
            return failure
        # What the plain call has read was there by chance, and no reproducer could repeat it.
        found, output = self._tried(poisoned, {})
        if found is not None:
            failure, self.output = found, output
        return _with_cause(failure, poisoned, cause)

    def _tried(self, handover: Handover, notes: dict[str, None]) -> tuple[Result | None, object]:
        """The failure, if there is one, and its output."""
        operator, kind = self.caller.target.operator, handover.kind
        call = as_handed(operator, self.call, handover, self.caller.is_in_place)
        if call is not self.call and not is_valid(operator, call):
            return None, None
        try:
            if kind in ways.REPEATS:
                return self._on_giants(kind, notes)
            usual = self._plain
            if call is not self.call:
                usual = fingerprint(output := self.caller(call))
                if (found := self.judge(call, output, ways.PLAIN)).failed and not found.imprecision:
                    return replace(found, cause=_EQUAL_ROWS), output
            output = self.caller(call, handover)
        except Violation as violation:
            return from_exception(self.blank, violation), None
        except KERNEL_ERRORS as error:
            if self.caller.health.is_lost:
                return as_error(self.blank, error), None
            notes[_NOT_JUDGED.get(kind, RAISES_ON_VIEWS)] = None
            return None, None
        if fingerprint(output) == usual:
            return None, None
        if (found := self.judge(call, output, handover)).failed:
            return found, output
        if kind == ways.POISONED:
            notes[BITS_VARY] = None
        return None, None

    def _on_giants(self, kind: str, notes: dict[str, None]) -> tuple[Result | None, object]:
        passed, elements = {self._plain}, 0
        for elements, samples in self.caller.giants(self.call, ways.REPEATS[kind]):
            for row, output in samples:
                if fingerprint(output) not in passed:
                    if (found := self.judge(self.call, output, ways.PLAIN)).failed:
                        place = f"indices count from row {row:,}, among {elements:,} elements"
                        return found.with_note(place), output
                    passed.add(fingerprint(output))
        if elements and kind == ways.GIANT:
            notes[f"a tensor of {elements:,} elements was judged on sampled rows"] = None
        return None, None

    def _blamed(self, failure: Result, handover: Handover) -> Result:
        operator, kind = self.caller.target.operator, handover.kind
        views = viewed_inputs(operator, handover, self.call.shapes, self.caller.is_in_place)
        if failure.cause == _EQUAL_ROWS:
            return replace(failure, handover=handover)
        if views and failure.mismatch and kind != ways.BROADCAST and self._is_erratic(handover):
            return _with_cause(failure, handover, _RACE)
        if views:
            names = listing(map(operator.input_name, views))
            failure = failure.with_note(f"{names} came as {ways.VIEWS[kind].words}. {_ADVICE}")
        if not failure.mismatch:
            return replace(failure, handover=handover)
        if kind == ways.POISONED:
            return _with_cause(failure, handover, self._poison_cause(handover) or _RACE)
        return _with_cause(failure, handover, _CAUSES.get(kind, _STRIDES))

    def _is_erratic(self, failing: Handover) -> bool:
        """Whether the handover is not what decides, so that it must not be blamed."""
        return any(self._passes(failing) or not self._passes(ways.PLAIN) for _ in range(2))

    def _poison_cause(self, poisoned: Handover) -> str:
        """Empty unless the kernel is right with zeros in place of the poison, and only then."""
        cleared = poisoned._replace(kind=ways.CLEARED)
        trials = (cleared, poisoned, cleared, poisoned)  # twice, or a race would often fit
        if not all(self._passes(each) == (each is cleared) for each in trials):
            return ""
        is_unset = not self._passes(poisoned._replace(kind=ways.GUARDS_CLEARED))
        return _UNSET if is_unset else _STRAY_READ

    def _passes(self, handover: Handover) -> bool:
        try:
            output = self.caller(self.call, handover)
        except KERNEL_ERRORS:
            return False
        if (key := fingerprint(output)) not in self._passing:
            self._passing[key] = not self.judge(self.call, output, None).failed
        return self._passing[key]


def _with_cause(failure: Result, handover: Handover, cause: str) -> Result:
    return replace(failure, handover=handover, cause=cause, imprecision=None)

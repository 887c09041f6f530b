"""Runs the cases of one program, outside any pack, and has their outputs judged.

Whether a kernel does not support a case or fails at it is settled by calling it again, never by
the words of its exception.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.core.call import Call
from jaxval.core.case import Case
from jaxval.core.dtypes import is_float
from jaxval.core.errors import KERNEL_ERRORS, Violation
from jaxval.core.handovers import CONTIGUOUS, PLAIN, Handover
from jaxval.core.quantized import Array, HostTensor, QArray, values_of, with_values
from jaxval.core.result import ERROR, UNSUPPORTED, Result
from jaxval.runner.caller import Caller
from jaxval.runner.memory import RAISES_ON_VIEWS, Examiner
from jaxval.targets.direct import Target, copied, to_device
from jaxval.verdict.diagnosis import Diagnoser, Leads
from jaxval.verdict.judge import judge
from jaxval.verdict.matching import Matcher
from jaxval.verdict.outcomes import as_error, from_exception, pending

BY_VALUE = (
    "it takes other values of the same shapes and attributes. A kernel may decline dtypes, shapes, "
    "attributes and quantizations, but not the values in a tensor"
)


@dataclass
class Trial:
    """Gives the results of one program."""

    caller: Caller
    model: Model
    leads: Leads
    matcher: Matcher | None = None
    is_one_of_many: bool = True
    """The program has several cases, and so has the run."""
    has_unasked_codes: bool = False
    """A user's kernel gets codes here only because no dtypes were named."""
    is_as_generated: bool = True

    def __post_init__(self) -> None:
        self.operator = self.caller.target.operator
        self._diagnoser = Diagnoser(self.leads, self.caller, self.is_one_of_many)
        self._is_blind_to_codes = self._declines_given_views = False
        self._accepted: Call | None = None

    def result(self, case: Case, call: Call, packed: object) -> Result:
        """The verdict on the output from a pack. Without one, or if that fails, it runs alone."""
        self.caller.subject = f"the case {case.id}"
        blank = pending(self.operator, case)
        if packed is None:
            return self.run(blank, call)[0]
        in_pack = self.judge(blank, call, packed, diagnose=False)
        if not in_pack.failed:
            return self._with_memory(blank, in_pack, call, packed)[0]
        alone, _ = self.run(blank, call)
        packed_outcome = in_pack.status
        if in_pack.digest != alone.digest or not alone.failed:
            packed_outcome += f" ({in_pack.mismatch or in_pack.detail})".replace("\n", "; ")
        return alone.with_note(f"in a pack: {packed_outcome}; alone: {alone.status}")

    def run(self, blank: Result, call: Call, diagnose: bool = True) -> tuple[Result, object]:
        """Calls the kernel. Returns the result, and the output if there is one."""
        try:
            output = self._called(call)
        except KERNEL_ERRORS as error:
            result, output = self._from_exception(blank, call, error), None
        else:
            self._accepted = call
            result = self.judge(blank, call, output, diagnose)
        if self._declines_given_views:
            result = result.with_note(RAISES_ON_VIEWS)
        return self._with_memory(blank, result, call, output, diagnose)

    def judge(self, blank: Result, call: Call, output: object, diagnose: bool = True) -> Result:
        diagnoser = self._diagnoser if diagnose else None
        helpers = self.matcher, diagnoser
        return judge(blank, self.operator, call, output, self.model, *helpers, self.is_as_generated)

    def _called(self, call: Call) -> object:
        """A kernel may raise on a view that the user gave. It then gets a contiguous copy."""
        try:
            return self.caller(call)
        except KERNEL_ERRORS as error:
            caller = self.caller
            if isinstance(error, Violation) or caller.health.is_lost or not caller.has_given_views:
                raise
        output = self.caller(call, Handover(CONTIGUOUS))
        self.caller.forget_given_views()
        self._declines_given_views = True
        return output

    def _with_memory(
        self, blank: Result, plain: Result, call: Call, output: object, diagnose: bool = True
    ) -> tuple[Result, object]:
        """`plain`, or a failure that depends on how the inputs are handed over."""
        handovers = blank.case.fill.handovers if blank.case else ()
        if plain.status in (ERROR, UNSUPPORTED) or not (handovers or plain.failed):
            return plain, output

        def judged(handed: Call, output: object, handover: Handover | None) -> Result:
            # A view may take a path of its own that rounds more. A broadcast has other values.
            way = handover if handover and handed is call else PLAIN
            diagnoser = Diagnoser(self.leads, lambda x: self.caller(x, way), seeks_causes=False)
            is_drawn = self.is_as_generated and handed is call
            helpers = None, diagnoser if handover and diagnose else None
            return judge(blank, self.operator, handed, output, self.model, *helpers, is_drawn)

        examiner = Examiner(self.caller, judged, blank, call, copied(output))
        if plain.failed and not plain.needs and diagnose:
            plain = examiner.explained(plain)
        if not plain.failed or plain.imprecision:
            plain = examiner.examined(plain, handovers)
        return plain, examiner.output

    def _from_exception(self, blank: Result, call: Call, error: BaseException) -> Result:
        if isinstance(error, NotImplementedError):
            if _takes_other_values(self.caller, call, self._accepted):
                return as_error(blank, error).with_note(BY_VALUE)
        elif self.has_unasked_codes and not isinstance(error, Violation):
            is_usable, target = not self.caller.health.is_lost, self.caller.target
            if is_usable and (self._is_blind_to_codes or _is_blind_to_codes(target, call)):
                self._is_blind_to_codes = True
                detail = "the kernel does not take a QArray"
                return replace(blank, status=UNSUPPORTED, detail=detail)
        return from_exception(blank, error)


TrialMaker = Callable[[Leads], Trial]
"""Makes a fresh trial of one program, which may then be given other shapes than before."""


def retried(new_trial: TrialMaker, old: Result, call: Call) -> tuple[Result, object]:
    """Runs `call` in place of the inputs of `old`, and looks for a cause only if that had one."""
    blank = Result(old.id, old.op, old.dtype, ERROR, ordinary=True, layout=old.layout)
    blank = replace(blank, source=old.source)
    if old.case:  # only the handover that failed is tried again
        fill = old.case.fill._replace(handovers=(old.handover,) if old.handover else ())
        blank = replace(blank, case=replace(old.case, fill=fill))
    # Only a statistical failure keeps the inputs that it was drawn with. Any other gets shrunk.
    trial = replace(new_trial(Leads.of(old)), is_as_generated=old.is_statistical)
    return trial.run(blank, call, diagnose=bool(old.cause))


def _takes_other_values(
    run: Callable[[Call], object], declined: Call, accepted: Call | None
) -> bool:
    """Whether the kernel runs on the values of a call that it `accepted`, or on plain ones."""
    donors = [list(map(_plain, declined.inputs))]
    if accepted and accepted.shapes == declined.shapes:
        donors.insert(0, list(map(values_of, accepted.inputs)))
    for values in donors:
        with contextlib.suppress(*KERNEL_ERRORS):
            run(declined.with_inputs(*map(with_values, declined.inputs, values)))
            return True
    return False


def _plain(tensor: HostTensor) -> np.ndarray:
    """Ones, but for masks and integers: an index that is not among its own might not be valid."""
    values = values_of(tensor)
    if isinstance(tensor, QArray) or is_float(values.dtype):
        return np.ones_like(values)
    if values.dtype == bool or not values.size:
        return values
    return np.full_like(values, values.flat[np.argmin(np.abs(values.astype(np.float64)))])


def _is_blind_to_codes(target: Target, call: Call) -> bool:
    """Whether the kernel takes a QArray for a plain array, and so has no code for one.

    It then fails in the same way at the same place on an object that holds no codes at all.
    """
    if target.device.library == "jax":
        _register_stand_in()
    handed = [to_device(tensor, target.device) for tensor in call.inputs]
    stand_ins = [_StandIn(x.values) if isinstance(x, QArray) else x for x in handed]
    real, other = (_raised(target, call.with_inputs(*each)) for each in (handed, stand_ins))
    if real is None or other is None or _course(real) != _course(other):
        return False
    if isinstance(real, AttributeError) and isinstance(real.obj, QArray):
        # A misspelt attribute is missing from both too. It must be one that a plain array has.
        return hasattr(real.obj.values, real.name or "")
    # An error about the argument's type names that type, so its two messages differ.
    return str(real) != str(other)


@dataclass(frozen=True, eq=False)
class _StandIn:
    """All that a QArray has in common with an array."""

    _codes: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._codes.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("this is not a plain array")


@functools.cache
def _register_stand_in() -> None:
    sys.modules["jax"].tree_util.register_dataclass(_StandIn, ["_codes"], [])


def _raised(target: Target, call: Call) -> BaseException | None:
    try:
        with np.errstate(all="ignore"):
            target.invoke(call)
    except KERNEL_ERRORS as error:
        return error
    return None


def _course(error: BaseException) -> tuple[type, list[tuple[str, int]]]:
    """The type of an exception and the lines that led to it, without those of the two classes."""
    steps = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    own = (__file__, sys.modules[QArray.__module__].__file__)
    return type(error), [step for step in steps if step[0] not in own]

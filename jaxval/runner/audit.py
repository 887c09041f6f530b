"""The run of an audit, in which each step of a model is a program with a single case.

A front end runs the model and shows each step to `AuditRun.visit`. Arrays are kept only for the
steps that fail and for probes to come, and a step in a loop has one result for all of its turns.
"""

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.dtypes import TF32, is_float
from jaxval.core.grounds import Gap
from jaxval.core.privacy import public
from jaxval.core.result import PASS, Result
from jaxval.frontends.calling import Convention
from jaxval.frontends.steps import Computation, Meaning, Spelling, Step
from jaxval.frontends.stored import attachment, saved_bounds
from jaxval.runner.caller import Caller
from jaxval.runner.health import Health
from jaxval.runner.known import KnownFailure
from jaxval.runner.ledger import Ledger, as_word, is_too_wide
from jaxval.runner.saved_cases import minimized, with_script
from jaxval.runner.trial import Trial
from jaxval.targets import configuration
from jaxval.targets.configuration import Configuration
from jaxval.targets.device import Device, describe_environment
from jaxval.targets.direct import Target, copied
from jaxval.targets.interface import Interface
from jaxval.verdict.comparison import relative_error
from jaxval.verdict.contract import Arrays, as_returned, checked_arrays
from jaxval.verdict.diagnosis import Leads

# A sum of so few terms has a bound far below the error of TF32.
_THINNED_TERMS = 8
# A transform such as Winograd's breaks the bound of a short sum too, but by less than this.
_LEAST_ERROR_OF_NARROW_OPERANDS = TF32.unit / 16
_MOST_BYTES_FOR_PROBES = 2**29
_THINNED = (
    "the sums are too long to show this on the real inputs: "
    "it shows once most of the terms are zeroed"
)
_NORMAL = "the bound is too wide on the real inputs, so this is for normal values in their place"
_SPLIT = (
    "Audit the parts before and after it, and hold a kernel of your own to a spec with "
    "check_function. Draw random numbers outside the function, and pass them in."
)


@dataclass(frozen=True)
class _StepKernel:
    """One step as a kernel. A step with no operands is handed an input that it does not take."""

    step: Computation
    meaning: Meaning
    operands: int

    @property
    def spelling(self) -> Spelling | None:
        return self.step.spelling

    def __call__(self, *inputs: object) -> object:
        return as_returned(tuple(self.step.run(inputs[: self.operands])))


class _Failure(NamedTuple):
    kernel: _StepKernel
    call: Call
    outputs: Arrays
    switches: Configuration


@dataclass
class _Probe:
    """A call that shows what a bound hides on the real inputs, as that of a long sum does."""

    kernel: _StepKernel
    call: Call
    switches: Configuration
    blanks: dict[Step, Result] = field(default_factory=dict)
    """The steps that run this kernel."""
    unproved: set[Step] = field(default_factory=set)
    """Those whose bounds were too wide on their real inputs."""


class AuditRun:
    """A front end's `Visitor`. After `finish`, its `ledger` has the results."""

    def __init__(
        self, name: str, model: Model, device: Device, known: tuple[KnownFailure, ...]
    ) -> None:
        self._name, self._model, self._device = name, model, device
        facts = {"arrays": device.library, "settings": {"kernel": name}}
        self.ledger = Ledger[Step](model, known, describe_environment(device) | facts)
        self._health = Health(device)
        self._failures: dict[str, _Failure] = {}
        self._causes: set[str] = set()
        self._has_real_pass = False
        self._probes: dict[Hashable, _Probe] = {}
        """They wait until the model has run, as a kernel may keep state from call to call."""

    def visit(self, step: Computation, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        if self._has_failed(step):
            return
        is_new = self.ledger.result_of(step) is None
        self.ledger.judged[step.name] += 1
        kernel = _StepKernel(step, step.meaning, len(operands))
        meaning, arrays = kernel.meaning, tuple(map(np.asarray, outputs))
        blank = self._blank(step, call := meaning.call(operands))
        # Each step has its own allowance of searches for a cause.
        trial = self._trial(kernel, blank, Leads(self._causes))
        result = trial.judge(blank, call, as_returned(arrays), diagnose=bool(operands))
        if result.failed:
            call, arrays = call.with_inputs(*copied(call.inputs)), copied(arrays)
            self._fail(step, result, _Failure(kernel, call, arrays, configuration.current()))
            return
        self.ledger.enter(step, result, meaning.only_moves)
        needs_proof = is_too_wide(result)
        self._has_real_pass |= (
            result.ok and result.ordinary and not (needs_proof or meaning.only_moves)
        )
        may_hide_tf32 = meaning.is_product and meaning.terms > _THINNED_TERMS and is_new
        if may_hide_tf32 or (needs_proof and is_float(call.inputs[meaning.summed].dtype)):
            self._plan_probe(kernel, call, blank, needs_proof)

    def pass_view(self, step: Step, call: Call) -> None:
        self.ledger.judged[step.name] += 1
        self.ledger.enter(step, replace(self._blank(step, call), status=PASS), only_moves=True)

    def skip(self, why: str, source: str, only_moves: bool = False) -> None:
        self.ledger.skip(public(f"{why}, from {source}"))
        if not only_moves:
            self.ledger.add_gap(Gap("a step that computes was not judged", _SPLIT))

    def finish(self, outputs: Iterable[np.ndarray]) -> None:
        """`outputs` are what the model returned."""
        self._run_probes()
        self.ledger.finish(outputs)

    def saved(self, failure: Result, may_shrink: bool = True) -> SavedCase:
        kernel, call, outputs, switches = self._failures[failure.id]
        target, library = self._target(kernel), self._device.library
        saved = SavedCase(
            failure, call, outputs, self._model, self._name, library, configuration=switches
        )
        with configuration.adopted(switches):
            if may_shrink:
                # A step's parameters hold for its own shapes only.
                new_trial = functools.partial(self._trial, kernel, failure)
                saved = minimized(saved, new_trial, fixed=(), may_reshape=False)
            saved = with_script(saved, target, may_call=not self._health.is_lost)
        # A primitive is in no catalogue, so the file must hold its bound.
        record, result = target.operator, saved.result
        specs = record.output_specs(saved.call)
        with np.errstate(all="ignore"):
            bounds, patches = saved_bounds(
                record.bound, record.instance, saved.call, specs, self._model, result
            )
        convention = Convention.of(call.inputs, lambda leaf: True, False)
        held = attachment(convention, specs, bounds, (), result.draws, patches=patches)
        return replace(saved, attachment=held)

    def _has_failed(self, step: Step) -> bool:
        earlier = self.ledger.result_of(step)
        return earlier is not None and earlier.failed

    def _blank(self, step: Step, call: Call) -> Result:
        source = public(step.source)
        return self.ledger.blank(step, step.name, call, source, step.layer or _line(source))

    def _fail(self, step: Step, result: Result, failure: _Failure) -> None:
        self._failures[result.id] = failure
        # Unexplained failures on different lines are not taken for one fault.
        symptom = f"at {as_word(_line(result.source))} {result.symptom}".strip()
        self.ledger.enter(step, replace(result, symptom=symptom), failure.kernel.meaning.only_moves)

    def _plan_probe(self, kernel: _StepKernel, call: Call, blank: Result, is_due: bool) -> None:
        """One serves all the steps of a kind."""
        step, switches = kernel.step, configuration.current()
        if (key := (step.kind, *switches.items())) not in self._probes:
            held = (x.nbytes for probe in self._probes.values() for x in probe.call.inputs)
            if sum(held) > _MOST_BYTES_FOR_PROBES:
                self._run_probes()
            self._probes[key] = _Probe(kernel, _probing(call, kernel.meaning), switches)
        self._probes[key].blanks[step] = blank
        if is_due:
            self._probes[key].unproved.add(step)

    def _run_probes(self) -> None:
        while self._probes:
            probe = self._probes.pop(next(iter(self._probes)))
            with configuration.adopted(probe.switches):
                result, outputs = self._probed(probe)
            failure = _Failure(probe.kernel, probe.call, outputs, probe.switches)
            is_thinned = probe.kernel.meaning.terms > _THINNED_TERMS
            result = result if is_thinned else result.with_note(_NORMAL)
            # Values of our own must not be all that an audit rests on.
            is_proof = result.ok and (is_thinned or self._has_real_pass)
            for step, blank in probe.blanks.items():
                own = replace(result, id=blank.id, source=blank.source)
                if result.mismatch and not self._has_failed(step):
                    self._fail(step, own.with_note(_THINNED) if is_thinned else own, failure)
                elif is_proof and step in probe.unproved:
                    self.ledger.enter(step, own, only_moves=False)

    def _probed(self, probe: _Probe) -> tuple[Result, Arrays]:
        call, blank = probe.call, next(iter(probe.blanks.values()))
        trial = self._trial(probe.kernel, blank, Leads(self._causes))
        result, output = trial.run(blank, call, diagnose=False)
        if not result.mismatch:
            return result, ()
        arrays = checked_arrays(output, trial.operator.output_specs(call))
        error = relative_error(trial.operator, call, arrays[0], self._model)
        if probe.kernel.meaning.is_product and error < _LEAST_ERROR_OF_NARROW_OPERANDS:
            return replace(blank, status=PASS), ()
        return trial.judge(blank, call, output), arrays

    def _target(self, kernel: _StepKernel) -> Target:
        interface = Interface(frozenset(), self._device.library)
        return Target(kernel.meaning.record, kernel, interface, self._device)

    def _trial(self, kernel: _StepKernel, result: Result, leads: Leads) -> Trial:
        assert result.case
        caller = Caller(self._target(kernel), result.case.program, self._health)
        return Trial(caller, self._model, leads, is_one_of_many=False)


def _probing(call: Call, meaning: Meaning) -> Call:
    """A copy in which long sums have few terms that are not zero, or else with normal values."""
    inputs, rng = list(call.inputs), np.random.default_rng(0)
    x = inputs[meaning.summed]
    if meaning.terms > _THINNED_TERMS:
        kept = rng.integers(max(x.size, 1), size=-(-x.size * _THINNED_TERMS // meaning.terms))
        changed = np.zeros(x.shape, x.dtype)
        changed.flat[kept] = x.flat[kept]
    else:
        changed = np.asarray(rng.standard_normal(x.shape, np.float32)).astype(x.dtype)
    others = (changed if i == meaning.summed else copied(y) for i, y in enumerate(inputs))
    return call.with_inputs(*others)


def _line(source: str) -> str:
    """The file's name and the line."""
    found = re.search(r"[^/]+?:\d+", source)
    return found[0] if found else source

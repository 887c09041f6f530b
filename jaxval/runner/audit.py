"""The run of an audit, in which each step of a model is a program with a single case.

A front end runs the model and shows each step to `AuditRun.visit`. Arrays are kept only for the
steps that fail, and a step in a loop has one result for all of its turns.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.dtypes import TF32
from jaxval.core.grounds import Gap
from jaxval.core.privacy import public
from jaxval.core.result import PASS, Result
from jaxval.frontends.calling import Convention
from jaxval.frontends.stepping import Primitive
from jaxval.frontends.stored import attachment
from jaxval.runner.caller import Caller
from jaxval.runner.health import Health
from jaxval.runner.known import KnownFailure
from jaxval.runner.ledger import Ledger, as_word, is_too_wide
from jaxval.runner.saved_cases import minimized, with_script
from jaxval.runner.trial import Trial
from jaxval.targets import configuration
from jaxval.targets.device import Device, describe_environment
from jaxval.targets.direct import Target
from jaxval.targets.interface import Interface
from jaxval.verdict.blocks import enclosures
from jaxval.verdict.comparison import relative_error
from jaxval.verdict.contract import Arrays, as_returned, checked_arrays
from jaxval.verdict.diagnosis import Leads

# A sum of so few terms has a bound far below the error of TF32.
_THINNED_TERMS = 8
# A transform such as Winograd's breaks the bound of a short sum too, but by less than this.
_LEAST_ERROR_OF_NARROW_OPERANDS = TF32.unit / 16
_THINNED = (
    "the sums are too long to show this on the real inputs: "
    "it shows once most of the terms are zeroed"
)
_SPLIT = (
    "Audit the parts before and after it, and hold a kernel of your own to a spec with "
    "check_function. Draw random numbers outside the function, and pass them in."
)


@dataclass(frozen=True)
class _StepKernel:
    """One step as a kernel. A step with no operands is handed an input that it does not take."""

    step: Primitive
    operands: int

    def __call__(self, *inputs: jax.Array) -> object:
        return as_returned(tuple(self.step.run(inputs[: self.operands])))


class AuditRun:
    """Once the model has run, its `ledger` has the results, and it can save the failures."""

    def __init__(
        self, name: str, model: Model, device: Device, known: tuple[KnownFailure, ...]
    ) -> None:
        self._name, self._model, self._device = name, model, device
        facts = {"arrays": device.library, "settings": {"kernel": name}}
        self.ledger = Ledger[Primitive](model, known, describe_environment(device) | facts)
        self._health = Health(device)
        self._failures: dict[str, tuple[_StepKernel, Call, Arrays]] = {}
        self._causes: set[str] = set()

    def visit(
        self, step: Primitive, operands: Sequence[jax.Array], outputs: Sequence[jax.Array]
    ) -> None:
        ledger = self.ledger
        earlier = ledger.result_of(step)
        if why := step.refusal:
            ledger.skip(public(f"{why}, from {step.source}"))
            if not step.only_moves:
                ledger.add_gap(Gap("a step that computes was not judged", _SPLIT))
        elif earlier is None or not earlier.failed:
            ledger.judged[step.name] += 1
            result = self._judged_turn(_StepKernel(step, len(operands)), operands, outputs)
            ledger.enter(step, result, step.only_moves)

    def saved(self, failure: Result, may_shrink: bool = True) -> SavedCase:
        kernel, call, outputs = self._failures[failure.id]
        target, switches = self._target(kernel), configuration.among(self.ledger.facts["flags"])
        saved = SavedCase(
            failure, call, outputs, self._model, self._name, "jax", configuration=switches
        )
        with configuration.adopted(switches):
            if may_shrink:
                # A step's parameters hold for its own shapes only.
                new_trial = functools.partial(self._trial, kernel, failure)
                saved = minimized(saved, new_trial, fixed=(), may_reshape=False)
            saved = with_script(saved, target, may_call=not self._health.is_lost)
        # A primitive is in no catalogue, so the file must hold its bound.
        specs = target.operator.output_specs(call)
        with np.errstate(all="ignore"):
            bounds = enclosures(target.operator, saved.call, specs, self._model)
        convention = Convention.of(call.inputs, lambda leaf: True, False)
        return replace(
            saved, attachment=attachment(convention, specs, bounds, (), saved.result.draws)
        )

    def _judged_turn(
        self, kernel: _StepKernel, operands: Sequence[jax.Array], outputs: Sequence[jax.Array]
    ) -> Result:
        step, call = kernel.step, kernel.step.call(operands)
        source, arrays = public(step.source), tuple(map(np.asarray, outputs))
        blank = self.ledger.blank(step, step.name, call, source, _line(source))
        # Each step has its own allowance of searches for a cause.
        trial = self._trial(kernel, blank, Leads(self._causes))
        result = trial.judge(blank, call, as_returned(arrays), diagnose=bool(operands))

        needs_proof = is_too_wide(result) and step.terms > _THINNED_TERMS
        is_new_product = (
            step.is_product and step.gives_floats and self.ledger.result_of(step) is None
        )
        if not result.failed and (needs_proof or is_new_product):
            on_few_terms, thinned, thinned_arrays = self._on_few_terms(step, trial, blank, call)
            if on_few_terms.mismatch:
                result, call, arrays = on_few_terms.with_note(_THINNED), thinned, thinned_arrays
            elif needs_proof and on_few_terms.ok:
                result = on_few_terms
        if not result.failed:
            return result
        self._failures[result.id] = kernel, call, arrays
        # Unexplained failures on different lines are not taken for one fault.
        return replace(result, symptom=f"at {as_word(_line(source))} {result.symptom}".strip())

    def _on_few_terms(
        self, step: Primitive, trial: Trial, blank: Result, call: Call
    ) -> tuple[Result, Call, Arrays]:
        """Runs the step with most terms zeroed: a short sum shows what a long one's bound hides."""
        inputs, position = list(call.inputs), 1 if step.is_product else 0
        x = inputs[position]
        kept = np.random.default_rng(0).random(x.shape) * step.terms < _THINNED_TERMS
        if kept.all():
            return blank, call, ()
        inputs[position] = np.where(kept, x, np.zeros((), x.dtype))
        call = call.with_inputs(*inputs)
        result, output = trial.run(blank, call, diagnose=False)
        if not result.mismatch:
            return result, call, ()
        arrays = checked_arrays(output, trial.operator.output_specs(call))
        error = relative_error(trial.operator, call, arrays[0], self._model)
        if step.is_product and error < _LEAST_ERROR_OF_NARROW_OPERANDS:
            return replace(blank, status=PASS), call, ()
        return trial.judge(blank, call, output), call, arrays

    def _target(self, kernel: _StepKernel) -> Target:
        interface = Interface(frozenset(), self._device.library)
        return Target(kernel.step.record(), kernel, interface, self._device)

    def _trial(self, kernel: _StepKernel, result: Result, leads: Leads) -> Trial:
        assert result.case
        caller = Caller(self._target(kernel), result.case.program, self._health)
        return Trial(caller, self._model, leads, is_one_of_many=False)


def _line(source: str) -> str:
    """The file's name and the line."""
    found = re.search(r"[^/]+?:\d+", source)
    return found[0] if found else source

"""The run of an audit, in which each step of a model is a program with a single case.

A front end runs the model and shows each step to `AuditRun.visit`. Arrays are kept only for the
steps that fail, and a step in a loop has one result for all of its turns.
"""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.generate import GIVEN
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call
from jaxval.core.case import Case, Fill, Program
from jaxval.core.dtypes import TF32, is_float
from jaxval.core.encoding import JsonObject, to_json
from jaxval.core.grounds import AUDIT, OTHER_INPUTS, Gap, Grounds
from jaxval.core.privacy import public
from jaxval.core.result import ERROR, INCONCLUSIVE, MOVED, PASS, SHARP, WIDE, Grade, Result
from jaxval.frontends.calling import Convention
from jaxval.frontends.stepping import Primitive
from jaxval.frontends.stored import attachment
from jaxval.runner.caller import Caller
from jaxval.runner.health import Health
from jaxval.runner.known import KnownFailure, KnownIndex, require_no_stray_space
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
    """Has the `header`, `results` and saved failures of any run, once the model has run."""

    def __init__(
        self, name: str, model: Model, device: Device, known: tuple[KnownFailure, ...]
    ) -> None:
        self._name, self._model, self._device, self._known = name, model, device, known
        self._environment = describe_environment(device)
        self._health = Health(device)
        self._results: dict[Primitive, Result] = {}
        self._failures: dict[str, tuple[_StepKernel, Call, Arrays]] = {}
        self._causes: set[str] = set()
        self._id_stems: Counter[str] = Counter()
        self._judged: Counter[str] = Counter()
        # These two are sets that keep their order.
        self._skipped: dict[str, None] = {}
        self._gaps: dict[Gap, None] = {}

    def visit(
        self, step: Primitive, operands: Sequence[jax.Array], outputs: Sequence[jax.Array]
    ) -> None:
        earlier = self._results.get(step)
        if why := step.refusal:
            self._skipped[public(f"{why}, from {step.source}")] = None
            if not step.only_moves:
                self._gaps[Gap("a step that computes was not judged", _SPLIT)] = None
        elif earlier is None or not earlier.failed:
            self._judged[step.name] += 1
            result = self._judged_turn(_StepKernel(step, len(operands)), operands, outputs)
            self._results[step] = result if earlier is None else _merged(earlier, result)

    def finish(self, outputs: Sequence[jax.Array]) -> None:
        """`outputs` are what the model returned."""
        floats = [np.asarray(y) for y in outputs if _holds_floats(y)]
        if floats and all(np.isnan(y).all() for y in floats):
            self._gaps[Gap("the function returns nothing but NaN", OTHER_INPUTS)] = None
        require_no_stray_space(self._known, (result.id for result in self._results.values()))

    @property
    def header(self) -> JsonObject:
        """What `run.json` says of this run."""
        settings = {"kernel": self._name, "suite": AUDIT, "model": self._model.declared()}
        return self._environment | {
            "arrays": self._device.library,
            "cases": len(self._results),
            "settings": to_json(settings | {"known": self._known}),
            "left_out": [f"not judged: {what}" for what in self._skipped],
            "gaps": to_json(list(self._gaps)),
            "judged": dict(self._judged),
        }

    def results(self) -> list[Result]:
        """In the order of the steps. Those that only move elements count if there are no others."""
        known, results = KnownIndex(self._known), []
        has_computed = not all(step.only_moves for step in self._results)
        for step, result in self._results.items():
            if has_computed and step.only_moves and not result.failed:
                result = replace(result, grades=(Grade(step.name, MOVED),))
            results.append(known.excused(result))
        return results

    def saved(self, failure: Result, may_shrink: bool = True) -> SavedCase:
        kernel, call, outputs = self._failures[failure.id]
        target, switches = self._target(kernel), configuration.among(self._environment["flags"])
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
        blank, arrays = self._blank(step, call), tuple(map(np.asarray, outputs))
        # Each step has its own allowance of searches for a cause.
        trial = self._trial(kernel, blank, Leads(self._causes))
        result = trial.judge(blank, call, as_returned(arrays), diagnose=bool(operands))

        needs_proof = _is_too_wide(result) and step.terms > _THINNED_TERMS
        is_new_product = step.is_product and step.gives_floats and step not in self._results
        if not result.failed and (needs_proof or is_new_product):
            on_few_terms, thinned, thinned_arrays = self._on_few_terms(step, trial, blank, call)
            if on_few_terms.mismatch:
                result, call, arrays = on_few_terms.with_note(_THINNED), thinned, thinned_arrays
            elif needs_proof and on_few_terms.ok:
                result = on_few_terms
        if not result.failed:
            return _graded(result)
        self._failures[result.id] = kernel, call, arrays
        # Unexplained failures on different lines are not taken for one fault.
        return replace(result, symptom=f"at {_place(result.source)} {result.symptom}".strip())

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

    def _blank(self, step: Primitive, call: Call) -> Result:
        """Its id is the primitive, dtype, shapes and line, and a count of the steps like that."""
        program, source = Program(step.name, call.dtype, call.shapes), public(step.source)
        if step in self._results:
            name = self._results[step].id
        else:
            stem = f"{program.id}/{_place(source)}"
            self._id_stems[stem] += 1
            name = f"{stem}/{self._id_stems[stem]}"
        case = Case(program, Fill(GIVEN), seed=0)
        return Result(name, step.name, call.dtype, ERROR, ordinary=True, case=case, source=source)

    def _target(self, kernel: _StepKernel) -> Target:
        interface = Interface(frozenset(), self._device.library)
        return Target(kernel.step.record(), kernel, interface, self._device)

    def _trial(self, kernel: _StepKernel, result: Result, leads: Leads) -> Trial:
        assert result.case
        caller = Caller(self._target(kernel), result.case.program, self._health)
        return Trial(caller, self._model, leads, is_one_of_many=False)


def _is_too_wide(result: Result) -> bool:
    """Whether its bound keeps it from being ok on its own."""
    return bool(result.grades) and result.ordinary and not Grounds().add(result).ok


def _graded(result: Result) -> Result:
    """To the rule for ok, each step is one part of the model that has to be judged."""
    part = f"{result.op} at {result.source}"
    if _is_too_wide(result):
        return replace(result, grades=(Grade(part, WIDE),))
    if result.ok and result.ordinary:
        return replace(result, grades=(Grade(part, SHARP),))
    detail = result.detail or "no output is finite"
    return replace(result, status=INCONCLUSIVE, detail=detail, grades=())


def _merged(earlier: Result, later: Result) -> Result:
    """The more telling of two turns of a loop: a failure, a sharp bound, a wide one, or none."""

    def rank(result: Result) -> tuple[bool, bool, bool, float]:
        marks = [grade.mark for grade in result.grades]
        return result.failed, SHARP in marks, WIDE in marks, result.share

    return max(earlier, later, key=rank)


def _place(source: str) -> str:
    """The file's name and the line, as a word that a pattern of known failures can hold."""
    line = re.search(r"[^/]+?:\d+", source)
    return re.sub(r"[^\w.:-]+", "_", line[0] if line else source) or "unknown"


def _holds_floats(array: jax.Array) -> bool:
    # The dtype of a random key is not NumPy's.
    return isinstance(array.dtype, np.dtype) and is_float(array.dtype) and array.size > 0

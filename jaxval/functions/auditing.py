"""`audit`: runs a function a primitive at a time, and judges each on what it really received."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval.bounds.model import OPERAND_FORMATS, Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.encoding import compact
from jaxval.core.errors import require
from jaxval.core.grounds import Gap, Grounds, gap_lines, listing
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, PASS, SHARP, WIDE, Grade, Result
from jaxval.functions.calling import Convention
from jaxval.functions.stored import flat_record
from jaxval.interpret.analysis import PRODUCTS
from jaxval.interpret.control import scan_parts, while_parts
from jaxval.interpret.evaluate import enclose, unsupported
from jaxval.interpret.program import Program, Step, summed_terms
from jaxval.interpret.rules import movement
from jaxval.interpret.tracing import trace
from jaxval.interpret.values import Context
from jaxval.report.diagnosis import Evidence
from jaxval.runner.judge import judge
from jaxval.targets.device import find_device

_THINNED_TERMS = 8
_OTHER_INPUTS = "Give it other inputs, like those that it really gets, or smaller ones."
_SPLIT = (
    "Audit the parts before and after it, and hold a kernel of your own to a spec with "
    "check_function. Draw random numbers outside the function, and pass them in."
)
_THINNED = (
    "the sums are too long to show this on the real inputs: "
    "it shows once most of the terms are zeroed"
)


@dataclass(frozen=True)
class Finding:
    """A primitive that was out of bounds, as it first was."""

    primitive: str
    source: str
    result: Result

    def __str__(self) -> str:
        return f"{self.source}\n{self.result}"


@dataclass
class Audit:
    output: Any = None
    """What the function returned."""
    failures: list[Finding] = field(default_factory=list)
    judged: Counter[str] = field(default_factory=Counter)
    """How many times each primitive was judged."""
    skipped: list[str] = field(default_factory=list)
    """What ran without being judged, for lack of an error model."""

    inconclusive: Counter[str] = field(default_factory=Counter)
    """How many times each primitive gave only zeros, or nothing finite."""
    grounds: Grounds = field(default_factory=lambda: Grounds(pooled=True, advice=_OTHER_INPUTS))

    @property
    def ok(self) -> bool:
        return self.grounds.ok

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "ok" if self.ok else "FAILED" if self.failures else "NOT OK"
        return f"{verdict}: {len(self.failures)} out of bounds, {self.judged.total()} judged"

    def __str__(self) -> str:
        lines = [f"not judged: {what}" for what in self.skipped]
        lines += [] if self.failures else gap_lines(self.grounds.gaps)
        if self.inconclusive:
            steps = listing(f"{name} ({count})" for name, count in self.inconclusive.most_common())
            lines.append(f"left out: steps that gave only zeros or nothing finite: {steps}")
        return "\n\n".join([*map(str, self.failures), "\n".join([*lines, repr(self)])])


def audit(
    function: Callable[..., Any],
    *args: Any,
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    device: str | None = None,
) -> Audit:
    """Lists the primitives of `function(*args)` whose results on the device are out of bounds.

    No error is carried from one primitive to the next, so the depth of a model does not matter.
    Each is compiled alone, so a fault that takes fusion to appear is for `check_function`.
    """
    require(callable(function), f"function must be callable, got {type(function).__name__}")
    auditor = _Auditor(Model(subnormals, operands, algorithm))
    handle = find_device(device, "jax").handle

    def is_array(leaf: Any) -> bool:
        require(not isinstance(leaf, jax.ShapeDtypeStruct), "audit needs arrays, not their shapes")
        return isinstance(leaf, jax.Array | np.ndarray | np.generic)

    convention = Convention.of(args, is_array, False)
    arrays = [jax.device_put(leaf, handle) for leaf in jax.tree.leaves(args) if is_array(leaf)]
    program, returned = trace(lambda *xs: function(*convention.arguments(xs)), *arrays)
    with jax.default_device(handle):
        outputs = auditor.run(program, arrays)
    auditor.conclude(outputs)
    auditor.audit.output = jax.tree.unflatten(jax.tree.structure(returned), outputs)
    return auditor.audit


class _Auditor:
    def __init__(self, model: Model) -> None:
        self.audit, self._model = Audit(), model
        self._failed: set[Step] = set()
        self._probed: set[Step] = set()
        self._computed = False
        self._moves: dict[Step, Result] = {}

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return program.run(inputs, jax.device_put, self._apply)

    def conclude(self, outputs: list[Any]) -> None:
        """Steps that only move elements give no grounds, unless there are no others."""
        if not self._computed:
            self.audit.grounds.add(*self._moves.values())
        floats = [
            np.asarray(y) for y in outputs if jnp.issubdtype(y.dtype, jnp.floating) and y.size
        ]
        if floats and all(np.isnan(y).all() for y in floats):
            self.audit.grounds.add_gap(Gap("the function returns nothing but NaN", _OTHER_INPUTS))

    def _apply(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.name == "cond":
            index = int(np.clip(operands[0], 0, len(step.bodies) - 1))
            return self.run(step.bodies[index], operands[1:])
        if step.name == "scan" and step.params["length"]:
            return self._scan(step, operands)
        if step.name == "while" and not step.bodies[0].outputs[0].shape:
            test_constants, constants, carry = while_parts(step, operands)
            while self.run(step.bodies[0], [*test_constants, *carry])[0]:
                carry = self.run(step.bodies[1], [*constants, *carry])
            return carry
        if step.name == "scan":
            empties = (
                jnp.zeros(y.shape, y.dtype) for y in step.outputs[step.params["num_carry"] :]
            )
            return [*scan_parts(step, operands)[1], *empties]
        outputs = run_on_device(step, operands)
        lacking = filter(None, map(unsupported, Program(steps=[step]).all_steps()))
        if why := next(lacking, None):
            note = f"{why}, from {step.source}"
            self.audit.skipped += [note] * (note not in self.audit.skipped)
            if step.name not in movement.RULES:
                self.audit.grounds.add_gap(Gap("a step that computes was not judged", _SPLIT))
        elif step not in self._failed:
            self._judge(step, operands, outputs)
        return outputs

    def _scan(self, step: Step, operands: list[Any]) -> list[Any]:
        constants, carry, scanned = scan_parts(step, operands)
        order, rows = -1 if step.params["reverse"] else 1, []
        for i in range(step.params["length"])[::order]:
            results = self.run(step.bodies[0], [*constants, *carry, *(x[i] for x in scanned)])
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return [*carry, *map(jnp.stack, zip(*rows[::order]))]

    def _judge(self, step: Step, operands: list[Any], outputs: list[Any]) -> None:
        self.audit.judged[step.name] += 1
        evidence, result = self._verdict(step, operands, outputs)
        if result.mismatch and operands:
            result = replace(result, cause=evidence.cause())
        elif _is_doubted(result) and _terms(step) > _THINNED_TERMS:
            result = self._thinned(step, operands, result)
        elif step.name in PRODUCTS and step.is_float and step not in self._probed:
            self._probed.add(step)
            thinned = self._thinned(step, operands, result)
            result = thinned if thinned.failed else result
        if result.status == FAIL:
            self._failed.add(step)
            self.audit.failures.append(Finding(step.name, step.source, result))
        self._count(step, result)

    def _count(self, step: Step, result: Result) -> None:
        """In the grounds, each step stands for a part that has to be judged."""
        is_doubted = _is_doubted(result)
        grades: tuple[Grade, ...] = (
            Grade(f"{step.name} at {step.source}", WIDE if is_doubted else SHARP),
        )
        if not (result.failed or is_doubted or (result.ok and result.ordinary)):
            self.audit.inconclusive[step.name] += 1
            result, grades = replace(result, status=INCONCLUSIVE), ()
        if step.name in movement.RULES and not result.failed:
            self._moves[step] = replace(result, grades=grades)
        else:
            self._computed = True
            self.audit.grounds.add(replace(result, grades=grades))

    def _verdict(
        self, step: Step, inputs: list[Any], outputs: list[Any]
    ) -> tuple[Evidence, Result]:
        # The runner takes a call's dtype from its inputs, so a step with none gets one.
        call = Call(tuple(map(np.asarray, inputs)) or (np.zeros((), step.dtype),), {})
        operator, arrays = _record(step, call), tuple(map(np.asarray, outputs))
        name = f"{step.name}/{call.dtype}/{compact(call.shapes)}"
        blank = Result(name, step.name, call.dtype, ERROR, ordinary=True)
        result = judge(blank, operator, call, arrays if len(arrays) > 1 else arrays[0], self._model)
        wrong = result.mismatch.wrong if result.mismatch else 0
        return Evidence(operator, call, arrays, self._model, wrong), result

    def _thinned(self, step: Step, operands: list[Any], original: Result) -> Result:
        """The result with most terms zeroed: a short sum shows what a long one hides."""
        position = 1 if step.name in PRODUCTS else 0
        x = operands[position]
        kept = np.random.default_rng(0).random(x.shape) * _terms(step) < _THINNED_TERMS
        if kept.all():
            return original
        thinned = list(operands)
        thinned[position] = jax.device_put(np.where(kept, x, np.zeros((), x.dtype)), x.sharding)
        evidence, result = self._verdict(step, thinned, run_on_device(step, thinned))
        if not result.mismatch:
            return result if result.ok else original
        # A transform breaks the bound of a short sum too, but by far less.
        if position and evidence.relative_error() < OPERAND_FORMATS["tf32"].unit / 16:
            return replace(original, status=PASS, grades=())
        return replace(result, cause=evidence.cause(), notes=(*result.notes, _THINNED))


def _terms(step: Step) -> int:
    """The most that one output adds up."""
    if step.name == "cumsum":
        return step.shape[step.params["axis"]]
    if step.name == "reduce_window_sum":
        return math.prod(step.params["window_dimensions"])
    return summed_terms(step)


def _is_doubted(result: Result) -> bool:
    """Whether its bound is too wide for it to be ok on its own."""
    return bool(result.grades) and result.ordinary and not Grounds().add(result).ok


def run_on_device(step: Step, operands: list[Any]) -> list[Any]:
    # A primitive that holds a function, as shard_map does, is bound with other parameters.
    result = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return list(result) if step.primitive.multiple_results else [result]


def _record(step: Step, call: Call) -> Operator:
    # A step may read one tensor twice, as x @ x does, and a probe then changes only one of them.
    step = replace(
        step, inputs=tuple(slot._replace(number=-1 - i) for i, slot in enumerate(step.inputs))
    )
    program = Program(step.inputs, {}, [step], step.outputs)
    specs = tuple(OutputSpec(slot.shape, slot.dtype.name) for slot in step.outputs)

    def bound(call: Call, model: Model) -> Any:
        return enclose(program, call.inputs[: len(step.inputs)], Context(model, half_sums=False))

    record = flat_record(step.name, [x.dtype for x in call.inputs], lambda call: specs, bound)
    return replace(record, terms=lambda shapes, attrs: summed_terms(step))

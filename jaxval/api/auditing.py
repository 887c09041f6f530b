"""`audit`: runs a function a primitive at a time, and judges each on what it really received."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval.bounds.model import OPERAND_FORMATS, Model
from jaxval.core.encoding import compact
from jaxval.core.errors import require
from jaxval.core.grounds import Gap, Grounds, gap_lines, listing
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, PASS, SHARP, WIDE, Grade, Result
from jaxval.frontends.calling import Convention
from jaxval.frontends.stepping import Primitive, run_in_steps
from jaxval.targets.device import find_device
from jaxval.verdict.diagnosis import Evidence
from jaxval.verdict.judge import judge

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
    with jax.default_device(handle):
        auditor.audit.output = run_in_steps(
            lambda *xs: function(*convention.arguments(xs)), arrays, auditor.visit
        )
    auditor.conclude(jax.tree.leaves(auditor.audit.output))
    return auditor.audit


class _Auditor:
    def __init__(self, model: Model) -> None:
        self.audit, self._model = Audit(), model
        self._failed: set[Primitive] = set()
        self._probed: set[Primitive] = set()
        self._computed = False
        self._moves: dict[Primitive, Result] = {}

    def conclude(self, outputs: list[Any]) -> None:
        """Steps that only move elements give no grounds, unless there are no others."""
        if not self._computed:
            self.audit.grounds.add(*self._moves.values())
        floats = [
            np.asarray(y) for y in outputs if jnp.issubdtype(y.dtype, jnp.floating) and y.size
        ]
        if floats and all(np.isnan(y).all() for y in floats):
            self.audit.grounds.add_gap(Gap("the function returns nothing but NaN", _OTHER_INPUTS))

    def visit(self, step: Primitive, operands: list[Any], outputs: list[Any]) -> None:
        if why := step.refusal:
            note = f"{why}, from {step.source}"
            self.audit.skipped += [note] * (note not in self.audit.skipped)
            if not step.only_moves:
                self.audit.grounds.add_gap(Gap("a step that computes was not judged", _SPLIT))
        elif step not in self._failed:
            self._judge(step, operands, outputs)

    def _judge(self, step: Primitive, operands: list[Any], outputs: list[Any]) -> None:
        self.audit.judged[step.name] += 1
        evidence, result = self._verdict(step, operands, outputs)
        if result.mismatch and operands:
            result = replace(result, cause=evidence.cause())
        elif _is_doubted(result) and step.terms > _THINNED_TERMS:
            result = self._thinned(step, operands, result)
        elif step.is_product and step.gives_floats and step not in self._probed:
            self._probed.add(step)
            thinned = self._thinned(step, operands, result)
            result = thinned if thinned.failed else result
        if result.status == FAIL:
            self._failed.add(step)
            self.audit.failures.append(Finding(step.name, step.source, result))
        self._count(step, result)

    def _count(self, step: Primitive, result: Result) -> None:
        """In the grounds, each step stands for a part that has to be judged."""
        is_doubted = _is_doubted(result)
        grades: tuple[Grade, ...] = (
            Grade(f"{step.name} at {step.source}", WIDE if is_doubted else SHARP),
        )
        if not (result.failed or is_doubted or (result.ok and result.ordinary)):
            self.audit.inconclusive[step.name] += 1
            result, grades = replace(result, status=INCONCLUSIVE), ()
        if step.only_moves and not result.failed:
            self._moves[step] = replace(result, grades=grades)
        else:
            self._computed = True
            self.audit.grounds.add(replace(result, grades=grades))

    def _verdict(
        self, step: Primitive, inputs: list[Any], outputs: list[Any]
    ) -> tuple[Evidence, Result]:
        call, operator = step.call(inputs), step.record()
        arrays = tuple(map(np.asarray, outputs))
        name = f"{step.name}/{call.dtype}/{compact(call.shapes)}"
        blank = Result(name, step.name, call.dtype, ERROR, ordinary=True)
        result = judge(blank, operator, call, arrays if len(arrays) > 1 else arrays[0], self._model)
        wrong = result.mismatch.wrong if result.mismatch else 0
        return Evidence(operator, call, arrays, self._model, wrong), result

    def _thinned(self, step: Primitive, operands: list[Any], original: Result) -> Result:
        """The result with most terms zeroed: a short sum shows what a long one hides."""
        position = 1 if step.is_product else 0
        x = operands[position]
        kept = np.random.default_rng(0).random(x.shape) * step.terms < _THINNED_TERMS
        if kept.all():
            return original
        thinned = list(operands)
        thinned[position] = jax.device_put(np.where(kept, x, np.zeros((), x.dtype)), x.sharding)
        evidence, result = self._verdict(step, thinned, step.run(thinned))
        if not result.mismatch:
            return result if result.ok else original
        # A transform breaks the bound of a short sum too, but by far less.
        if position and evidence.relative_error() < OPERAND_FORMATS["tf32"].unit / 16:
            return replace(original, status=PASS, grades=())
        return replace(result, cause=evidence.cause(), notes=(*result.notes, _THINNED))


def _is_doubted(result: Result) -> bool:
    """Whether its bound is too wide for it to be ok on its own."""
    return bool(result.grades) and result.ordinary and not Grounds().add(result).ok

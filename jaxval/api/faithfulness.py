"""Holds a PyTorch spec's graph to the real spec, so that a slip of ours is never a verdict."""

import contextlib
from dataclasses import replace

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.generate import make_call
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.case import Case, Fill, Program
from jaxval.core.errors import TranslationError, UsageError
from jaxval.core.result import ERROR, Result
from jaxval.frontends.fronts import AS_IT_IS, IN_FLOAT64, ON_VIEWS
from jaxval.frontends.spec import Spec
from jaxval.verdict.contract import as_returned
from jaxval.verdict.diagnosis import Diagnoser
from jaxval.verdict.judge import judge

# The graph has the spec's Python numbers in float32, and a float64 run has them unrounded.
_AGREEMENT = 2.0**-18


def verified(spec: Spec, operator: Operator, seed: int) -> Operator:
    """`operator`, told how the real spec rounds. In float64 at least, the two must agree."""
    shapes = tuple(x.shape for x in spec.first.inputs)
    program = Program(operator.name, operator.dtypes[0], shapes)
    case = Case(program, Fill(spec.fills(shapes, {})[0]), seed)
    call = make_call(operator, case)
    blank = Result(case.id, operator.name, program.dtype, ERROR, ordinary=True, case=case)

    def judged(outputs: list[np.ndarray]) -> Result:
        diagnoser = Diagnoser(seeks_causes=False)
        return judge(blank, operator, call, as_returned((*outputs,)), spec.model, None, diagnoser)

    try:
        real = spec.run(call, AS_IT_IS)
    except Exception as error:
        message = f"the spec raises on its inputs: {type(error).__name__}: {error}"
        raise UsageError(message) from error
    result = judged(real)
    if result.failed and not (result.imprecision or _agrees_in_float64(spec, call)):
        raise TranslationError(
            "jaxval's reading of the spec gives other values than the spec itself, so the kernel "
            f"was not judged. Please report it. What the real spec gave:\n{result}"
        )
    if not result.failed and any(y.dtype.itemsize == 2 for y in real):
        # PyTorch's paths for views often round more in a half type.
        result = judged(_if_it_runs(spec, call, ON_VIEWS) or real)
    return replace(operator, own_excess=result.imprecision.excess if result.imprecision else 0)


def _if_it_runs(spec: Spec, call: Call, way: str) -> list[np.ndarray] | None:
    with contextlib.suppress(Exception):  # it may need its own strides, or take bits apart
        return spec.run(call, way)
    return None


def _agrees_in_float64(spec: Spec, call: Call) -> bool:
    """Then it is PyTorch's own kernels that are off, and they are not under test."""
    if (real := _if_it_runs(spec, call, IN_FLOAT64)) is None:
        return False
    for y, bound in zip(real, spec.bound(call, Model()), strict=True):
        value = np.asarray(bound.value)
        size = np.max(np.abs(value), initial=0, where=np.isfinite(value))
        if not np.allclose(y, value, rtol=0, atol=_AGREEMENT * size, equal_nan=True):
            return False
    return True

"""Holds a PyTorch spec's graph to the real spec, so that a slip of ours is never a verdict."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxval.bounds.model import Model
from jaxval.cases.generate import make_call
from jaxval.catalog import Operator
from jaxval.core.call import Call
from jaxval.core.case import Case, Fill, Program
from jaxval.core.errors import TranslationError, UsageError
from jaxval.core.result import ERROR, Result
from jaxval.frontends.spec import Spec
from jaxval.graph.work import work_of
from jaxval.targets.screeners import LEAST_WORK, screeners_for
from jaxval.verdict.contract import as_returned
from jaxval.verdict.diagnosis import Diagnoser
from jaxval.verdict.judge import judge

if TYPE_CHECKING:
    from jaxval.frontends.pytorch.front import TorchFront

_FAILS_ITSELF = "PyTorch's own result for the spec, which is out of bounds but right in float64"
# The graph has the spec's Python numbers in float32, and a float64 run has them unrounded.
_AGREEMENT = 2.0**-18


def verified(spec: Spec, operator: Operator, seed: int, may_use_gpu: bool) -> Operator:
    """`operator`, told how the real spec rounds. In float64 at least, the two must agree."""
    shapes = tuple(x.shape for x in spec.first.inputs)
    program = Program(operator.name, operator.dtypes[0], shapes)
    case = Case(program, Fill(spec.filler.names(shapes, {})[0]), seed)
    call = make_call(operator, case)
    blank = Result(case.id, operator.name, program.dtype, ERROR, ordinary=True, case=case)

    front, is_large = (
        cast("TorchFront", spec.front),
        work_of(spec.first) >= LEAST_WORK and may_use_gpu,
    )
    platform = "gpu" if is_large and front.devices(is_large)[0] != "cpu" else "cpu"
    screened = operator.screened_by(screeners_for(platform, "torch"))

    def judged(outputs: list[np.ndarray]) -> Result:
        diagnoser = Diagnoser(seeks_causes=False)
        return judge(blank, screened, call, as_returned((*outputs,)), spec.model, None, diagnoser)

    real = front.real(spec.flat, call.inputs, is_large)
    try:
        outputs = real.as_it_is()
    except Exception as error:
        message = f"the spec raises on its inputs: {type(error).__name__}: {error}"
        raise UsageError(message) from error
    result = judged(outputs)
    if result.failed and not result.imprecision:
        if _agree(_if_it_runs(real.in_float64), spec, call):
            return replace(operator, left_out=lambda: (*operator.left_out(), _FAILS_ITSELF))
        raise TranslationError(
            "jaxval's reading of the spec gives other values than the spec itself, so the kernel "
            f"was not judged. Please report it. What the real spec gave:\n{result}"
        )
    if not result.failed and any(y.dtype.itemsize == 2 for y in outputs):
        # PyTorch's paths for views often round more in a half type.
        result = judged(_if_it_runs(real.on_views) or outputs)
    return replace(operator, own_excess=result.imprecision.excess if result.imprecision else 0)


def _if_it_runs(run: Callable[[], list[np.ndarray]]) -> list[np.ndarray] | None:
    with contextlib.suppress(Exception):  # the spec may need its own strides, or take bits apart
        return run()
    return None


def _agree(real: list[np.ndarray] | None, spec: Spec, call: Call) -> bool:
    """If they do in float64, it is PyTorch's own kernels that are off."""
    if real is None:
        return False
    for y, bound in zip(real, spec.bound(call, Model()), strict=True):
        value = np.asarray(bound.value)
        size = np.max(np.abs(value), initial=0, where=np.isfinite(value))
        if not np.allclose(y, value, rtol=0, atol=_AGREEMENT * size, equal_nan=True):
            return False
    return True

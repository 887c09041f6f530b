"""From a wrong layer of a model file to a saved case and a reproducer of that one node."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxval import catalog
from jaxval.bounds.enclosure import Enclosure
from jaxval.bounds.model import Model
from jaxval.cases.saved import SavedCase
from jaxval.core.call import Call, OutputSpec
from jaxval.core.errors import UsageError
from jaxval.core.quantized import values_of
from jaxval.core.result import Result
from jaxval.frontends.models.network import Layer, Network, Runnable, Values
from jaxval.frontends.models.readings import Reading
from jaxval.reproducer.nodes import NodeModel, node_script
from jaxval.runner.model_process import ModelProcess
from jaxval.runner.pool import Pool
from jaxval.runner.process import Crash
from jaxval.runner.saved_cases import described, minimized
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings
from jaxval.targets import sessions
from jaxval.targets.runtimes import runtime_kernel_name
from jaxval.verdict.blocks import enclosures

_SECONDS_TO_SHRINK = 1.0


@dataclass(frozen=True)
class ModelFailure:
    target: str
    network: Network
    layer: Layer
    values: Values
    """The inputs of the layer."""
    reading: Reading
    outputs: tuple[np.ndarray, ...]
    model: Model
    level: str
    """How far the runtime may optimize it."""
    alone: Runnable | None = None
    """A model of the layer alone, if that repeats its outputs."""

    def tried_alone(self, process: ModelProcess) -> Self:
        alone = self.network.isolated(self.layer, self.values)
        try:
            outputs = process.begun(alone, self.values, self.level)().values.values()
        except UsageError:
            return self
        pairs = zip(outputs, self.outputs, strict=True)
        repeats = all(np.array_equal(y, before, equal_nan=True) for y, before in pairs)
        return replace(self, alone=alone) if repeats else self

    def saved(self, failure: Result, may_shrink: bool = True) -> SavedCase:
        """A call of the catalogue is saved as that, and any other with its bound."""
        operator, call, *_ = self.reading
        outputs = self.reading.arranged(self.outputs)
        saved = SavedCase(failure, call, outputs, self.model, self.target, "numpy")
        specs = operator.output_specs(call)
        with np.errstate(all="ignore"):
            bounds = enclosures(operator, call, specs, self.model)
        # The bounds are in units of codes already.
        specs = tuple(spec._replace(dtype=spec.storage.name, qinfo=None) for spec in specs)
        script = self._script(saved, specs, bounds)
        if not catalog.is_builtin(operator):
            return replace(_with_bound(saved, specs, bounds), reproducer=script)
        saved = described(saved, operator)
        return replace(self._shrunk(saved) if may_shrink else saved, reproducer=script)

    def _script(
        self, saved: SavedCase, specs: tuple[OutputSpec, ...], bounds: list[Enclosure]
    ) -> str:
        if self.alone is None:
            return ""
        call = Call(tuple(self.values[key] for key in self.alone.inputs), {})
        runner = sessions.runner_of(self.target, self.level)
        node = NodeModel(self.alone.data, *runner, self.reading.view)
        return node_script(node, replace(saved, call=call), specs, bounds)

    def _shrunk(self, saved: SavedCase) -> SavedCase:
        """If the target's own kernel for the operator fails alike, a small call of that."""
        op = saved.result.op
        with contextlib.suppress(UsageError, Crash):
            pool = Pool(Settings(ops=(op,), target=self.target, model=self.model))
            with contextlib.closing(pool):
                if (small := pool.with_session(_minimized, saved)) is not None:
                    name = runtime_kernel_name(self.target, op)
                    return replace(small, kernel=name, address=name)
        return saved


def _minimized(session: Session, saved: SavedCase) -> SavedCase | None:
    assert saved.result.case
    new_trial = functools.partial(session.trial, saved.result.case.program)
    small = minimized(saved, new_trial, fixed=(), may_reshape=True, seconds=_SECONDS_TO_SHRINK)
    return None if small is saved else described(small, catalog.lookup(saved.result.op))


def _with_bound(
    saved: SavedCase, specs: tuple[OutputSpec, ...], bounds: list[Enclosure]
) -> SavedCase:
    from jaxval.frontends.calling import Convention  # these load JAX
    from jaxval.frontends.stored import attachment

    call = Call(tuple(np.asarray(values_of(x)) for x in saved.call.inputs), {})
    convention = Convention.of(call.inputs, lambda leaf: True, False)
    return replace(
        saved, call=call, attachment=attachment(convention, specs, bounds, (), saved.result.draws)
    )

"""The audit of a model file: its runtime runs it, and each layer is judged on what it received."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.core.dtypes import is_float
from jaxval.core.errors import UsageError
from jaxval.core.grounds import Gap, listing
from jaxval.core.quantized import QArray
from jaxval.core.result import Result
from jaxval.frontends.models import open_model
from jaxval.frontends.models.feeds import Given, feeds_for
from jaxval.frontends.models.meaning import Lacking
from jaxval.frontends.models.network import Layer, Network, Values
from jaxval.frontends.models.readings import Reading
from jaxval.runner.known import KnownFailure
from jaxval.runner.ledger import Ledger, is_too_wide
from jaxval.runner.model_failures import ModelFailure
from jaxval.runner.model_process import ModelProcess
from jaxval.runner.untouched import Untouched, Visit
from jaxval.targets.device import describe_environment, find_device
from jaxval.targets.runtimes import PACKAGES
from jaxval.targets.sessions import USUAL
from jaxval.verdict.contract import as_returned
from jaxval.verdict.diagnosis import Diagnoser, Leads
from jaxval.verdict.judge import judge

_UNJUDGED = Gap("some nodes were not judged", "The lines that follow name them.")
_UNEXPLAINED = Gap(
    "the untouched model computes something else, and that could not be judged",
    "Try another target, or audit the parts of the model.",
)

_SHARES_PROBED = (1, 1 / 256)
_PROBED = "the bound is too wide on the real inputs: this shows on random ones"
_ONLY_NAN = "a result of nothing but NaN, which other inputs may avoid"

type Watch = Callable[[Iterable[Any], int], Iterable[Any]]
"""Shows progress through some items, given their count."""


class _Judged(NamedTuple):
    result: Result
    reading: Reading
    outputs: tuple[np.ndarray, ...]


class ModelAudit:
    """Once it has run, its `ledger` has the results and `failures` the means to save them."""

    def __init__(
        self, path: Path, target: str, model: Model, known: tuple[KnownFailure, ...], seed: int
    ) -> None:
        self._path, self._target, self._seed = path, target, seed
        environment = describe_environment(find_device("cpu", "numpy"), PACKAGES[target])
        name = f"{path.name} in {target}"
        facts = {"arrays": "numpy", "settings": {"kernel": name, "target": target, "seed": seed}}
        self.ledger = Ledger[Layer](model, known, environment | facts)
        self.failures: dict[str, ModelFailure] = {}
        self.outputs: dict[str, np.ndarray] = {}
        self._causes: set[str] = set()
        self._too_wide: list[Layer] = []
        self._unjudged: dict[str, list[str]] = defaultdict(list)

    def run(self, given: Given, watch: Watch) -> None:
        with ModelProcess(self._target) as process:
            network = open_model(self._path)
            values = process.exposing(network, feeds_for(network.ports, given, self._seed))
            untouched = Untouched.begun(process, network, values)
            for layer in watch(network.layers, len(network.layers)):
                self._judge_first(Visit(network, layer, values, USUAL, layer))
            if untouched:
                self._follow(untouched, watch)
            for layer in self._too_wide:
                self._probe(process, network, layer, values)
            self.failures = {name: x.tried_alone(process) for name, x in self.failures.items()}
        for what in [*network.left_out, *self._told_unjudged()]:
            self.ledger.skip(what)
            self.ledger.add_gap(_UNJUDGED)
        self.ledger.finish(self.outputs.values())

    def _judge_first(self, visit: Visit) -> None:
        if (found := self._judged(visit)) is None:
            return
        self._enter(visit, found)
        self.ledger.judged.update(node.kind for node in visit.layer.nodes)
        if is_too_wide(found.result):
            self._too_wide.append(visit.layer)
        if not (found.reading.only_moves or found.result.failed) and all(
            map(_is_all_nan, found.outputs)
        ):
            self._unjudged[_ONLY_NAN].append(visit.layer.node.name)

    def _follow(self, untouched: Untouched, watch: Watch) -> None:
        """What the runtime has made of a layer counts only if it fails, and then for that layer."""
        try:
            for visits in untouched.further_visits():
                for visit in watch(visits, len(visits)):
                    if (
                        earlier := self.ledger.result_of(visit.origin)
                    ) is None or not earlier.failed:
                        self._judge_again(visit)
            self.outputs, self.ledger.facts["departure"] = untouched.outputs, untouched.departure
        except UsageError as error:  # the results so far still stand
            self.ledger.add_gap(Gap("the untouched model could not be followed", str(error)))
        if not untouched.is_explained:
            self.ledger.add_gap(_UNEXPLAINED)

    def _judge_again(self, visit: Visit) -> None:
        found = self._judged(visit)
        if found and found.result.failed:
            self._enter(visit, found)
        elif visit.must_pass and not (found and found.result.ok and not is_too_wide(found.result)):
            self.ledger.add_gap(_UNEXPLAINED)

    def _probe(self, process: ModelProcess, network: Network, layer: Layer, values: Values) -> None:
        """A result that cancels, as the mean of centered values does, says little of its kernel.

        So the layer runs alone on other floats, and then with most of them zeroed.
        """
        alone, rng = network.isolated(layer, values), np.random.default_rng(0)
        floats = {key: values[key] for key in alone.inputs if is_float(values[key].dtype)}
        for share in _SHARES_PROBED if floats else ():
            if (result := self.ledger.result_of(layer)) is None or not is_too_wide(result):
                return
            probed = dict(values)
            for key, x in floats.items():
                kept = rng.random(x.shape) < share
                probed[key] = np.asarray(rng.standard_normal(x.shape) * kept).astype(x.dtype)
            with contextlib.suppress(UsageError):  # such values may be invalid for it
                probed |= process.begun(alone, probed)().values
                visit = Visit(network, layer, probed, USUAL, layer, _PROBED)
                if found := self._judged(visit):
                    self._enter(visit, found)

    def _enter(self, visit: Visit, found: _Judged) -> None:
        result, reading, outputs = found
        if result.failed:
            result = result.with_note(visit.note) if visit.note else result
            inputs = {key: visit.values[key] for key in visit.layer.inputs}
            self.failures[result.id] = ModelFailure(
                self._target,
                visit.network,
                visit.layer,
                inputs,
                reading,
                outputs,
                self.ledger.model,
                visit.level,
            )
        self.ledger.enter(visit.origin, result, reading.only_moves)

    def _judged(self, visit: Visit) -> _Judged | None:
        """It passes if any reading does. If none does, the first is the one that is told."""
        layer, node, model = visit.layer, visit.origin.node, self.ledger.model
        try:
            readings = visit.network.readings(layer, visit.values)
            first = next(readings)
        except Lacking as lacking:
            if not layer.is_fusion:  # each of its nodes has been judged, and what replaced them
                why = f" ({lacking})" if str(lacking) else ""
                self._unjudged[layer.node.kind + why].append(node.name)
            return None
        op = first.operator.name if first.operator.name in catalog.operators() else layer.node.kind
        source = f"{node.name} ({node.kind}, node {node.place})"
        blank = self.ledger.blank(visit.origin, op, first.call, source, node.name)
        outputs = tuple(visit.values[key] for key in layer.outputs if key)

        def judged(reading: Reading, diagnoser: Diagnoser | None = None) -> Result:
            output = as_returned(reading.arranged(outputs))
            return judge(blank, reading.operator, reading.call, output, model, None, diagnoser)

        if (result := judged(first)).failed:
            with contextlib.suppress(Lacking):
                result = next((each for each in map(judged, readings) if not each.failed), result)
        # The causes and the trades are those of one kernel, and not of several in a row.
        is_in_floats = layer.after and not isinstance(first.call.lead, QArray)
        if result.failed and not (layer.is_fusion or is_in_floats):
            result = judged(first, Diagnoser(Leads(self._causes)))
        return _Judged(result, first, outputs)

    def _told_unjudged(self) -> Iterator[str]:
        for what, names in self._unjudged.items():
            yield f"{what}, at {listing(dict.fromkeys(names), len(names))}"


def _is_all_nan(y: np.ndarray) -> bool:
    return is_float(y.dtype) and y.size > 0 and bool(np.isnan(y).all())

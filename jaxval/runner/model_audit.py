"""The audit of a model file: its runtime runs it, and each layer is judged on what it received."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.core.dtypes import is_float
from jaxval.core.grounds import Gap, listing
from jaxval.core.privacy import short_path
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


class ModelAudit:
    """Once it has run, its `ledger` has the results and `failures` the means to save them."""

    def __init__(
        self, path: Path, target: str, model: Model, known: tuple[KnownFailure, ...], seed: int
    ) -> None:
        self._path, self._target, self._seed = path, target, seed
        environment = describe_environment(find_device("cpu", "numpy"), PACKAGES[target])
        name = f"{Path(short_path(path)).name} in {target}"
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
                self._visit(Visit(network, layer, values, USUAL, layer))
            if untouched:
                for visits in untouched.further_visits():
                    for visit in watch(visits, len(visits)):
                        self._visit(visit)
                self.outputs, self.ledger.facts["departure"] = (
                    untouched.outputs,
                    untouched.departure,
                )
                if not untouched.is_explained:
                    self.ledger.add_gap(_UNEXPLAINED)
            for layer in self._too_wide:
                self._probe(process, network, layer, values)
            self.failures = {
                name: each.tried_alone(process) for name, each in self.failures.items()
            }
        for what in [*network.left_out, *self._told_unjudged()]:
            self.ledger.skip(what)
            self.ledger.add_gap(_UNJUDGED)
        self.ledger.finish(self.outputs.values())

    def _probe(self, process: ModelProcess, network: Network, layer: Layer, values: Values) -> None:
        """A result that cancels, as the mean of centered values does, says little of its kernel.

        So the layer runs alone on other floats, and then with most of them zeroed.
        """
        alone, rng = network.isolated(layer, values), np.random.default_rng(0)
        floats = {key: values[key] for key in alone.inputs if is_float(values[key].dtype)}
        for share in _SHARES_PROBED if floats else ():
            if (result := self.ledger.result_of(layer)) is None or not is_too_wide(result):
                return
            fed = {
                key: (rng.standard_normal(x.shape) * (rng.random(x.shape) < share)).astype(x.dtype)
                for key, x in floats.items()
            }
            probed = {**values, **fed}
            probed.update(process.begun(alone, probed)().values)
            self._visit(Visit(network, layer, probed, USUAL, layer, _PROBED))

    def _visit(self, visit: Visit) -> None:
        """A further result of a layer counts only if it says more than the first."""
        ledger, (network, layer, values, level, origin, note, must_pass) = self.ledger, visit
        if (earlier := ledger.result_of(origin)) is not None and earlier.failed:
            return
        try:
            result, reading, outputs = self._judged(network, layer, values, origin)
        except Lacking as lacking:
            if must_pass:
                ledger.add_gap(_UNEXPLAINED)
            if not layer.is_fusion:  # each of its nodes has been judged, and what replaced them
                why = f" ({lacking})" if str(lacking) else ""
                self._unjudged[layer.node.kind + why].append(origin.node.name)
            return
        if must_pass and not result.failed and (not result.ok or is_too_wide(result)):
            ledger.add_gap(_UNEXPLAINED)
        if earlier is None and layer is origin:
            ledger.judged.update(node.kind for node in layer.nodes)
            self._too_wide += [layer] * is_too_wide(result)
            if not reading.only_moves and all(map(_is_all_nan, outputs)) and not result.failed:
                self._unjudged[_ONLY_NAN].append(layer.node.name)
        elif not (result.failed or (note == _PROBED and result.ok)):
            return
        if result.failed:
            result, kept = (
                result.with_note(note) if note else result,
                {key: values[key] for key in layer.inputs},
            )
            self.failures[result.id] = ModelFailure(
                self._target, network, layer, kept, reading, outputs, ledger.model, level
            )
        ledger.enter(origin, result, reading.only_moves)

    def _judged(
        self, network: Network, layer: Layer, values: Values, step: Layer
    ) -> tuple[Result, Reading, tuple[np.ndarray, ...]]:
        """It passes if any reading does. If none does, the first is the one that is told."""
        readings, model = network.readings(layer, values), self.ledger.model
        first, node = next(readings), step.node
        op = first.operator.name if first.operator.name in catalog.operators() else layer.node.kind
        source = f"{node.name} ({node.kind}, node {node.place})"
        blank = self.ledger.blank(step, op, first.call, source, node.name)

        def judged(reading: Reading, diagnoser: Diagnoser | None = None) -> Result:
            output = as_returned(reading.arranged(outputs))
            return judge(blank, reading.operator, reading.call, output, model, None, diagnoser)

        outputs = tuple(values[key] for key in layer.outputs if key)
        if (result := judged(first)).failed:
            passing = (each for each in map(judged, readings) if not each.failed)
            if (result := next(passing, result)).failed:
                # The causes and the trades are those of one kernel, and not of several in a row.
                is_whole = not layer.is_fusion and (
                    not layer.after or isinstance(first.call.lead, QArray)
                )
                result = judged(first, Diagnoser(Leads(self._causes))) if is_whole else result
        return result, first, outputs

    def _told_unjudged(self) -> Iterator[str]:
        for what, names in self._unjudged.items():
            yield f"{what}, at {listing(dict.fromkeys(names), len(names))}"


def _is_all_nan(y: np.ndarray) -> bool:
    return is_float(y.dtype) and y.size > 0 and bool(np.isnan(y).all())

"""The run of a model with no tensor exposed, and what more there is to judge because of it.

Exposing a tensor can undo a fusion. So, where the runtime tells what it has made of the model,
the nodes of that graph are judged too, and each stretch that it has changed is held to the file.
"""

import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from jaxval.core.departures import Departure, departure_of
from jaxval.core.dtypes import CODE_TYPES, FLOAT32, float_format, is_float
from jaxval.core.grounds import listing
from jaxval.frontends.models.network import Layer, Network, Rewritable, Values
from jaxval.frontends.models.stretches import stretches_of
from jaxval.runner.model_process import ModelProcess, Ran
from jaxval.targets.sessions import AS_IT_IS, USUAL

_SHOWS = "this shows in the untouched model"


class Visit(NamedTuple):
    network: Network
    layer: Layer
    values: Values
    level: str
    """How far the runtime may optimize a model of this layer alone."""
    origin: Layer
    """The layer of the file that it stands for."""
    note: str = ""
    """What a failure says of how it was found."""
    must_pass: bool = False
    """Whether the untouched model departs grossly here, from the same inputs."""


@dataclass
class Untouched:
    process: ModelProcess
    network: Network
    exposed: Values
    """Every tensor of the run that exposed them."""
    outcome: Callable[[], Ran]
    is_explained: bool = True
    """False if its outputs come from something that cannot be judged."""
    _changed: dict[str, Departure] = field(default_factory=dict)

    @classmethod
    def begun(cls, process: ModelProcess, network: Network, exposed: Values) -> Self | None:
        if (model := network.untouched()) is None:
            return None
        outcome = functools.cache(process.begun(model, exposed, rewrites=True))
        return cls(process, network, exposed, outcome)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        return self.outcome().values

    def further_visits(self) -> Iterator[list[Visit]]:
        departures = self._departures(self.outputs)
        if not isinstance(self.network, Rewritable):
            self.is_explained = not any(each.is_gross(self._unit) for each in departures.values())
            return
        yield list(self._real_nodes(self.network, is_same=not departures))
        if departures:
            yield list(self._stretches(self.network))

    @property
    def departure(self) -> str:
        names = {key: layer.node.name for layer in self.network.layers for key in layer.outputs}
        if not (departures := self._departures(self.outputs)):
            return "The untouched model gives the same output."
        key = max(departures, key=departures.__getitem__)
        first = next((f" It first departs at {names[k]}." for k in names if k in self._changed), "")
        output = f"The untouched model's output from {names.get(key, key)}"
        return f"{output} {departures[key].words}.{first}"

    def _real_nodes(self, network: Rewritable, is_same: bool) -> Iterator[Visit]:
        """If the outputs agree, a node whose elements have been judged needs no more judging."""
        rewritten = network.rewritten(self.outcome().rewritten)
        values = self.process.exposing(rewritten, self.exposed, AS_IT_IS)
        self.is_explained = not any(
            departure_of(values.get(k, y), y) for k, y in self.outputs.items()
        )
        origins = _Origins(network)
        judged = {_elements(layer, self.exposed) for layer in network.layers if is_same}
        for layer in rewritten.layers:
            origin = origins.of(layer)
            if not (judged and _elements(layer, values) in judged):
                note = f"{_SHOWS}, as {layer.node.kind}"
                yield Visit(rewritten, layer, values, AS_IT_IS, origin, note)

    def _stretches(self, network: Rewritable) -> Iterator[Visit]:
        rewritten = network.rewritten(self.process.fused(network, self.exposed))
        values = self.process.exposing(rewritten, self.exposed, AS_IT_IS)
        kept = self._kept(rewritten, values)
        self._changed, known = self._departures(kept), {**self.exposed, **kept}
        made_by = {layer.outputs: layer for layer in rewritten.layers}
        for whole, last, starts_alike in stretches_of(network.layers, known, kept, self._changed):
            changes = [self._changed[key] for key in last.outputs if key in self._changed]
            other = made_by.get(last.outputs)
            is_intact = other and whole is last and _is_same_node(last, other, known, values)
            if not is_intact and (changes or not starts_alike):
                must_pass = starts_alike and any(each.is_gross(self._unit) for each in changes)
                merged = f", where {listing(node.name for node in whole.nodes)} are merged"
                note = _SHOWS + merged * whole.is_fusion
                yield Visit(network, whole, known, USUAL, last, note, must_pass)

    def _kept(self, rewritten: Network, values: Values) -> dict[str, np.ndarray]:
        """The tensors of the file that the rewritten network has too."""
        found = {key: values.get(key) for layer in self.network.layers for key in layer.outputs}
        # The runtime hands float16 results on in float32, even where it keeps a rounded copy.
        halves = [key for key, y in found.items() if y is not None and y.dtype == np.float16]
        found |= dict.fromkeys(key for key in halves if key not in self.outputs)
        origins = _Origins(self.network)
        for layer in rewritten.layers:
            # On x86 the runtime moves int8 codes to uint8, under another name.
            origin, y = origins.named_by(layer), values.get(layer.outputs[0])
            is_gone = origin and found[origin.outputs[0]] is None
            if origin and is_gone and y is not None and y.dtype == np.uint8:
                found[origin.outputs[0]] = (y ^ 128).view(np.int8)
        return {
            k: y for k, y in found.items() if y is not None and _stands_for(y, self.exposed.get(k))
        }

    def _departures(self, values: Values) -> dict[str, Departure]:
        found = {
            k: departure_of(self.exposed[k], y) for k, y in values.items() if k in self.exposed
        }
        return {key: departure for key, departure in found.items() if departure}

    @functools.cached_property
    def _unit(self) -> float:
        dtypes = {
            self.exposed[key].dtype for key in self.exposed.keys() - self.network.constants.keys()
        }
        return max(
            (float_format(each).unit for each in dtypes if is_float(each)), default=FLOAT32.unit
        )


class _Origins:
    """The runtime names a new node after a node or a tensor that it replaces."""

    def __init__(self, network: Network) -> None:
        pairs = [(layer, node) for layer in network.layers for node in layer.nodes]
        self._by_name = {key: layer for layer, node in pairs for key in node.outputs}
        self._by_name |= {node.name: layer for layer, node in pairs}
        self._last = network.layers[0]

    def named_by(self, layer: Layer) -> Layer | None:
        name = layer.node.name
        stems = [name[: found.start()] for found in re.finditer("[_/]|$", name)]
        known = (self._by_name.get(each) for each in [*stems[::-1], *layer.outputs] if each)
        return next(filter(None, known), None)

    def of(self, layer: Layer) -> Layer:
        """A node that stands for none, such as a transposition, goes with the one before it."""
        self._last = self.named_by(layer) or self._last
        return self._last


def _stands_for(y: np.ndarray, exposed: np.ndarray | None) -> bool:
    """Codes that are mostly far off are under another scale, or in another order."""
    if exposed is None or (y.shape, y.dtype) != (exposed.shape, exposed.dtype):
        return False
    is_codes = y.dtype.name in CODE_TYPES.values() and y.size
    return not is_codes or np.median(np.abs(y.astype(np.int32) - exposed)) <= 1


def _is_same_node(layer: Layer, other: Layer, values: Values, others: Values) -> bool:
    wiring = [[(node.kind, node.inputs) for node in each.nodes] for each in (layer, other)]
    pairs = ((values.get(key), others.get(key)) for key in layer.inputs)
    return wiring[0] == wiring[1] and not any(itertools.starmap(departure_of, pairs))


def _elements(layer: Layer, values: Values) -> tuple[int, ...]:
    """Checksums of its outputs that do not depend on their layout."""
    outputs = (values[key].ravel() for key in layer.outputs if key in values)
    return tuple(zlib.crc32(np.sort(y.view(f"u{y.itemsize}"), stable=True).data) for y in outputs)

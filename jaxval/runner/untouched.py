"""The run of a model with no tensor exposed, and what more there is to judge because of it.

Exposing a tensor can undo a fusion. So, where the runtime tells what it has made of the model,
the nodes of that graph are judged too, and its fusions are held to the nodes that they replace.
"""

import functools
import re
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from jaxval.core.grounds import listing
from jaxval.frontends.models.network import Layer, Network, Rewritable, Runnable, Values
from jaxval.runner.model_process import ModelProcess, Ran
from jaxval.targets.sessions import AS_IT_IS, FUSING, USUAL


class Visit(NamedTuple):
    network: Network
    layer: Layer
    values: Values
    level: str
    """How far the runtime may optimize a model of this layer alone."""
    origin: Layer
    """The layer of the file that it stands for."""


@dataclass
class Untouched:
    process: ModelProcess
    network: Network
    model: Runnable
    exposed: Values
    """Every tensor of the run that exposed them."""
    outcome: Callable[[], Ran]
    is_repeated: bool = True
    """Whether the graph that the runtime told gives these very outputs."""
    _inner: Values = field(default_factory=dict)

    @classmethod
    def begun(cls, process: ModelProcess, network: Network, exposed: Values) -> Self | None:
        if (model := network.untouched()) is None:
            return None
        outcome = functools.cache(process.begun(model, exposed, rewrites=True))
        return cls(process, network, model, exposed, outcome)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        return self.outcome().values

    def further_visits(self) -> Iterator[list[Visit]]:
        is_same = _agree(self.outputs, self.exposed)
        if isinstance(self.network, Rewritable):
            yield list(self._real_nodes(self.network, is_same))
            if not is_same:
                yield list(self._fusions(self.network))

    @property
    def departure(self) -> str:
        layers = [(key, layer.node.name) for layer in self.network.layers for key in layer.outputs]

        def differences(values: Values) -> Iterator[tuple[str, str]]:
            shared = ((key, name) for key, name in layers if key in values and key in self.exposed)
            found = ((name, _difference(values[key], self.exposed[key])) for key, name in shared)
            return ((name, words) for name, words in found if words)

        told = [f"the output of {name} {words}" for name, words in differences(self.outputs)]
        if not told:
            return "the untouched model gives the same outputs, bit for bit"
        first = next((f" from {name} on" for name, _ in differences(self._inner)), "")
        return f"the untouched model departs from the audited run{first}: {listing(told, 2)}"

    def _real_nodes(self, network: Rewritable, is_same: bool) -> Iterator[Visit]:
        """If the outputs agree, a node whose elements have been judged needs no more judging."""
        rewritten, values = self._run(network, self.outcome().rewritten)
        self.is_repeated, origins = _agree(self.outputs, values), _Origins(network)
        judged = {_elements(layer, self.exposed) for layer in network.layers if is_same}
        for layer in rewritten.layers:
            origin = origins.of(layer)
            if not (judged and _elements(layer, values) in judged):
                yield Visit(rewritten, layer, values, AS_IT_IS, origin)

    def _fusions(self, network: Rewritable) -> Iterator[Visit]:
        """From before the runtime changes layouts, since that renames the tensors."""
        data = self.process.begun(self.model, self.exposed, FUSING, rewrites=True)().rewritten
        _, values = self._run(network, data)
        origins = {key: layer for layer in network.layers for key in layer.outputs}
        shared = (key for key in origins if key in values and key in self.exposed)
        self._inner = {k: values[k] for k in shared if values[k].shape == self.exposed[k].shape}
        known = ChainMap(dict(self._inner), dict(self.exposed))
        for layer in network.fusions(known, self._inner):
            yield Visit(network, layer, known, USUAL, origins[layer.outputs[0]])

    def _run(self, network: Rewritable, data: bytes) -> tuple[Network, Values]:
        rewritten = network.rewritten(data)
        feeds = {port.key: self.exposed[port.key] for port in rewritten.ports}
        inner = self.process.begun(rewritten.exposed(), feeds, AS_IT_IS)().values
        return rewritten, ChainMap(inner, feeds, dict(rewritten.constants))


class _Origins:
    """The runtime names a new node after a node or a tensor that it replaces."""

    def __init__(self, network: Network) -> None:
        pairs = [(layer, node) for layer in network.layers for node in layer.nodes]
        self._by_name = {key: layer for layer, node in pairs for key in node.outputs}
        self._by_name |= {node.name: layer for layer, node in pairs}
        self._last = network.layers[0]

    def of(self, layer: Layer) -> Layer:
        """A node that stands for none, such as a transposition, goes with the one before it."""
        name = layer.node.name
        stems = [name[: found.start()] for found in re.finditer("[_/]|$", name)]
        known = (self._by_name.get(each) for each in [*stems[::-1], *layer.outputs] if each)
        self._last = next(filter(None, known), self._last)
        return self._last


def _agree(outputs: Values, others: Values) -> bool:
    """An output that is no layer's, such as an input, is the same anyway."""
    return all(np.array_equal(y, others.get(key, y), equal_nan=True) for key, y in outputs.items())


def _elements(layer: Layer, values: Values) -> tuple[int, ...]:
    """Checksums of its outputs that do not depend on their layout."""
    outputs = (values[key].ravel() for key in layer.outputs if key in values)
    return tuple(zlib.crc32(np.sort(y.view(f"u{y.itemsize}"), stable=True).data) for y in outputs)


@np.errstate(all="ignore")
def _difference(untouched: np.ndarray, exposed: np.ndarray) -> str:
    if untouched.shape != exposed.shape:
        return f"has shape {untouched.shape}, not {exposed.shape}"
    a, b = untouched.astype(np.float64), exposed.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return ""
    at = np.unravel_index(np.argmax(np.where(differs, np.abs(a - b), -1)), a.shape)
    count = f"{np.count_nonzero(differs)} of {a.size} elements"
    return f"differs in {count}, most at {list(map(int, at))} ({a[at]:.7g} for {b[at]:.7g})"

"""The distinct layers of a model file, for a suite. Their shapes come from one run of it."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxval import catalog
from jaxval.core.grounds import listing
from jaxval.frontends.models import open_model, target_for
from jaxval.frontends.models.feeds import Given, feeds_for
from jaxval.frontends.models.meaning import Lacking
from jaxval.frontends.models.network import Network, Rewritable, Values
from jaxval.runner.model_process import ModelProcess
from jaxval.suites.layers import layer_of
from jaxval.suites.scope import ModelLayer, ModelLayers
from jaxval.targets.sessions import AS_IT_IS


def layers_in(path: Path, given: Given, target: str | None) -> ModelLayers:
    """A `target` also gets the layers that it makes of them, such as uint8 ones from int8."""
    layers: dict[ModelLayer, None] = {}
    others: dict[str, None] = {}
    with ModelProcess(target_for(path, None)) as process:
        network = open_model(path)
        feeds = feeds_for(network.ports, given, seed=0)
        for kind, layer in _layers(network, process.exposing(network, feeds)):
            layers |= {layer: None} if layer else {}
            others |= {} if layer else {kind: None}
        if target == process.target and isinstance(network, Rewritable):
            rewritten = network.rewritten(process.fused(network, feeds))
            found = _layers(rewritten, process.exposing(rewritten, feeds, AS_IT_IS))
            layers |= dict.fromkeys(layer for _, layer in found if layer and layer.recipe)
    left_out = [f"nodes that are no operator of the catalogue: {listing(others, 12)}"] * bool(
        others
    )
    digest = zlib.crc32(repr(list(layers)).encode())
    return ModelLayers(f"{path.name} ({digest:08x})", tuple(layers), (*left_out, *network.left_out))


def _layers(network: Network, values: Values) -> Iterator[tuple[str, ModelLayer | None]]:
    """The kind of each node. One that is no call of the catalogue has no layer."""
    for layer in network.layers:
        try:
            reading = next(network.readings(layer, values))
        except Lacking:
            yield layer.node.kind, None
            continue
        operator, call = reading.unfused or reading.operator, reading.call
        if catalog.is_builtin(operator) and call.dtype in operator.suite_dtypes:
            yield layer.node.kind, layer_of(operator, call)
        elif not reading.only_moves:
            yield layer.node.kind, None

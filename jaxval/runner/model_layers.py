"""The distinct layers of a model file, for a suite. Their shapes come from one run of it."""

import zlib
from collections import ChainMap, Counter
from pathlib import Path

from jaxval import catalog
from jaxval.core.dtypes import CODE_TYPES
from jaxval.core.grounds import listing
from jaxval.frontends.models import open_model, target_for
from jaxval.frontends.models.feeds import Given, feeds_for
from jaxval.frontends.models.meaning import Lacking
from jaxval.runner.model_process import ModelProcess
from jaxval.suites.layers import layer_of
from jaxval.suites.scope import ModelLayer, ModelLayers


def layers_in(path: Path, given: Given) -> ModelLayers:
    with ModelProcess(target_for(path, None)) as process:
        network = open_model(path)
        feeds = feeds_for(network.ports, given, seed=0)
        exposed = process.begun(network.exposed(), feeds)().values
    values = ChainMap(exposed, feeds, dict(network.constants))
    layers: dict[ModelLayer, None] = {}
    others: Counter[str] = Counter()
    for layer in network.layers:
        try:
            reading = next(network.readings(layer, values))
        except Lacking:
            others[layer.node.kind] += 1
            continue
        operator, call = reading.unfused or reading.operator, reading.call
        if catalog.is_builtin(operator) and call.dtype in (*operator.dtypes, *CODE_TYPES):
            layers[layer_of(operator, call)] = None
        elif not reading.only_moves:
            others[layer.node.kind] += 1
    left_out = [f"nodes that are no operator of the catalogue: {listing(others, 12)}"] * bool(
        others
    )
    digest = zlib.crc32(repr(list(layers)).encode())
    return ModelLayers(f"{path.name} ({digest:08x})", tuple(layers), (*left_out, *network.left_out))

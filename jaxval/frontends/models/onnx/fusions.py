"""The float nodes that a runtime has merged, as one formula that their result is held to.

Judging what the runtime has made of them would not show a mistake in the merging itself.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxval.core.dtypes import is_float
from jaxval.frontends.models.meaning import Asked, Formula, Lacking
from jaxval.frontends.models.network import Layer, Node, Values
from jaxval.frontends.models.onnx.tasks import translators_of
from jaxval.frontends.models.readings import REFUSALS, Task

_MOST_NODES = 32


def fusions_of(layers: Sequence[Layer], values: Values, kept: Collection[str]) -> Iterator[Layer]:
    """Each ends in a tensor that the runtime has `kept`, and reaches back to others that it has."""
    behind: dict[str, dict[Node, None] | None] = {}
    """For a tensor that is gone, the nodes that make it. None if no formula can."""
    rounded: set[str] = set()
    for layer in layers:
        node, outputs = layer.node, [key for key in layer.outputs if key]
        gives_floats = all(key in values and is_float(values[key].dtype) for key in outputs)
        # Shapes and masks are the same in any run, so they serve as they are.
        if not gives_floats and (
            node.kind in ("Shape", "Size") or rounded.isdisjoint(layer.inputs)
        ):
            continue
        rounded.update(outputs)
        parts = [behind.get(key, {}) for key in layer.inputs]
        nodes = {each: None for part in parts for each in part or ()}
        is_plain = gives_floats and len(outputs) == 1 and not layer.before and None not in parts
        is_plain = is_plain and len(nodes) < _MOST_NODES
        for key in outputs:
            if key not in kept:
                behind[key] = nodes | {node: None} if is_plain else None
            elif is_plain and nodes:
                yield Layer(node, layer.outputs, tuple(nodes), is_fusion=True)


def fusion_task(layer: Layer, values: Values, constants: Values, version: int) -> Task:
    from jaxval.frontends.models.tracing import computed  # it loads JAX

    fed = [key for key in layer.inputs if key not in constants]

    def step(node: Node, known: dict[str, Any]) -> Any:
        like = values[node.outputs[0]]
        for translator in translators_of(node.kind):
            with contextlib.suppress(*REFUSALS):
                asked = Asked(node.attributes, {0: like.dtype}, version)
                result = computed(translator(asked, *map(known.get, node.inputs)))
                asked.require_all_read()
                return (result[0] if isinstance(result, tuple) else result).reshape(like.shape)
        raise Lacking(node.kind)

    def formula(*inputs: Any) -> Any:
        known = {key: values[key] for key in layer.inputs} | dict(zip(fed, inputs))
        for node in layer.nodes:
            known[node.outputs[0]] = step(node, known)
        return known[layer.outputs[0]]

    asked, inputs = Asked({}, {0: values[layer.outputs[0]].dtype}), [values[key] for key in fed]
    return Task(lambda: [lambda node, *inputs: Formula(formula, inputs)], asked, inputs)

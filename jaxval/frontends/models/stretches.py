"""Cuts a network at the tensors that its runtime has kept while rewriting it."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxval.core.dtypes import is_float
from jaxval.frontends.models.network import MOST_NODES_FUSED, Layer, Node, Values


class Stretch(NamedTuple):
    whole: Layer
    """Its one layer, or a fusion of several."""
    last: Layer
    starts_alike: bool
    """Whether it gets the same inputs in the rewritten network as in the file's."""


def stretches_of(
    layers: Sequence[Layer], values: Values, kept: Collection[str], changed: Collection[str]
) -> Iterator[Stretch]:
    """Each ends in a tensor that is `kept`. Some of those have `changed` their values."""
    behind: dict[str, tuple[Node, ...]] = {}
    """For a tensor that is gone, the nodes that make it: at most one too many for a fusion."""
    moved, rounded = set(changed), set[str]()
    for layer in layers:
        outputs, inputs = [key for key in layer.outputs if key], layer.inputs
        has_floats = any(key in values and is_float(values[key].dtype) for key in inputs + outputs)
        # Shapes and masks are the same in any run, so they serve as they are.
        if layer.node.kind in ("Shape", "Size") or (not has_floats and rounded.isdisjoint(inputs)):
            continue
        rounded.update(outputs)
        earlier = tuple(dict.fromkeys(node for key in inputs for node in behind.get(key, ())))
        nodes, starts_alike = (
            (*earlier, *layer.nodes)[-MOST_NODES_FUSED - 1 :],
            moved.isdisjoint(inputs),
        )
        gone = [key for key in outputs if key not in kept]
        behind |= dict.fromkeys(gone, nodes)
        moved.update(() if starts_alike else gone)
        if gone != outputs:
            whole = Layer(nodes[-1], layer.outputs, nodes[:-1], is_fusion=True)
            yield Stretch(whole if earlier else layer, layer, starts_alike)

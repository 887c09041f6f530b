"""Finds the QDQ groups: a float node between DequantizeLinear and QuantizeLinear nodes.

A runtime may run such a group as one integer kernel, but not once a tensor within it is exposed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jaxval.core.dtypes import CODE_TYPES
from jaxval.frontends.models.network import Layer, Node, Values

QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")
_CLAMPS = ("Relu", "Clip")


def layers_of(nodes: Sequence[Node], returned: Collection[str], constants: Values) -> list[Layer]:
    producers = {key: node for node in nodes for key in node.outputs}
    readers: dict[str, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for key in filter(None, node.inputs):
            readers[key].append(node)
    for key in returned:
        readers[key].append(None)

    def follower(node: Node, kinds: Collection[str]) -> Node | None:
        """The one node that reads its result, if the other inputs of that are constants."""
        first, *others = readers[node.outputs[0]] or [None]
        is_fit = (
            first and first.kind in kinds and all(k in constants for k in first.inputs[1:] if k)
        )
        return first if is_fit and not others else None

    def group(node: Node) -> Layer | None:
        sources = (producers.get(key) for key in dict.fromkeys(node.inputs))
        before = tuple(each for each in sources if each and each.kind in DEQUANTIZE)
        if not before or len(node.outputs) != 1 or node.kind in (*QUANTIZE, *DEQUANTIZE):
            return None
        clamp = follower(node, _CLAMPS)
        last = follower(clamp or node, QUANTIZE)
        if not (last and _gives_plain_codes(last, constants)):
            return None
        return Layer(node, last.outputs, before, (clamp, last) if clamp else (last,))

    groups = {node: found for node in nodes if (found := group(node))}
    merged = {each for layer in groups.values() for each in layer.after}
    for node in nodes:
        users = readers[node.outputs[0]] if node.kind in DEQUANTIZE else ()
        if users and all(each in groups for each in users):
            merged.add(node)
    return [
        groups.get(node) or Layer(node, _used(node.outputs, readers))
        for node in nodes
        if node not in merged
    ]


def _gives_plain_codes(quantize: Node, constants: Values) -> bool:
    scale, *zero_point = (constants[key] for key in quantize.inputs[1:] if key)
    return scale.size == 1 and all(x.dtype.name in CODE_TYPES.values() for x in zero_point)


def _used(outputs: tuple[str, ...], readers: dict[str, list[Node | None]]) -> tuple[str, ...]:
    """Up to the last that anything reads, since an unused one may be of no interest."""
    last = max((i for i, key in enumerate(outputs) if readers.get(key)), default=0)
    return outputs[: last + 1]

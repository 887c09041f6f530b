"""Tells which inputs of a graph are weights, biases and gains, and how large each is in a model.

With standard normal weights, each layer multiplies its input by the root of its width. A deep
function then saturates or overflows, and its outputs say little about most of its steps.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jaxval.graph.program import Graph, Slot, Step
from jaxval.graph.rules.elementary import FUNCTIONS
from jaxval.graph.vocabulary import ADDITIONS, PASSING_ON, PRODUCTS, summed_terms


class Size(NamedTuple):
    mean: float
    deviation: float


USUAL, GAIN, _BIAS = Size(0.0, 1.0), Size(1.0, 1 / 8), Size(0.0, 1 / 16)


class _Origin(NamedTuple):
    """A tensor that holds elements of inputs or of constants, at most scaled."""

    positions: frozenset[int]
    """Of the inputs that are to be filled."""
    elements: int
    """Before any broadcast."""


def parameter_sizes(graph: Graph, free: Collection[int]) -> dict[int, Size]:
    """For the parameters among the inputs at the positions `free`. The first use decides."""
    origins = {
        slot: _Origin(frozenset({i} & {*free}), math.prod(slot.shape))
        for i, slot in enumerate(graph.inputs)
    }
    sizes: dict[int, Size] = {}
    for origin, size in _uses(graph, origins):
        sizes = dict.fromkeys(origin.positions, size) | sizes
    return {position: size for position, size in sizes.items() if size != USUAL}


def may_saturate(graph: Graph) -> bool:
    """Whether a function such as exp is applied to a product that the graph does not scale down."""
    unscaled: set[Slot] = set()
    for step in graph.all_steps():
        if step.name in FUNCTIONS and not unscaled.isdisjoint(step.inputs):
            return True
        is_product = step.name in PRODUCTS and not _is_scaled(graph, step)
        if is_product or not unscaled.isdisjoint(step.inputs):
            unscaled.update(step.outputs)
    return False


def has_softmax(graph: Graph, of_products: bool = False) -> bool:
    """Whether exp is applied to something that a maximum has gone into, and a product too."""
    steps = list(graph.all_steps())
    exps = [step for step in steps if step.name in ("exp", "exp2")]
    for source in ("reduce_max", "dot") if of_products else ("reduce_max",):
        reached: set[Slot] = set()
        for step in steps:
            if step.name == source or not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        exps = [step for step in exps if not reached.isdisjoint(step.inputs)]
    return bool(exps)


def _uses(graph: Graph, given: Mapping[Slot, _Origin]) -> Iterator[tuple[_Origin, Size]]:
    origins = {slot: _Origin(frozenset(), x.size) for slot, x in graph.constants.items()}
    origins.update(given)
    for step in graph.steps:
        known = [origins[slot] for slot in step.inputs if slot in origins]
        whole = max(math.prod(slot.shape) for slot in step.outputs)
        for body in step.bodies:
            yield from _uses(body, _handed_to(body, step, origins))
        if step.name in PRODUCTS:
            yield from _weights(graph, step, [origins.get(slot) for slot in step.inputs[:2]])
        elif step.name in PASSING_ON and step.inputs and step.inputs[0] in origins:
            elements = known[0].elements if step.name in ("broadcast", "cast") else whole
            positions = frozenset[int]().union(*(each.positions for each in known))
            origins |= dict.fromkeys(step.outputs, _Origin(positions, min(elements, whole)))
        elif step.name in (*ADDITIONS, "mul", "div"):
            for each in known:
                if each.elements < whole:
                    yield each, _BIAS if step.name in ADDITIONS else GAIN
                elif step.name == "mul" and all(slot.shape for slot in step.inputs):
                    origins[step.outputs[0]] = each  # weights with a norm folded in


def _handed_to(body: Graph, step: Step, origins: Mapping[Slot, _Origin]) -> dict[Slot, _Origin]:
    """The inputs of a body are the last of its step's. A scan's carry counts as computed."""
    constants, carried = step.params["counts"][:2] if step.name == "scan" else (0, 0)
    return {
        inner: origins[outer]._replace(elements=math.prod(inner.shape))
        for inner, outer in zip(reversed(body.inputs), reversed(step.inputs))
        if outer in origins and inner not in body.inputs[constants : constants + carried]
    }


def _weights(
    graph: Graph, product: Step, operands: list[_Origin | None]
) -> Iterator[tuple[_Origin, Size]]:
    """The second operand, unless that is computed. Nothing is scaled to meet given weights."""
    direct = list(filter(None, operands))
    if direct and all(each.positions for each in direct) and not _is_scaled(graph, product):
        yield direct[-1], Size(0.0, 1 / math.sqrt(max(summed_terms(product), 1)))
    yield from ((each, USUAL) for each in direct)


def _is_scaled(graph: Graph, product: Step) -> bool:
    """Whether the result is multiplied or divided by a number, as the scores of attention are."""
    readers = [step for step, _ in graph.readers(product.outputs[0], tuple(PASSING_ON))]
    if len(readers) != 1 or not (reader := readers[0]):
        return False
    return reader.name in ("mul", "div") and not all(x.shape for x in reader.inputs)

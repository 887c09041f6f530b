"""What it costs to bound a graph, counted in elements."""

import math
from collections.abc import Iterator

from jaxval.graph.program import Graph
from jaxval.graph.vocabulary import summed_terms

_PRODUCTS_PER_ELEMENT = 64
# A step costs as much as so many elements, however small it is.
_OVERHEAD = 1500


def work_of(program: Graph) -> float:
    return sum(work_terms(program))


def work_terms(program: Graph) -> Iterator[float]:
    """Each is a product of sizes."""
    yield from (math.prod(slot.shape) for slot in program.inputs)
    for step in program.steps:
        size = math.prod(step.shape)
        yield _OVERHEAD
        yield 0 if step.name in ("broadcast", "reshape", "transpose") else size
        yield size * summed_terms(step) / _PRODUCTS_PER_ELEMENT
        for body in step.bodies:
            yield from (step.params.get("length", 1) * term for term in work_terms(body))

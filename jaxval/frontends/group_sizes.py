"""The inputs that hold the group sizes of a ragged product, which no ordinary fill would suit."""

import numpy as np

from jaxval.core.call import Shape
from jaxval.graph.program import Graph
from jaxval.graph.rules.grouped import ragged_length

# Below 1, most of the rows go to a few groups, and some groups stay empty.
_EVENNESS = (0.2, 1.0, 8.0)


def shared_lengths(graph: Graph) -> dict[int, int]:
    """By the position of each such input, the most that its sizes may add up to."""
    lengths: dict[int, int] = {}
    for position, source in enumerate(graph.inputs):
        for step, slot in graph.readers(source, ("identity", "cast")):
            if not step or step.name != "ragged_dot" or slot != step.inputs[2]:
                continue
            if source.dtype.kind in "iu" and (length := ragged_length(step)) is not None:
                lengths[position] = min(length, lengths.get(position, length))
    return lengths


def dealt_sizes(rng: np.random.Generator, shape: Shape, dtype: np.dtype, length: int) -> np.ndarray:
    """They cover the whole length, since many kernels leave the rows past the end unwritten."""
    shares = rng.dirichlet(np.full(shape[-1], rng.choice(_EVENNESS)))
    return rng.multinomial(min(length, np.iinfo(dtype).max), shares, shape[:-1]).astype(dtype)

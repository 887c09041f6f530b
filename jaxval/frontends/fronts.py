"""What a `Spec` asks of the front end for its library, and JAX's answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxval.frontends.holdings import Holdings
from jaxval.frontends.tracing import trace
from jaxval.graph.program import Graph

type Flat = Callable[..., list[Any]]
"""A function from arrays to a list of arrays."""
# The ways to run the real spec.
AS_IT_IS, ON_VIEWS, IN_FLOAT64 = "as it is", "on views", "in float64"


class Front:
    library = "JAX"
    narrows = True
    """Whether an int32 in its graphs may stand for an int64."""
    holdings: Holdings | None = None
    """What a PyTorch spec holds."""

    def trace(self, flat: Flat, structs: Sequence[jax.ShapeDtypeStruct]) -> Graph:
        return trace(flat, *structs, is_spec=True).graph

    def run(self, flat: Flat, arrays: Sequence[np.ndarray], way: str) -> list[np.ndarray]:
        """What the real spec returns. Only a front end with `holdings` is asked."""
        raise NotImplementedError

    def left_out(self) -> Iterator[str]:
        """What the spec does that is not judged."""
        return iter(())

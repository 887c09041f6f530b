"""What a `Spec` asks of the front end for its library, and JAX's answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax

from jaxval.frontends.holdings import Holdings
from jaxval.frontends.tracing import trace
from jaxval.graph.program import Graph

type Flat = Callable[..., list[Any]]
"""A function from arrays to a list of arrays."""


class Front(Protocol):
    library: str
    narrows: bool
    """Whether an int32 in its graphs may stand for an int64."""
    holdings: Holdings

    def trace(self, flat: Flat, structs: Sequence[jax.ShapeDtypeStruct]) -> Graph: ...

    def left_out(self) -> Iterator[str]:
        """What the spec does that is not judged."""


class JaxFront:
    library, narrows, holdings = "JAX", True, Holdings()

    def trace(self, flat: Flat, structs: Sequence[jax.ShapeDtypeStruct]) -> Graph:
        return trace(flat, *structs, is_spec=True).graph

    def left_out(self) -> Iterator[str]:
        return iter(())

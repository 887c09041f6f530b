"""Adds to a graph the steps of a small JAX function, which is how translations are written."""

from collections.abc import Callable, Sequence

import jax

from jaxval.frontends.tracing import trace
from jaxval.graph.building import Builder
from jaxval.graph.program import Graph, Slot


class Splicer:
    """`known` has the graphs that have been traced, by key. The traces of a spec share it."""

    def __init__(self, known: dict[str, Graph]) -> None:
        self.builder, self._known = Builder(), known

    def add(self, key: str, function: Callable[..., object], slots: Sequence[Slot]) -> list[Slot]:
        """`key` must tell the function, and the types of its operands, from any other."""
        if key not in self._known:
            self._known[key] = _traced(function, slots)
        return self.builder.splice(self._known[key], slots)

    def one(self, function: Callable[..., jax.Array], *slots: Slot) -> Slot:
        return self.builder.splice(_traced(function, slots), slots)[0]


def _traced(function: Callable[..., object], slots: Sequence[Slot]) -> Graph:
    with jax.enable_x64(True):
        structs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in slots)
        return trace(function, *structs, is_spec=True).graph

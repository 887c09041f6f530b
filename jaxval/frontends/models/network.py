"""What an audit needs to know of a model file, whatever its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from jaxval.frontends.models.readings import Reading

LARGEST_MODEL = 2**31 - 2**24
"""In bytes. Neither format holds 2 GiB, and the names of the exposed tensors need room."""

MOST_NODES_FUSED = 32

type Values = Mapping[str, np.ndarray]
"""Tensors by their keys."""


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    kind: str
    """Its operator, as the format calls it."""
    place: int
    """Its index among the nodes of the file."""
    inputs: tuple[str, ...]
    """The key of each tensor. That of an input which is left out is empty."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Layer:
    """What is judged as one: a node, with any that the runtime merges into it."""

    node: Node
    outputs: tuple[str, ...]
    before: tuple[Node, ...] = ()
    """They give it its operands: by dequantizing them, unless this is a fusion."""
    after: tuple[Node, ...] = ()
    """They clamp and quantize its result."""
    is_fusion: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        return *self.before, self.node, *self.after

    @property
    def inputs(self) -> list[str]:
        inner = {"", *(key for node in self.nodes for key in node.outputs)}
        read = (key for node in self.nodes for key in node.inputs if key not in inner)
        return list(dict.fromkeys(read))


class Port(NamedTuple):
    """An input of a model, and what the model tells of its values."""

    key: str
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    """An open size is its name, which may be empty. None leaves the rank open too."""
    span: tuple[float, float] | None = None
    """The range of real values that it is quantized to."""
    below: int | None = None
    """The length of the table that it indexes."""
    usual: tuple[int, ...] | None = None
    """The shape that the file suggests, if some sizes are open."""


class Runnable(NamedTuple):
    """A model as its runtime takes it, with the keys of its inputs and outputs in order."""

    data: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]


class Network(Protocol):
    layers: Sequence[Layer]
    """In the order in which they can run."""
    ports: Sequence[Port]
    constants: Values
    left_out: Sequence[str]
    """What is in the file and in none of the layers."""

    def untouched(self) -> Runnable | None:
        """The model as it is, if the runtime can run it."""

    def exposed(self) -> Runnable:
        """The model with the outputs of all its layers as outputs."""

    def isolated(self, layer: Layer, values: Values) -> Runnable:
        """A model of this layer alone, for inputs like `values`."""

    def readings(self, layer: Layer, values: Values) -> Iterator[Reading]:
        """The ways in which a right runtime may compute it. Raises Lacking if none is known."""


@runtime_checkable
class Rewritable(Network, Protocol):
    """A network whose runtime tells what it has made of it."""

    def rewritten(self, data: bytes) -> Network: ...

"""What a node computes, as a translator tells it.

A translator takes an `Asked` and the node's inputs. It gives a `Request` for an operator of the
catalogue, an `Exact` result or a `Formula`, or raises `Lacking`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxval.core.attributes import Attrs
from jaxval.core.call import Shape
from jaxval.core.dtypes import is_float


class Lacking(Exception):
    """A translator does not cover this node. The message names what it would need."""


def needs(condition: object, what: str) -> None:
    if condition:
        raise Lacking(what)


class View(NamedTuple):
    """How a node's first output becomes the operator's: reshaped, transposed, reshaped again."""

    shape: Shape = (-1,)
    permutation: Shape = (0,)

    def of(self, output: np.ndarray, shape: Shape) -> np.ndarray:
        return output.reshape(self.shape).transpose(self.permutation).reshape(shape)


@dataclass
class Asked:
    """A node, as one translator sees it. An attribute that it does not read is not understood."""

    attributes: Mapping[str, Any]
    dtypes: Mapping[int, np.dtype] = field(default_factory=dict)
    """By position, those of the outputs that are judged."""
    version: int = 0
    outputs: int = 1
    """How many the node has in all."""
    view: View | None = None
    """The translator sets it, if the operator's output is arranged in another way."""
    read: set[str] = field(default_factory=set)
    way: int = 0
    ways: int = 1

    def take(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.attributes.get(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.take(name, default))

    def ignore(self, *names: str) -> None:
        """For attributes that change no result."""
        self.read.update(names)

    def either[T](self, *choices: T) -> T:
        """For what is up to the runtime. The node is translated again for each choice."""
        self.ways = len(choices)
        return choices[self.way]

    def require_all_read(self) -> None:
        unread = sorted(self.attributes.keys() - self.read)
        needs(unread, f"attribute {', '.join(unread)}")


class Request(NamedTuple):
    op: str
    inputs: tuple[Any, ...]
    attrs: Attrs


class Exact(NamedTuple):
    outputs: tuple[ArrayLike, ...]
    only_moves: bool = True


class Formula(NamedTuple):
    """A JAX function of `inputs`. It is traced in their floats, and the others stay arrays."""

    function: Callable[..., Any]
    inputs: tuple[Any, ...]


type Meaning = Request | Exact | Formula
type Translator = Callable[..., Meaning]


def call(op: str, *inputs: Any, **attrs: Any) -> Request:
    """Optional inputs that a node leaves out are dropped."""
    return Request(op, tuple(x for x in inputs if x is not None), attrs)


def plain(op: str) -> Translator:
    return lambda node, *inputs: call(op, *inputs)


def exact(function: Callable[..., Any], only_moves: bool = True) -> Translator:
    """From a function that computes the outputs in NumPy, with no rounding."""

    def translate(node: Asked, *inputs: np.ndarray) -> Exact:
        found = function(node, *inputs)
        return Exact(tuple(found) if isinstance(found, tuple | list) else (found,), only_moves)

    return translate


def formula(function: Callable[..., Any]) -> Translator:
    """From a function that computes the outputs in JAX."""
    return lambda node, *inputs: Formula(functools.partial(function, node), inputs)


def of_inputs(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a node that has no attributes."""
    return lambda node, *inputs: function(*inputs)


def of_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that would round floats."""

    def checked(node: Asked, *inputs: np.ndarray) -> Any:
        needs(is_float(inputs[0].dtype), "floats")
        return function(node, *inputs)

    return checked


def padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for the optional inputs that a node leaves off the end."""
    needs(any(x is not None for x in inputs[count:]), "its further inputs")
    return [*inputs, *[None] * count][:count]


def ints(tensor: np.ndarray | None) -> Any:
    return None if tensor is None else tensor.tolist()

"""Between the flat tuples of arrays that the runner deals in, and a user's pytrees."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxval.core.encoding import Json
from jaxval.core.errors import UsageError, Violation, require
from jaxval.core.privacy import public
from jaxval.core.quantized import Array, on_host
from jaxval.frontends.gradients import with_gradients
from jaxval.frontends.holdings import Holdings
from jaxval.targets.interface import is_jitted
from jaxval.targets.naming import Kernel, kernel_name, load_kernel

type PyTree = Any
"""A user's arguments or result: arrays and plain values, in any nest of containers."""


class Place(NamedTuple):
    """Where a leaf lies in a pytree."""

    path: tuple[str, ...]
    """A name or a position for each level."""
    is_ordered: bool = True
    """False within a dict, whose order means nothing."""

    def __str__(self) -> str:
        return ".".join(self.path)

    def below(self, name: object, is_ordered: bool = True) -> "Place":
        return Place((*self.path, str(name)), self.is_ordered and is_ordered)


ROOT = Place(())


def placed(tree: PyTree, place: Place = ROOT) -> Iterator[tuple[Place, PyTree]]:
    """The leaves in JAX's order. Containers that JAX takes for leaves are opened too."""
    for keys, leaf in jax.tree.flatten_with_path(tree)[0]:
        here = place
        for key in keys:
            name = next(getattr(key, n) for n in ("name", "idx", "key") if hasattr(key, n))
            here = here.below(name, not isinstance(key, jax.tree_util.DictKey))
        members = _members(leaf)
        if members is None:
            yield here, leaf
        for name, member in members or ():
            yield from placed(member, here.below(name, not isinstance(leaf, Mapping)))


def _members(leaf: object) -> list[tuple[object, PyTree]] | None:
    if hasattr(leaf, "dtype"):
        return None
    if isinstance(leaf, Mapping):
        return list(leaf.items())
    if isinstance(leaf, tuple | list):  # as torch.return_types are
        return list(zip(getattr(leaf, "__match_args__", range(len(leaf))), leaf))
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        return [(field.name, getattr(leaf, field.name)) for field in dataclasses.fields(leaf)]
    return None


def arranged(returned: PyTree, wanted: Sequence[Place] | None) -> list[Array]:
    """The leaves of what a kernel `returned`, in the order of the `wanted` places.

    They are paired by name where they have names, or else in order.
    """
    pairs = list(placed(returned))
    places, leaves = [place for place, _ in pairs], [leaf for _, leaf in pairs]
    if wanted is None or len(leaves) == len(wanted) == 1:
        return leaves
    if len(leaves) != len(wanted):
        raise Violation("wrong type", f"got {len(leaves)} outputs, expected {len(wanted)}")
    for key in (lambda place: place.path, _names):
        by_key = dict(zip(map(key, places), leaves))
        if len(by_key) == len(leaves) and by_key.keys() == set(map(key, wanted)):
            return [by_key[key(place)] for place in wanted]
    # The outputs are paired by position, unless one has the name of another of the spec's.
    named = set(filter(None, map(_names, wanted)))
    names = zip(map(_names, places), map(_names, wanted))
    is_misplaced = any(found in named and found != due for found, due in names)
    if is_misplaced or not all(place.is_ordered for place in (*places, *wanted)):
        got, expected = (", ".join(map(str, each)) for each in (places, wanted))
        raise Violation("wrong type", f"the outputs are {got}, and the spec's are {expected}")
    return leaves


def _have_equal_values(y: object, x: Array) -> bool:
    return hasattr(y, "dtype") and np.array_equal(on_host(y), on_host(x), equal_nan=True)  # type: ignore[call-overload]


def _names(place: Place) -> tuple[str, ...]:
    return tuple(part for part in place.path if not part.isdecimal())


class _Array:
    """Stands for an array among the arguments."""


@dataclass(frozen=True)
class Convention:
    """How a function is called. With `gradients`, a cotangent follows for each float output."""

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[object, ...]
    """Plain Python values are passed as they are."""
    gradients: bool = False
    outputs: tuple[Place, ...] | None = None
    """The places of the spec's outputs, once they are known."""
    mutable: tuple[int, ...] = ()
    """The positions of the arrays that are updated in place. The spec returns them last."""
    keywords: tuple[str, ...] = ()
    """The names of the last arguments, which go by keyword."""
    parameters: tuple[str, ...] = ()
    """The names of tensors that the function holds. Their gradients follow those of the inputs."""
    has_state: bool = False
    """Whether the spec updates what it holds, so that each call must start from the same values."""

    @classmethod
    def of(cls, args: PyTree, is_array: Callable[[object], bool], gradients: bool) -> "Convention":
        leaves, tree = jax.tree.flatten(args)
        return cls(tree, tuple(_Array() if is_array(x) else x for x in leaves), gradients)

    @property
    def count(self) -> int:
        return sum(isinstance(leaf, _Array) for leaf in self.leaves)

    @property
    def is_flat(self) -> bool:
        """Whether the arrays are simply the arguments."""
        is_plain = not (self.gradients or self.keywords or self.mutable or self.has_state)
        return is_plain and self.tree == jax.tree.structure((0,) * self.count)

    def apply(self, function: Kernel, arrays: Sequence[Array]) -> PyTree:
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, _Array) else x for x in self.leaves]
        arguments = jax.tree.unflatten(self.tree, leaves)
        first = len(arguments) - len(self.keywords)
        return function(*arguments[:first], **dict(zip(self.keywords, arguments[first:])))

    def arrays_among(self, arguments: tuple[PyTree, ...]) -> list[Array]:
        pairs = zip(self.leaves, self.tree.flatten_up_to(arguments))
        return [x for leaf, x in pairs if isinstance(leaf, _Array)]

    def input_names(self, function: Kernel) -> list[str]:
        """For each array, its parameter of `function` and its place within that."""
        try:
            parameters = inspect.signature(
                getattr(function, "forward", function)
            ).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except ValueError:  # a built-in that does not tell
            names = []
        arguments = jax.tree.unflatten(self.tree, self.leaves)
        names += [f"input {i}" for i in range(len(names), len(arguments))]
        names[len(arguments) - len(self.keywords) :] = self.keywords
        pairs = (pair for name, x in zip(names, arguments) for pair in placed(x, Place((name,))))
        return [str(place) for place, leaf in pairs if isinstance(leaf, _Array)]

    def call(self, function: Kernel, *arrays: Array, held: Mapping[str, Array]) -> list[Array]:
        """The leaves of the result, then any gradients. The function holds the tensors `held`."""

        def flat(*inputs: Array) -> list[Array]:
            returned = self.apply(function, inputs)
            if self.mutable and self.outputs and not isinstance(inputs[0], jax.Array):
                return [*self._others(returned, inputs), *(inputs[i] for i in self.mutable)]
            return arranged(returned, self.outputs)

        if len(arrays) == self.count:
            return flat(*arrays)
        for name in self.parameters:
            require(name in held, f"the kernel has no parameter {name!r}")
        parameters = [held[name] for name in self.parameters]
        return with_gradients(flat, arrays[: self.count], arrays[self.count :], parameters)

    def _others(self, returned: PyTree, inputs: Sequence[Array]) -> list[Array]:
        """The outputs that are no mutable inputs. The kernel may have returned those too."""
        assert self.outputs
        count = len(self.outputs) - len(self.mutable)
        leaves = [leaf for _, leaf in placed(returned)]
        if len(leaves) == count:
            return arranged(returned, self.outputs[:count])
        updated = [inputs[i] for i in self.mutable]
        for is_updated in (operator.is_, _have_equal_values):
            for i in reversed(range(len(leaves))):
                if len(leaves) > count and any(is_updated(leaves[i], x) for x in updated):
                    del leaves[i]
        if len(leaves) > count:
            detail = "what the kernel returns for a mutable input is not what it left in that input"
            raise Violation("wrong type", detail)
        pairs = [(place, y) for place, y in placed(returned) if any(y is kept for kept in leaves)]
        by_path = {place.path: y for place, y in pairs}
        is_named = all(place.path in by_path and _names(place) for place in self.outputs[:count])
        return [by_path[place.path] for place in self.outputs[:count]] if is_named else leaves

    def to_json(self) -> Json:
        """None if an argument is private, or an object that only its own class could rebuild."""
        try:
            arguments = _encoded(jax.tree.unflatten(self.tree, self.leaves))
        except TypeError:
            return None
        plain = {name: x for name, x in vars(self).items() if name not in ("tree", "leaves")}
        return {"arguments": arguments, **plain}

    @classmethod
    def from_json(cls, data: Json) -> "Convention":
        if data is None:
            raise UsageError(
                "a saved case cannot hold the kernel's arguments: one is an object of its own "
                "class, an absolute path or a value of the environment"
            )
        leaves, tree = jax.tree.flatten(_decoded(data["arguments"]))
        places = data.get("outputs")  # format 1 has none, and went by order
        outputs = places and tuple(Place(tuple(path), flag) for path, flag in places)
        mutable, keywords, parameters = (
            tuple(data.get(name, ())) for name in ("mutable", "keywords", "parameters")
        )
        calling = mutable, keywords, parameters, data.get("has_state", False)
        return cls(tree, tuple(leaves), data["gradients"], outputs, *calling)


class FlatKernel:
    """A user's kernel as the runner calls it. One given by name is imported where it first runs."""

    def __init__(self, kernel: Kernel | str, convention: Convention, outputs: int) -> None:
        self._kernel, self.convention, self._outputs = kernel, convention, outputs
        self.__module__, _, self.__name__ = kernel_name(kernel).partition(":")
        self.is_jitted = is_jitted(kernel) and not convention.gradients
        # Made now, the holdings take their present state to a worker.
        self._holdings = None if isinstance(kernel, str) else Holdings(kernel, *convention.leaves)

    @functools.cached_property
    def adapted(self) -> Kernel:
        return load_kernel(self._kernel) if isinstance(self._kernel, str) else self._kernel

    def __call__(self, *arrays: Array) -> Array | tuple[Array, ...]:
        self._holdings = self._holdings or Holdings(self.adapted, *self.convention.leaves)
        call = functools.partial(self.convention.call, held=self._holdings.tensors)
        if self.convention.has_state:
            with self._holdings.kept():  # an output may be a buffer that is about to be put back
                leaves = [getattr(y, "clone", lambda y=y: y)() for y in call(self.adapted, *arrays)]
        else:
            leaves = call(self.adapted, *arrays)
        if len(leaves) != self._outputs:
            raise Violation("wrong type", f"got {len(leaves)} outputs, expected {self._outputs}")
        return tuple(leaves) if len(leaves) > 1 else leaves[0]


def _encoded(node: PyTree) -> Json:
    if isinstance(node, _Array):
        return {"array": None}
    if type(node) in (tuple, list):
        return {type(node).__name__: list(map(_encoded, node))}
    if type(node) is dict:
        return {"dict": [[_encoded(key), _encoded(item)] for key, item in node.items()]}
    if type(node) is float:
        return {"float": repr(node)}
    if node is None or type(node) in (bool, int) or (type(node) is str and public(node) == node):
        return {"plain": node}
    raise TypeError(type(node))


def _decoded(data: Json) -> PyTree:
    ((kind, content),) = data.items()
    if kind == "dict":
        return {_decoded(key): _decoded(item) for key, item in content}
    if kind in ("tuple", "list"):
        items = list(map(_decoded, content))
        return tuple(items) if kind == "tuple" else items
    if kind == "array":
        return _Array()
    return float(content) if kind == "float" else content

"""Pairs a kernel's outputs with the spec's: by name where they have names, or else in order."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxval.core.errors import Violation
from jaxval.core.quantized import Array

PyTree: TypeAlias = Any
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
    """The leaves of what a kernel `returned`, in the order of the `wanted` places."""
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


def _names(place: Place) -> tuple[str, ...]:
    return tuple(part for part in place.path if not part.isdecimal())

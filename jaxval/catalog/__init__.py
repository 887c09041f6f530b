"""One record for each operator: reference, bound, attributes, cases."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from importlib import import_module

from jaxval.catalog.integers import with_other_integers
from jaxval.catalog.record import Operator
from jaxval.core.errors import require, unknown

_FAMILIES = (
    *("pooling", "convolution", "linear", "resampling", "movement", "reduction", "scanning"),
    *("shaping", "indexing", "normalization", "weighting", "unary", "activation", "binary"),
    *("conversion", "block_scaling"),
)
_registered: dict[str, Operator] = {}
_sources: dict[str, str] = {}


def families() -> dict[str, list[Operator]]:
    """Those of the user's own come last, as the family `registered`."""
    found = {name: import_module(f"jaxval.catalog.{name}").OPERATORS for name in _FAMILIES}
    return found | ({"registered": list(_registered.values())} if _registered else {})


@functools.cache
def _builtin() -> dict[str, Operator]:
    by_family = families()
    listed = (operator for name in _FAMILIES for operator in by_family[name])
    return {operator.name: with_other_integers(operator) for operator in listed}


def operators() -> dict[str, Operator]:
    return _builtin() | _registered


def is_builtin(operator: Operator) -> bool:
    return _own(operator.name) is operator


def chains() -> dict[str, Operator]:
    """The operators of the `fusion` suite, such as `conv2d+add+activation`."""
    return import_module("jaxval.catalog.fusion").chains()


def is_chain(name: str) -> bool:
    return "+" in name


def _own(name: str) -> Operator | None:
    return (chains() if is_chain(name) else _builtin()).get(name)


def lookup(name: str | Operator) -> Operator:
    if isinstance(name, Operator):
        return name
    found = (_own(name) or _registered.get(name)) if isinstance(name, str) else None
    if found is None:
        raise unknown("operator", name, chains() if is_chain(str(name)) else operators())
    return found


def register(operator: Operator) -> Operator:
    """Adds an operator of your own, or replaces the one that you registered under its name."""
    require(isinstance(operator, Operator), f"register takes an Operator, got {operator!r}")
    # The name goes into case ids, file names and the names of tests.
    require(operator.name.isidentifier(), f"give the operator a name, not {operator.name!r}")
    require(operator.name not in _builtin(), f"{operator.name} is one of jaxval's own operators")
    _registered[operator.name] = operator
    return operator


@contextlib.contextmanager
def registering(module: str) -> Iterator[None]:
    """Notes that the operators which are registered meanwhile come from `module`."""
    before = set(_registered)
    yield
    require(_registered, f"{module} does not call jaxval.register")
    _sources.update((name, module) for name in _registered if name not in before)


def load_options(names: Iterable[str]) -> list[str]:
    """The words by which another command finds these operators."""
    modules = dict.fromkeys(_sources[name] for name in names if name in _sources)
    return [word for module in modules for word in ("--load", module)]


def lookup_stored(name: str) -> Operator:
    """As `lookup`, for a name that a file holds, and that is therefore no typo."""
    require(
        _own(name) or name in _registered,
        f"unknown operator {name!r}: name the module that registers it with --load",
    )
    return lookup(name)

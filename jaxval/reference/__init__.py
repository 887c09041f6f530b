"""The operators in NumPy, independent of `jaxval.ops`. Float results are unrounded float64.

Each has the signature of its namesake in `jaxval.ops`. The modules here trust their arguments, and
`jaxval.reference.<operator>` checks them first.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from jaxval.core.quantized import on_host

if TYPE_CHECKING:
    from jaxval.catalog import Operator


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    if name not in _operators():
        raise AttributeError(f"module {__name__!r} has no operator {name!r}")
    return _checked(_operators()[name])


def __dir__() -> list[str]:
    return sorted(_operators())


def _operators() -> dict[str, "Operator"]:
    # This import goes upward. The catalogue, which knows what each operator accepts, is built on
    # the modules of this package. None of them calls back here, so the public names can.
    from jaxval import catalog

    return catalog.operators()


@functools.cache
def _checked(operator: "Operator") -> Callable[..., object]:
    @functools.wraps(operator.reference)
    def reference(*args: object, **kwargs: object) -> object:
        call = operator.bind(args, kwargs, wide=True)
        return operator.reference(*map(on_host, call.inputs), **call.attrs)

    return reference

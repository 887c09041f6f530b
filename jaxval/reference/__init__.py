"""The operators in NumPy, independent of `jaxval.ops`. Float results are unrounded float64.

The modules here trust their arguments. `jaxval.reference.<operator>` checks them first.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    operators = import_module("jaxval.catalog").operators()
    if name not in operators:
        raise AttributeError(f"module {__name__!r} has no operator {name!r}")
    return _checked(operators[name])


def __dir__() -> list[str]:
    return sorted(import_module("jaxval.catalog").operators())


@functools.cache
def _checked(operator: Any) -> Callable[..., Any]:
    from jaxval.core.quantized import on_host

    @functools.wraps(operator.reference)
    def reference(*args: Any, **kwargs: Any) -> Any:
        call = operator.bind(args, kwargs, wide=True)
        return operator.reference(*map(on_host, call.inputs), **call.attrs)

    return reference

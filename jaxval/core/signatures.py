"""Names and signatures for the operators that a factory or a decorator makes.

They matter beyond `help`: the catalogue and `check` read an operator's attributes from them.
"""

import functools
import inspect
from collections.abc import Callable

# Attributes that many operators share end a signature in this order, which case ids follow too.
_LAST = ("mixed_precision", "layout", "out_qinfo", "arithmetic")


def named[F: Callable[..., object]](operator: F, name: str, doc: str) -> F:
    operator.__name__ = operator.__qualname__ = name
    operator.__doc__ = doc
    return operator


def wrapping[F: Callable[..., object]](
    function: Callable[..., object], wrapper: F, **added: object
) -> F:
    """`wrapper`, made to look like `function` with more attributes: `added` has their defaults."""
    parameters = dict(inspect.signature(function).parameters)
    for name, default in added.items():
        parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)

    def place(parameter: inspect.Parameter) -> tuple[int, int]:
        is_last = parameter.kind == parameter.KEYWORD_ONLY and parameter.name in _LAST
        return parameter.kind, _LAST.index(parameter.name) if is_last else -1

    # The wrapper takes QArrays too, so the annotations of `function` would mislead.
    bare = [each.replace(annotation=each.empty) for each in parameters.values()]
    functools.update_wrapper(wrapper, function)
    wrapper.__signature__ = inspect.Signature(sorted(bare, key=place))  # type: ignore[attr-defined]
    return wrapper

"""From a live kernel to the source text that makes it. No value of this process is written."""

import ast
import builtins
import contextlib
import inspect
import sys
from functools import partial
from types import FunctionType, ModuleType
from typing import cast

from jaxval.reproducer import literals, runtime, syntax
from jaxval.reproducer.modules import STAND_INS, Modules, is_library
from jaxval.reproducer.slicing import names_of
from jaxval.reproducer.syntax import Namespace, Unwritable
from jaxval.targets.naming import kernel_address, split_name

_LONGEST = 100_000
_SCRIPT_NAMES = {"run", "main", "under_test", "INPUTS", "OUTPUTS", "jax", "torch", "ml_dtypes"}
# A script never evaluates its annotations, so it does not import Any.
_RESERVED = {*_SCRIPT_NAMES, *dir(builtins), *dir(runtime)} - {"Any"}
_AS_IN_THE_SCRIPT = {
    "import numpy as np",
    "from pathlib import Path",
    "from typing import NamedTuple",
    *(f"{name} = copied('jaxval').{name}" for name in STAND_INS),
}
# A copy that imports QArray or QuantInfo from jaxval gets the script's stand-ins.
_JAXVAL = (
    "sys.modules['<copy of jaxval>'] = types.SimpleNamespace(QArray=QArray, QuantInfo=QuantInfo)"
)


def copy_of(kernel: object) -> tuple[str, str]:
    """Top-level statements for a script, and the expression that is the kernel after them."""
    modules = Modules()
    expression, sources = _expression(kernel, modules), modules.sources()
    if sum(map(len, sources.values())) > _LONGEST:
        raise Unwritable("it is too long")
    # The first module reads best as plain code. The others need namespaces of their own.
    home, plain = next(iter(sources), ""), ""
    prefix = f"copied({home!r})"
    if sources and not _clashes(sources[home]) and not any(prefix in s for s in sources.values()):
        expression, plain = expression.replace(f"{prefix}.", ""), sources.pop(home)
    quoted = [f"SOURCES[{name!r}] = {literals.quoted(text)}" for name, text in sources.items()]
    text = "\n\n".join(filter(None, [*quoted, plain]))
    if "copied('jaxval')" in text:
        text = f"{_JAXVAL}\n\n{text}"
    return text, expression


def is_plain(value: object) -> bool:
    """Whether a partial's argument is safe to write down: it can hold no secret and no weights."""
    return value is None or type(value) in (bool, int, float)


def _expression(value: object, modules: Modules) -> str:
    """Source that gives `value`. What it needs of the user's modules is added to `modules`."""
    if is_plain(value):
        return literals.value_source(value)
    address = kernel_address(value) if callable(value) and type(value) is not partial else None
    if address and not (home := split_name(address)[0]).endswith(".py") and is_library(home):
        return f"imported({address!r})"
    for namespace, name in _globals_holding(value):
        with contextlib.suppress(Unwritable):
            Modules().reference(namespace, name)  # a failure must leave nothing in the copy
            return modules.reference(namespace, name)
    if type(value) is partial:
        arguments = [_expression(each, modules) for each in (value.func, *value.args)]
        arguments += [f"{n}={_expression(each, modules)}" for n, each in value.keywords.items()]
        return f"functools.partial({', '.join(arguments)})"
    if not callable(value):
        raise Unwritable("it is an object that was made at run time")
    if hasattr(value, "__self__") and hasattr(value, "__name__"):  # a bound method
        return f"{_expression(value.__self__, modules)}.{value.__name__}"
    function = inspect.unwrap(value)
    if not isinstance(function, FunctionType):
        raise Unwritable("it is an object that was made at run time")
    node, definition = syntax.definition_of(function)
    # If what it wraps has a name of its own, it was wrapped later, and not by a decorator.
    inner = getattr(value, "__wrapped__", None)
    is_rewrapped = inner and (kernel_address(inner) or _globals_holding(inner))
    if function is value or (getattr(node, "decorator_list", None) and not is_rewrapped):
        (name,) = names_of(ast.parse(definition).body[0]).bound
        return modules.reference(function.__globals__, name, definition)
    if (jax := sys.modules.get("jax")) and type(value) is type(jax.jit(abs)):
        parameters = inspect.signature(value).parameters
        state = cast(dict[str, tuple[str, ...]], value.__getstate__())
        static = [name for name in parameters if name in state["static_argnames"]]
        options = f", static_argnames={static}" if static else ""
        return f"jax.jit({_expression(inner, modules)}{options})"
    raise Unwritable("it was wrapped at run time")


def _globals_holding(value: object) -> list[tuple[Namespace, str]]:
    """In the user's modules. The name that it was defined under comes first."""
    loaded = [vars(each) for each in [*sys.modules.values()] if type(each) is ModuleType]
    home = getattr(inspect.unwrap(value) if callable(value) else value, "__globals__", {})
    found = [
        (namespace, name)
        for namespace in [home, *(each for each in loaded if each is not home)]
        for name, each in [*namespace.items()]
        if each is value and not is_library(namespace["__name__"])
    ]
    return sorted(found, key=lambda pair: pair[1] != getattr(value, "__name__", None))


def _clashes(source: str) -> bool:
    """Whether it binds a name that the script uses for something else."""
    return any(
        names_of(node).bound & _RESERVED
        for node in ast.parse(source).body
        if ast.unparse(node) not in _AS_IN_THE_SCRIPT
        and not (isinstance(node, ast.Import) and not node.names[0].asname)
    )

"""From `MODULE:FUNCTION` to a kernel, and from a kernel to a name that leads back to it."""

import ast
import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxval.core.errors import UsageError, unknown
from jaxval.core.privacy import SHORTEST_SECRET
from jaxval.targets.importing import file_of, import_route, is_installed, load_module

Kernel = Callable[..., Any]


def load_kernel(name: str) -> Kernel:
    """What `module:function` or `file.py:function` names. `function(tile=8)` binds keywords."""
    source, path, keywords = split_name(name)
    found: Any = load_module(source)
    for part in path.split("."):
        if not hasattr(found, part):
            public = [n for n in dir(found) if n[0] != "_" and callable(getattr(found, n))]
            raise unknown(f"function of {source}", part, public)
        found = getattr(found, part)
    return functools.partial(found, **keywords) if keywords else found


def split_name(name: str) -> tuple[str, str, dict[str, object]]:
    """The module or file, the dotted path within it, and the keywords that are bound."""
    # A file's name may hold a colon or a bracket, and so may a keyword's value.
    for at in (i for i, letter in enumerate(name) if letter == ":" and i):
        with contextlib.suppress(SyntaxError, ValueError):
            node, keywords = ast.parse(name[at + 1 :].strip(), mode="eval").body, {}
            if isinstance(node, ast.Call) and not node.args and all(k.arg for k in node.keywords):
                keywords = {str(k.arg): ast.literal_eval(k.value) for k in node.keywords}
                node = node.func
            if all(map(str.isidentifier, (path := ast.unparse(node)).split("."))):
                return name[:at], path, keywords
    raise UsageError(f"a function must be given as MODULE:FUNCTION, got {name!r}")


def with_member(name: str, default: str) -> str:
    """`MODULE:FUNCTION`, where `name` may also be a module or a file alone."""
    is_bare = name.endswith(".py") or all(map(str.isidentifier, name.split(".")))
    return f"{name}:{default}" if is_bare else name


def kernel_name(kernel: Kernel | str) -> str:
    """For people to read. It need not lead back to the kernel."""
    if isinstance(kernel, str):
        return kernel
    if isinstance(kernel, functools.partial):
        return kernel_name(kernel.func) + (_bound_text(kernel) or "(...)")
    owner = getattr(kernel, "__self__", None)
    if isinstance(owner, type):  # as `apply` of a torch.autograd.Function, which is inherited
        return f"{kernel_name(owner)}.{kernel.__name__}"
    named: Any = kernel if hasattr(kernel, "__name__") else type(kernel)
    module = getattr(named, "__module__", None) or type(named).__module__
    return f"{module}:{getattr(named, '__qualname__', named.__name__)}"


def kernel_address(kernel: Kernel | str) -> str | None:
    """The name by which a command, run from this folder, gets this very kernel. None if none."""
    if isinstance(kernel, str):
        return kernel
    for module, path in _candidates(kernel):
        found = functools.reduce(lambda o, name: getattr(o, name, None), path.split("."), module)
        is_method = hasattr(kernel, "__self__") and type(found) is type(kernel)
        is_same = found is kernel or (is_method and found == kernel)  # each lookup binds anew
        if is_same and module and (source := _source(module)):
            return f"{source}:{path}"
    if type(kernel) is functools.partial and (bound := _bound_text(kernel)):
        address = kernel_address(kernel.func)
        return address + bound if address and not address.endswith(")") else None
    return None


def _candidates(kernel: Kernel) -> Iterator[tuple[ModuleType | None, str]]:
    """Where a kernel says that it lives, and then any global of that module that holds it."""
    home, _, path = kernel_name(getattr(kernel, "func", kernel)).partition(":")
    if module := sys.modules.get(home):
        yield module, path
        yield sys.modules.get(home.partition(".")[0]), path.rpartition(".")[2]
        yield from ((module, name) for name, value in [*vars(module).items()] if value is kernel)


def _source(module: ModuleType) -> str | None:
    """The MODULE of MODULE:FUNCTION. A script has none, since an import would run it again."""
    file = file_of(module)
    if module.__name__ == "__main__" or getattr(module, "__spec__", None) is None:
        return None
    if file is None or is_installed(file) or module.__name__.partition(".")[0] == "jaxval":
        return module.__name__
    if import_route(file) == (Path.cwd(), module.__name__):
        return module.__name__
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _bound_text(partial: functools.partial[object]) -> str:
    """The keywords as `split_name` reads them, or nothing if one cannot be written."""
    if partial.args or not all(map(is_literal, partial.keywords.values())):
        return ""
    nodes = ast.walk(ast.parse(repr(list(partial.keywords.values()))))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    if any(isinstance(value, str) and _may_be_secret(value, partial.func) for value in values):
        return ""
    return f"({', '.join(f'{name}={value!r}' for name, value in partial.keywords.items())})"


def _may_be_secret(text: str, function: Kernel) -> bool:
    """Whether a long string is missing from the kernel's source, as a password would be."""
    if len(text) < SHORTEST_SECRET:
        return False
    with contextlib.suppress(OSError, TypeError):
        return text not in inspect.getsource(inspect.getmodule(function) or function)
    return True


def is_literal(value: object) -> bool:
    """Whether `ast.literal_eval` gives it back from its `repr`."""
    if type(value) is dict:
        return all(map(is_literal, value.items()))
    if type(value) is tuple or type(value) is list:
        return all(map(is_literal, value))
    is_finite = type(value) is float and math.isfinite(value)
    return is_finite or value is None or type(value) in (bool, int, str)

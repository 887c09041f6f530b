"""Which array library a kernel is written in, as far as its code shows."""

import contextlib
import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

LIBRARIES = ("jax", "numpy", "torch")
_PACKAGES = {
    **dict.fromkeys(("jax", "jaxlib", "flax"), "jax"),
    **dict.fromkeys(("torch", "triton"), "torch"),
    **dict.fromkeys(("numpy", "scipy", "numba"), "numpy"),
}
_OWN_MODULES = {"ops": "jax", "quant": "jax", "reference": "numpy"}
_MOST_OBJECTS = 2000
"""Where the search stops, since a kernel may reach a whole library."""


def library_used_by(kernel: object, given: str | None = None, otherwise: str = "jax") -> str:
    """The first of JAX, PyTorch and NumPy that the kernel or what it calls mentions.

    A kernel that was `given` arrays of PyTorch gets those, unless its code is JAX's alone.
    """
    found = libraries_in(kernel)
    if given == "torch" and ("torch" in found or "jax" not in found):
        return given
    return next((name for name in ("jax", "torch", "numpy") if name in found), otherwise)


def libraries_in(function: object) -> set[str]:
    """Code in JAX may read its weights from tensors or modules, and is still JAX's alone."""
    reached = [(item, library) for item, library in reached_from(function) if library]
    in_code = {name for x, name in reached if not (is_module(x) or hasattr(x, "requires_grad"))}
    return in_code if "jax" in in_code else {library for _, library in reached}


def is_module(item: object) -> bool:
    """Whether it is one of PyTorch's."""
    return "torch" in sys.modules and isinstance(item, sys.modules["torch"].nn.Module)


def needs_a_gpu(kernel: object) -> bool:
    return any(_module_name(x).partition(".")[0] == "triton" for x, _ in reached_from(kernel))


def imported_beside(function: object) -> set[str]:
    """The libraries that the function's own file has imported."""
    names = getattr(getattr(function, "func", function), "__globals__", {})
    packages = (_module_name(value).partition(".")[0] for value in names.values())
    return {_PACKAGES[package] for package in packages if package in _PACKAGES}


def reached_from(
    kernel: object, opened: Callable[[object], Iterable[object]] = lambda item: ()
) -> Iterator[tuple[object, str | None]]:
    """The objects that the kernel's code mentions, each with the array library that it is from.

    The nearest come first. `opened` gives more objects to follow from each.
    """
    pending = deque([kernel])
    seen: dict[int, object] = {}  # holds each object, so that no id is reused
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        package, _, rest = _module_name(item).partition(".")
        submodule = rest.partition(".")[0]
        library = _OWN_MODULES.get(submodule) if package == "jaxval" else _PACKAGES.get(package)
        yield item, library
        pending += opened(item)
        members = getattr(item, "__dict__", {})
        if library:
            if "__wrapped__" in members:  # a wrapper, as `jax.jit` makes, holds the user's function
                pending.append(members["__wrapped__"])
        elif package == "jaxval":
            if hasattr(item, "convention"):  # and so does the adapter that `check_function` makes
                pending += members.values()
        elif isinstance(item, functools.partial) or package not in sys.stdlib_module_names:
            pending += _mentioned_by(item)


def _module_name(item: object) -> str:
    if isinstance(item, ModuleType):
        return item.__name__
    if isinstance(item, FunctionType):
        return item.__globals__.get("__name__", "")
    named = isinstance(item, type | MethodType | BuiltinFunctionType)
    return (item if named else type(item)).__module__ or ""


def _mentioned_by(item: object) -> Iterator[object]:
    if isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, FunctionType):
        yield from _mentioned_by_function(item)
    elif isinstance(item, type):
        yield from (*vars(item).values(), *item.__bases__)
    elif not isinstance(item, ModuleType):
        yield from (type(item), *getattr(item, "__dict__", {}).values())


def _mentioned_by_function(function: FunctionType) -> Iterator[object]:
    uses = dict.fromkeys(names_in(function.__code__))
    values: list[object] = []
    for operation, name in uses:
        # The operation matters: `torch.softmax` is no use of a global that is called `softmax`.
        if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            values.append(function.__globals__[name])
        elif operation == "IMPORT_NAME":
            values.append(sys.modules.get(name) or ModuleType(name))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *values)
    for module in (value for value in values if isinstance(value, ModuleType)):
        if module.__name__.partition(".")[0] not in _PACKAGES:
            members = _OWN_MODULES if module.__name__ == "jaxval" else vars(module)
            yield from (getattr(module, name) for _, name in uses if name in members)


@functools.lru_cache(_MOST_OBJECTS)
def names_in(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Each name that the code uses, after the operation that uses it."""
    own = ((i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname)
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return *own, *(pair for each in inner for pair in names_in(each))

"""Which array library a kernel is written in, as far as its code shows."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

LIBRARIES = ("jax", "numpy", "torch")
_PACKAGES = {
    **dict.fromkeys(("jax", "jaxlib", "flax"), "jax"),
    **dict.fromkeys(("torch", "triton"), "torch"),
    **dict.fromkeys(("numpy", "scipy", "numba"), "numpy"),
}
_OWN_MODULES = {"jaxval.ops": "jax", "jaxval.quant": "jax", "jaxval.reference": "numpy"}
_MOST_OBJECTS = 2000


def library_used_by(kernel: Any, given: str | None = None) -> str:
    """JAX, unless the kernel and what it calls mention PyTorch or NumPy and never JAX.

    A kernel that was `given` arrays of PyTorch gets those, unless its code is JAX's alone.
    """
    found = {library for _, library in reached_from(kernel)}
    if given == "torch" and ("torch" in found or "jax" not in found):
        return given
    return next((name for name in ("jax", "torch", "numpy") if name in found), "jax")


def reached_from(kernel: Any) -> Iterator[tuple[Any, str | None]]:
    """The objects that the kernel's code mentions, each with the array library that it is from."""
    pending = [kernel]
    seen: dict[int, Any] = {}  # holds each object, so that no id is reused
    while pending and len(seen) < _MOST_OBJECTS:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        module = _module_name(item)
        package = module.partition(".")[0]
        library = _PACKAGES.get(package) or _OWN_MODULES.get(".".join(module.split(".")[:2]))
        yield item, library
        if library:
            # A wrapper, such as `jax.jit` makes, holds the user's own function.
            pending += (
                [vars(item)["__wrapped__"]]
                if "__wrapped__" in getattr(item, "__dict__", ())
                else []
            )
        elif package == "jaxval":
            pending += getattr(item, "__dict__", {}).values() if hasattr(item, "convention") else ()
        elif isinstance(item, functools.partial) or package not in sys.stdlib_module_names:
            pending += _mentioned_by(item)


def _module_name(item: Any) -> str:
    if isinstance(item, ModuleType):
        return item.__name__
    if isinstance(item, FunctionType):
        return item.__globals__.get("__name__", "")
    named = isinstance(item, type | MethodType | type(len))
    return (item if named else type(item)).__module__ or ""


def _mentioned_by(item: Any) -> Iterator[Any]:
    if isinstance(item, functools.partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, FunctionType):
        uses = set(names_in(item.__code__))
        names = {name for _, name in uses}
        # `torch.softmax` is no use of a global that happens to be called `softmax`.
        loaded = (name for operation, name in uses if operation in ("LOAD_GLOBAL", "LOAD_NAME"))
        values = [item.__globals__[name] for name in loaded if name in item.__globals__]
        for cell in item.__closure__ or ():
            values += [cell.cell_contents] if cell != type(cell)() else []
        yield from (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
        # A function may import its library itself, or reach a helper through a module.
        imported = (name for operation, name in uses if operation == "IMPORT_NAME")
        values += [sys.modules.get(name) or ModuleType(name) for name in imported]
        yield from values
        for module in (value for value in values if isinstance(value, ModuleType)):
            yield from (getattr(module, name) for name in names if name in _members(module))
    elif isinstance(item, type):
        yield from (*vars(item).values(), *item.__bases__)
    elif not isinstance(item, ModuleType):
        yield from (type(item), *getattr(item, "__dict__", {}).values())


def _members(module: ModuleType) -> Any:
    if module.__name__ == "jaxval":
        return ("ops", "quant", "reference")
    return () if module.__name__.partition(".")[0] in _PACKAGES else vars(module)


def names_in(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each name that the code uses, after the operation that uses it."""
    yield from ((i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)

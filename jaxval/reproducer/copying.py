"""From a live kernel to the source text that makes it. No value of this process is written."""

import ast
import builtins
import contextlib
import copy
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import cast

from jaxval.reproducer import literals, runtime, syntax
from jaxval.reproducer.slicing import names_of, needed
from jaxval.reproducer.syntax import Namespace, Unwritable
from jaxval.targets.importing import is_installed
from jaxval.targets.naming import kernel_address, split_name

_STAND_INS = ("QArray", "QuantInfo")
Import = ast.Import | ast.ImportFrom
_LONGEST = 100_000
_SCRIPT_NAMES = {"run", "main", "under_test", "INPUTS", "OUTPUTS", "jax", "torch", "ml_dtypes"}
# A script never evaluates its annotations, so it does not import Any.
_RESERVED = {*_SCRIPT_NAMES, *dir(builtins), *dir(runtime)} - {"Any"}
_AS_IN_THE_SCRIPT = {
    "import numpy as np",
    "from pathlib import Path",
    "from typing import NamedTuple",
    *(f"{name} = copied('jaxval').{name}" for name in _STAND_INS),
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


def _expression(value: object, modules: "Modules") -> str:
    """Source that gives `value`. What it needs of the user's modules is added to `modules`."""
    if is_plain(value):
        return literals.value_source(value)
    address = kernel_address(value) if callable(value) and type(value) is not partial else None
    if address and not (home := split_name(address)[0]).endswith(".py") and _is_library(home):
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
        if each is value and not _is_library(namespace["__name__"])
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


def _is_library(module: str) -> bool:
    """Whether a script may import this module: it is neither the user's own nor jaxval."""
    package = module.partition(".")[0]
    if package in ("jaxval", "__main__"):
        return False
    if loaded := sys.modules.get(package):
        places = [vars(loaded).get("__file__"), *vars(loaded).get("__path__", ())]
    else:
        spec = importlib.util.find_spec(package)
        places = [spec.origin] if spec and spec.has_location else []
    return all(is_installed(Path(place).resolve()) for place in places if place)


@dataclass
class _Module:
    namespace: Namespace
    source: str
    wanted: set[str] = field(default_factory=set)
    kept: list[ast.stmt] = field(default_factory=list)


class Modules:
    """Copies of what is needed of the user's modules, whose imports point at one another."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}

    def reference(self, namespace: Namespace, name: str, definition: str = "") -> str:
        """The script's expression for a global, or for what a `definition` in its module binds."""
        module = self._module(namespace)
        found = [node for node in _statements(module) if name in names_of(node).bound]
        if definition and [*map(ast.dump, found[-1:])] != [ast.dump(ast.parse(definition).body[0])]:
            module.source += f"\n{definition}\n"
        self._need(namespace, [name])
        return f"copied({namespace['__name__']!r}).{name}"

    def sources(self) -> dict[str, str]:
        """The text of each copy, by the name of its module."""
        return {name: _text(module) for name, module in self._modules.items()}

    def _module(self, namespace: Namespace) -> _Module:
        name, file = namespace["__name__"], namespace.get("__file__")
        if file and is_installed(Path(file).resolve()):
            raise Unwritable(f"{name} is a library")
        return self._modules.setdefault(name, _Module(namespace, syntax.source_of(namespace)))

    def _need(self, namespace: Namespace, path: list[str]) -> None:
        """Adds a global to the copies, with all that it needs. `a.b` has the `path` [a, b]."""
        is_jaxval = _is_jaxval(namespace["__name__"])
        if not path or (is_jaxval and path[0] not in _STAND_INS):
            raise Unwritable(f"it needs more of {namespace['__name__']} than can be copied")
        if is_jaxval:
            return
        module, member = self._module(namespace), namespace.get(path[0])
        if isinstance(member, ModuleType) and not _is_library(member.__name__):
            self._need(vars(member), path[1:])
        if path[0] in module.wanted:
            return
        module.wanted.add(path[0])
        module.kept = needed(_statements(module), module.wanted)
        bound = {name for node in module.kept for name in names_of(node).bound}
        if path[0] not in bound and not isinstance(member, ModuleType):
            raise Unwritable(f"no statement defines {path[0]}")
        nodes = [node for statement in module.kept for node in ast.walk(statement)]
        for node in (one for n in nodes if isinstance(n, Import) for one in _split(n, namespace)):
            name, origin, attribute = _meaning(node)
            if not _is_library(origin):
                for rest in [[attribute]] if attribute else _attributes_taken(name, nodes):
                    self._need(vars(sys.modules[origin]), rest)


def _statements(module: _Module) -> list[ast.stmt]:
    """With one name to an import, and without the test of whether the module is a script."""
    statements: list[ast.stmt] = []
    for node in syntax.parsed(module.source):
        block = [node]
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            block = node.body if module.namespace["__name__"] == "__main__" else node.orelse
        for each in block:
            statements += _split(each, module.namespace) if isinstance(each, Import) else [each]
    return statements


def _split(node: Import, namespace: Namespace) -> Iterator[Import]:
    """An absolute import for each name."""
    node, aliases = copy.copy(node), node.names
    if isinstance(node, ast.ImportFrom):
        relative = "." * node.level + (node.module or "")
        node.module = importlib.util.resolve_name(relative, namespace.get("__package__"))
        node.level = 0
        if aliases[0].name == "*" and (origin := sys.modules.get(node.module)):
            names = getattr(origin, "__all__", [name for name in vars(origin) if name[0] != "_"])
            aliases = [ast.copy_location(ast.alias(name), node) for name in names]
    for alias in aliases:
        node.names = [alias]
        yield copy.copy(node)


def _meaning(node: Import) -> tuple[str, str, str]:
    """The name that an import binds, the module, and the attribute of it if it takes one."""
    (alias,) = node.names
    if isinstance(node, ast.Import):
        package = alias.name.partition(".")[0]
        return alias.asname or package, alias.name if alias.asname else package, ""
    name, origin = alias.asname or alias.name, node.module or ""
    member = getattr(sys.modules.get(origin), "__dict__", {}).get(alias.name)
    is_own_module = isinstance(member, ModuleType) and not _is_library(member.__name__)
    return (name, member.__name__, "") if member and is_own_module else (name, origin, alias.name)


def _attributes_taken(name: str, nodes: list[ast.AST]) -> list[list[str]]:
    """`["b", "c"]` for `name.b.c`, and an empty list for each bare use."""
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    uses = (n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and n not in inner)
    paths = (ast.unparse(node).split(".") for node in uses)
    return [rest for root, *rest in paths if root == name and all(map(str.isidentifier, rest))]


def _is_jaxval(module: str) -> bool:
    return module.partition(".")[0] == "jaxval"


def _text(module: _Module) -> str:
    def relinked(node: Import) -> ast.stmt:
        name, origin, attribute = _meaning(node)
        owner = f"copied({'jaxval' if _is_jaxval(origin) else origin!r})"
        assignment = f"{name} = {owner}.{attribute}" if attribute else f"{name} = {owner}"
        return node if _is_library(origin) else ast.parse(assignment).body[0]

    class Relinker(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
            if not isinstance(node, Import):
                return self.generic_visit(node)
            imports = list(_split(node, module.namespace))
            if all(_is_library(_meaning(each)[1]) for each in imports):
                return node
            return list(map(relinked, imports))

    tree = Relinker().visit(ast.Module(copy.deepcopy(module.kept), []))
    assert isinstance(tree, ast.Module)
    texts = [syntax.as_written(node, module.source) for node in tree.body]
    return "\n".join(f"\n{text}\n" if "\n" in text else text for text in texts).strip()

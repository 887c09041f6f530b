"""Copies what a kernel needs of the user's modules, and points their imports at the copies."""

import ast
import copy
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from jaxval.reproducer import slicing, syntax
from jaxval.reproducer.syntax import Namespace, Unwritable
from jaxval.targets.importing import is_installed

STAND_INS = ("QArray", "QuantInfo")
Import = ast.Import | ast.ImportFrom


def is_library(module: str) -> bool:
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
    """The copies so far. They are source text only: no value in a namespace is ever written."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}

    def reference(self, namespace: Namespace, name: str, definition: str = "") -> str:
        """The script's expression for a global, or for what a `definition` in its module binds."""
        module = self._module(namespace)
        found = [node for node in _statements(module) if name in slicing.names_of(node).bound]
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
        if not path or (is_jaxval and path[0] not in STAND_INS):
            raise Unwritable(f"it needs more of {namespace['__name__']} than can be copied")
        if is_jaxval:
            return
        module, member = self._module(namespace), namespace.get(path[0])
        if isinstance(member, ModuleType) and not is_library(member.__name__):
            self._need(vars(member), path[1:])
        if path[0] in module.wanted:
            return
        module.wanted.add(path[0])
        module.kept = slicing.needed(_statements(module), module.wanted)
        bound = {name for node in module.kept for name in slicing.names_of(node).bound}
        if path[0] not in bound and not isinstance(member, ModuleType):
            raise Unwritable(f"no statement defines {path[0]}")
        nodes = [node for statement in module.kept for node in ast.walk(statement)]
        for node in (one for n in nodes if isinstance(n, Import) for one in _split(n, namespace)):
            name, origin, attribute = _meaning(node)
            if not is_library(origin):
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
    is_own_module = isinstance(member, ModuleType) and not is_library(member.__name__)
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
    class Relinker(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
            if not isinstance(node, Import):
                return self.generic_visit(node)
            imports = list(_split(node, module.namespace))
            if all(is_library(_meaning(each)[1]) for each in imports):
                return node
            return list(map(_relinked, imports))

    tree = Relinker().visit(ast.Module(copy.deepcopy(module.kept), []))
    assert isinstance(tree, ast.Module)
    texts = [syntax.as_written(node, module.source) for node in tree.body]
    return "\n".join(f"\n{text}\n" if "\n" in text else text for text in texts).strip()


def _relinked(node: Import) -> ast.stmt:
    name, origin, attribute = _meaning(node)
    if is_library(origin):
        return node
    owner = f"copied({'jaxval' if _is_jaxval(origin) else origin!r})"
    return ast.parse(f"{name} = {owner}.{attribute}" if attribute else f"{name} = {owner}").body[0]

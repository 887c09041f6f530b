"""Writes out a live object as source, with the helpers, constants and imports that it needs."""

import ast
import builtins
import dataclasses
import enum
import functools
import inspect
import keyword
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jaxval.core.quantized import QArray, QuantInfo, on_host
from jaxval.reproducer import literals, syntax
from jaxval.reproducer.syntax import NotEmbeddable

Namespace = dict[str, Any]
_MOST_STATEMENTS = 300
_LARGEST_CONSTANT = 2**20


class Embedding:
    """The top-level statements of a script. Objects that share a name get a number."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.imports: list[str] = []
        self.statements: list[str] = []
        self._bound: Namespace = {name: object() for name in reserved}
        self._bound |= {"np": np, "QArray": QArray, "QuantInfo": QuantInfo}

    def name_for(self, value: Any, wanted: str, home: Namespace | None = None) -> str:
        """The script's name for `value`, which is called `wanted` in the module `home`."""
        wanted = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else "function"
        name, number = wanted, 1
        while self._bound.get(name, value) is not value or name in vars(builtins):
            number += 1
            name = f"{wanted}_{number}"
        if name not in self._bound:
            if len(self.statements) > _MOST_STATEMENTS:
                raise NotEmbeddable("it is too long")
            self._bound[name] = value
            try:
                self._define(name, value, wanted, home or {})
            except NotEmbeddable:
                del self._bound[name]
                raise
        return name

    def expression(self, value: Any) -> str:
        if isinstance(value, np.ndarray | np.generic):
            if value.size > _LARGEST_CONSTANT or value.dtype.kind in "OSUMm":
                raise NotEmbeddable("it uses an array that is too large, or not of numbers")
            return literals.array_source(np.asarray(value)) + "[()]" * isinstance(value, np.generic)
        if value is None or value is ... or type(value) in (bool, int, float, str, bytes, range):
            return literals.number_source(value)
        if type(value) in (tuple, list, set, frozenset):
            items = ", ".join(map(self.expression, value))
            brackets: dict[type, str] = {
                tuple: f"({items}{',' * (len(value) == 1)})",
                list: f"[{items}]",
            }
            return brackets.get(type(value), f"{type(value).__name__}([{items}])")
        if type(value) is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, type) and getattr(builtins, value.__name__, None) is value:
            return _own_name(value)
        return self._constructed(value) or self.name_for(value, _own_name(value))

    def _constructed(self, value: Any) -> str | None:
        """The call that makes a value of a type that we know."""
        jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
        if isinstance(value, np.dtype):
            return f"np.dtype({literals.dtype_source(value)})"
        if isinstance(value, enum.Enum):
            return f"{self.expression(type(value))}.{value.name}"
        if isinstance(value, functools.partial):
            return self._call(functools.partial, value.func, *value.args, **value.keywords)
        if isinstance(value, MethodType):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(type(value), *value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = [field.name for field in dataclasses.fields(value) if field.init]
            return self._call(type(value), **{name: getattr(value, name) for name in fields})
        if jax and isinstance(value, jax.Array):
            return f"{self.name_for(jax, 'jax')}.device_put({self.expression(on_host(value))})"
        if torch and isinstance(value, torch.Tensor):
            return f"to_torch({self.expression(on_host(value))}, {str(value.device)!r})"
        if torch and isinstance(value, torch.dtype):
            return self.name_for(torch, "torch") + str(value).removeprefix("torch")
        if jax and isinstance(value, _jitted_type()) and not _public_home(value):
            jitted: Any = value
            state = jitted.__getstate__()
            static = {name: tuple(state[name]) for name in ("static_argnums", "static_argnames")}
            options = {name: each for name, each in static.items() if each}
            return self._call(jax.jit, jitted.__wrapped__, **options)
        return None

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> str:
        named = [f"{name}={self.expression(value)}" for name, value in kwargs.items()]
        return f"{self.expression(function)}({', '.join([*map(self.expression, args), *named])})"

    def _define(self, name: str, value: Any, original: str, home: Namespace) -> None:
        if value is QArray or value is QuantInfo:
            self.statements.append(f"{name} = {value.__name__}")
        elif isinstance(value, ModuleType):
            self._define_module(name, value)
        elif public := _public_home(value):
            self.imports.append(f"from {public[0]} import {_aliased(public[1], name)}")
        elif isinstance(value, FunctionType) and not _is_library_function(value):
            self._define_function(name, value, keep_decorators=False)
        elif isinstance(value, type):
            self._define_as_written(name, value.__qualname__, vars(sys.modules[value.__module__]))
        elif source := self._value_source(value):
            self.statements.append(f"{name} = {source}")
        else:
            self._define_wrapper(name, value, original, home)

    def _value_source(self, value: Any) -> str | None:
        is_plain = type(value).__module__ == "builtins" and not callable(value)
        try:
            if isinstance(value, np.ndarray | np.generic) or is_plain:
                source = self.expression(value)
                return None if source in self._bound else source
            return self._constructed(value)
        except NotEmbeddable:
            return None  # the line that made it may still serve

    def _define_wrapper(self, name: str, value: Any, original: str, home: Namespace) -> None:
        """An object that we cannot take apart is made again in the way that its source made it."""
        inner = inspect.unwrap(getattr(value, "fn", value))  # Triton keeps its function in `fn`
        inner = getattr(inner, "fn", inner)
        if isinstance(inner, FunctionType) and not _is_library_function(inner):
            if getattr(syntax.definition_of(inner), "decorator_list", None):
                return self._define_function(name, inner, keep_decorators=True)
            home = home or inner.__globals__
        home = home or vars(sys.modules[type(value).__module__])
        names = [original] * (home.get(original) is value) or [n for n in home if home[n] is value]
        self._define_as_written(name, names[0] if names else original, home)

    def _define_module(self, name: str, module: ModuleType) -> None:
        if syntax.is_library(module.__name__):
            self.imports.append(f"import {_aliased(module.__name__, name)}")
        else:
            raise NotEmbeddable(f"it uses the whole of the module {module.__name__}")

    def _define_function(self, name: str, function: FunctionType, keep_decorators: bool) -> None:
        node = syntax.definition_of(function)
        if isinstance(node, ast.FunctionDef) and not keep_decorators:
            node.decorator_list = []
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or ())
        scope = function.__globals__ | {n: c.cell_contents for n, c in cells if c != type(c)()}
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        self._relink(node, scope, local={*code.co_varnames, *code.co_cellvars})
        # Defaults were worked out in a scope that is gone, so their values stand in for them.
        defaults, named = function.__defaults__ or (), function.__kwdefaults__ or {}
        node.args.defaults = [ast.Name(self.expression(value)) for value in defaults]
        node.args.kw_defaults = [
            ast.Name(self.expression(named[a.arg])) if a.arg in named else None
            for a in node.args.kwonlyargs
        ]
        self._add(name, node)

    def _define_as_written(self, name: str, original: str, home: Namespace) -> None:
        self._add(name, self._relink(syntax.binding_of(original, home), home))

    def _relink(self, node: ast.AST, scope: Namespace, local: Iterable[str] = ()) -> ast.AST:
        """`node` in the script's names, once all that it takes from `scope` has been defined."""
        outer = {name: value for name, value in scope.items() if name not in local}
        return _Relinker(self, outer, scope).visit(node)

    def _add(self, name: str, node: ast.AST) -> None:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.name = name
            self.statements.append(ast.unparse(node))
        else:
            self.statements.append(f"{name} = {ast.unparse(node)}")


class _Relinker(ast.NodeTransformer):
    """Points the `outer` names of a definition at the script's copies of their values."""

    def __init__(self, embedding: Embedding, outer: Namespace, home: Namespace) -> None:
        self._embedding, self._outer, self._home = embedding, outer, home

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id not in self._outer:
            return node
        return ast.Name(self._embedding.name_for(self._outer[node.id], node.id, self._home))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """`helpers.pad` becomes `pad`, where the script cannot import `helpers`."""
        module = self._own_module(node.value)
        if module is None:
            return self.generic_visit(node)
        member = getattr(module, node.attr)
        return ast.Name(self._embedding.name_for(member, node.attr, vars(module)))

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return node  # its annotation stays text

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        around, arguments = self._outer, syntax.argument_names(node)
        self.generic_visit(node.args)
        self._outer = {name: value for name, value in around.items() if name not in arguments}
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
        else:
            node.body = list(map(self.visit, node.body))
        self._outer = around
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = list(map(self.visit, node.decorator_list))
        return node

    visit_Lambda = visit_FunctionDef

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        is_from = isinstance(node, ast.ImportFrom)
        for name in [getattr(node, "module", "")] if is_from else [a.name for a in node.names]:
            if getattr(node, "level", 0) or not syntax.is_library(name):
                raise NotEmbeddable(f"it imports {name}")
        return node

    visit_ImportFrom = visit_Import

    def _own_module(self, node: ast.expr) -> ModuleType | None:
        found = None
        if isinstance(node, ast.Name):
            found = self._outer.get(node.id)
        elif isinstance(node, ast.Attribute):
            found = getattr(self._own_module(node.value), node.attr, None)
        is_own = isinstance(found, ModuleType) and not syntax.is_library(found.__name__)
        return found if is_own else None


def _public_home(value: Any) -> tuple[str, str] | None:
    """The library module and the name by which `value` is imported, public ones first."""
    name, module = getattr(value, "__name__", None), getattr(value, "__module__", None)
    module = module if isinstance(module, str) else type(value).__module__
    if not isinstance(name, str) or not syntax.is_library(module):
        return None
    package = module.partition(".")[0]
    homes = [
        each
        for each, loaded in list(sys.modules.items())
        if each.partition(".")[0] == package and getattr(loaded, "__dict__", {}).get(name) is value
    ]
    return (min(homes, key=lambda home: ("._" in home, len(home))), name) if homes else None


def _is_library_function(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    if module.startswith(("jaxval.ops", "jaxval.quant")):
        raise NotEmbeddable("it calls jaxval's operators")
    return syntax.is_library(module)


def _own_name(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__.lower()))


def _aliased(name: str, alias: str) -> str:
    return name if name == alias else f"{name} as {alias}"


@functools.cache
def _jitted_type() -> type:
    return type(sys.modules["jax"].jit(abs))

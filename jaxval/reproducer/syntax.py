"""Finds the syntax tree behind a live function, class or global."""

import ast
import copy
import functools
import linecache
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

Definition = ast.FunctionDef | ast.Lambda


class NotEmbeddable(Exception):
    """A kernel needs something that cannot be written out as source."""


def is_library(module_name: str) -> bool:
    """Whether a script may import this module: it is installed, and it is not jaxval."""
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return True
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    folders = {"site-packages", "dist-packages"} & {*Path(place).parts}
    is_installed = bool(folders) or place.startswith(sysconfig.get_path("purelib"))
    return is_installed and package not in ("jaxval", "__main__")


def definition_of(function: FunctionType) -> Definition:
    """A copy of the `def` or `lambda` that made `function`."""
    code = function.__code__
    nodes = ast.walk(_tree(code.co_filename, function.__globals__))
    found = [n for n in nodes if isinstance(n, Definition) and _may_have_made(n, code)]
    if not found:
        raise NotEmbeddable(f"the source of {function.__qualname__} is not to be found")
    # Of the lambdas on a line that hold all of its instructions, it is the innermost.
    return copy.deepcopy(max(found, key=lambda node: node.col_offset))


def binding_of(name: str, namespace: dict[str, Any]) -> ast.AST:
    """A copy of the last definition, or assigned expression, that a module binds `name` to."""
    for statement in reversed(_tree(namespace.get("__file__", ""), namespace).body):
        if isinstance(statement, ast.ClassDef | ast.FunctionDef) and statement.name == name:
            return copy.deepcopy(statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                return copy.deepcopy(statement.value)
    raise NotEmbeddable(f"the definition of {name} is not to be found")


def argument_names(node: Definition) -> set[str]:
    return {each.arg for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)}


def _may_have_made(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans: list[Any] = [p for p in code.co_positions() if p[2] is not None and p[2:] != (0, 0)]
    return all(start <= (a, c) and (b, d) <= end for a, b, c, d in spans)


def _tree(filename: str, namespace: dict[str, Any]) -> ast.Module:
    # linecache also knows the cells of a notebook.
    return _parsed("".join(linecache.getlines(filename, namespace)))


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)

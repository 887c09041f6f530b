"""Finds the user's source text, and the definition in it that made a function."""

import ast
import functools
import linecache
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from jaxval.core.privacy import public

Namespace = dict[str, Any]
Definition = ast.FunctionDef | ast.Lambda


class Unwritable(Exception):
    """A script cannot get the kernel in this way, or not without giving something away."""


def source_of(namespace: Namespace) -> str:
    """The file of a module, or the cells of a notebook in the order in which they ran."""
    if "__file__" in namespace:
        linecache.checkcache(namespace["__file__"] or "")
        return "".join(linecache.getlines(namespace["__file__"] or "", namespace))
    # An entry is (size, time of the file, lines, name), and a cell has no file.
    entries = list(linecache.cache.values())
    cells = ["".join(entry[2]) for entry in entries if len(entry) == 4 and entry[1] is None]
    return "\n".join(filter(parsed, cells))


def definition_of(function: FunctionType) -> tuple[Definition, str]:
    """The `def` or `lambda` that made it, and its text as a statement of the top level."""
    code, home = function.__code__, function.__globals__
    # Code that was pickled for a worker has lost the name of its file.
    source = source_of(home) if "__file__" in home else ""
    source = "".join(linecache.getlines(code.co_filename)) or source
    found = [pair for each in parsed(source) for pair in _definitions(each, code, set())]
    if not found:
        raise Unwritable(f"the source of {code.co_name} is not to be found")
    # Of the lambdas on a line that hold all of its instructions, it is the innermost.
    node, variables = max(found, key=lambda pair: pair[0].col_offset)
    header = [node.args, *getattr(node, "decorator_list", ())]
    read = {n.id for part in header for n in ast.walk(part) if isinstance(n, ast.Name)}
    if read & variables or {*code.co_freevars} - {code.co_name}:
        raise Unwritable("it reads a variable of the function around it")
    if isinstance(node, ast.Lambda):
        return node, f"lambda_{node.lineno}_{node.col_offset} = {ast.unparse(node)}"
    return node, as_written(node, source)


def as_written(node: ast.stmt, source: str) -> str:
    """The lines of a statement, if they say just what `node` does and no comment is private."""
    text = textwrap.dedent("\n".join(source.split("\n")[_first_line(node) - 1 : node.end_lineno]))
    is_same = [*map(ast.dump, parsed(text))] == [ast.dump(node)]
    return text if is_same and public(text) == text else ast.unparse(node)


def is_public(source: str) -> bool:
    """Whether Python source is free of paths and environment values, however they are spelled."""
    values = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
    return all(public(text) == text for text in (source, '"\n"'.join(["", *texts, ""])))


@functools.lru_cache(maxsize=64)
def parsed(text: str) -> list[ast.stmt]:
    """Its statements, or none if it is not Python. They are shared, so nobody may change them."""
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _definitions(
    node: ast.AST, code: CodeType, variables: set[str]
) -> Iterator[tuple[Definition, set[str]]]:
    """Each that may have made `code`, with the variables of the scopes around it."""
    if isinstance(node, Definition) and _may_have_made(node, code):
        yield node, variables
    if isinstance(node, Definition | ast.AsyncFunctionDef) or hasattr(node, "generators"):
        inner = list(ast.walk(node))
        stored = [n for n in inner if not isinstance(getattr(n, "ctx", None), ast.Load)]
        fields = ("id", "arg", "name", "asname")
        variables = variables | {getattr(n, field, "") for n in stored for field in fields}
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, code, variables)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])


def _may_have_made(node: Definition, code: CodeType) -> bool:
    name = getattr(node, "name", "<lambda>")
    if (name, _first_line(node)) != (code.co_name, code.co_firstlineno):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    # Several lambdas may share a line. Its instructions must all lie in this one's body.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column  # others have no place
    )

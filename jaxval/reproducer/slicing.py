"""Picks the top-level statements of a module that some of its names depend on."""

import ast
import copy
import functools
import symtable
from collections.abc import Iterator
from typing import NamedTuple

# After these, a name may still have its earlier value. `import a` keeps what `import a.b` bound.
_MAY_NOT_BIND = ast.For | ast.While | ast.Try | ast.Match | ast.Delete | ast.Import


class Names(NamedTuple):
    """The globals that a statement uses as it runs, and `later` when its functions are called."""

    bound: set[str]
    read: set[str]
    read_later: set[str]
    bound_later: set[str]


@functools.lru_cache(maxsize=4096)
def names_of(node: ast.stmt) -> Names:
    top, *scopes = _tables(symtable.symtable(ast.unparse(node), "", "exec"))
    later = [symbol for scope in scopes for symbol in scope.get_symbols() if symbol.is_global()]
    nodes = list(_run_at_once(node))
    # The table takes `a += 1` for no use of `a`, and may count a comprehension's variables.
    updated = {_root(each.target) for each in nodes if isinstance(each, ast.AugAssign)}
    loops = (each.target for each in nodes if isinstance(each, ast.comprehension))
    private = {_root(each) for target in loops for each in ast.walk(target)}
    # In a class, `a = a` reads the global.
    fields = [s for scope in scopes if scope.get_type() == "class" for s in scope.get_symbols()]
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    read = {s.get_name() for s in (*top.get_symbols(), *fields) if s.is_referenced()}
    read_later = {s.get_name() for s in later}
    bound_later = {s.get_name() for s in later if s.is_assigned()}
    return Names(bound - private, read - private | updated, read_later, bound_later)


def needed(statements: list[ast.stmt], wanted: set[str]) -> list[ast.stmt]:
    """Those that give the `wanted` names the values that they have once the module has run."""
    functions = {s.name: s for s in statements if isinstance(s, ast.FunctionDef)}
    # `np.save(...)` does not change `np`, nor `jaxval.check(...)` `jaxval`.
    nodes = (node for statement in statements for node in _run_at_once(statement))
    imported = {(n.asname or n.name).partition(".")[0] for n in nodes if isinstance(n, ast.alias)}

    def backwards(block: list[ast.stmt], live: set[str]) -> list[ast.stmt]:
        """The statements of `block` that matter. `live` holds the names still to be defined."""
        kept: list[ast.stmt] = []
        for node in reversed(block):
            if isinstance(node, ast.If):
                node, otherwise = copy.copy(node), set(live)
                body, node.orelse = backwards(node.body, live), backwards(node.orelse, otherwise)
                node.body = body or [ast.copy_location(ast.Pass(), node)]
                live |= otherwise
                if not body and not node.orelse:
                    continue
            elif isinstance(node, ast.With) and (body := backwards(node.body, live)):
                node = copy.copy(node)
                node.body = body
            elif not live & (names_of(node).bound | _changed(node, functions) - imported):
                continue
            elif not isinstance(node, _MAY_NOT_BIND):
                live -= names_of(node).bound
            live |= names_of(node).read
            kept.insert(0, node)
        return kept

    kept = backwards(statements, set(wanted))
    later = wanted.union(*(names_of(node).read_later for node in kept))
    return kept if later == wanted else needed(statements, later)


def _changed(statement: ast.stmt, functions: dict[str, ast.FunctionDef]) -> set[str]:
    """The names whose objects it changes: by `a[0] = 1`, `a.update(b)`, `@a.defjvp` or a call."""
    changed: set[str] = set()
    for node in _run_at_once(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed.add(_root(node))
        calls = getattr(node, "decorator_list", [])
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            calls = [node.value]
        for call in calls:
            if isinstance(getattr(call, "func", call), ast.Attribute):
                changed.add(_root(call))
            elif function := functions.get(_root(call)):
                inner = (each for each in ast.walk(function) if isinstance(each, ast.stmt))
                inside = {name for each in inner for name in _changed(each, {})}
                changed |= names_of(function).bound_later | inside & names_of(function).read_later
    return changed


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _run_at_once(child)


def _tables(table: symtable.SymbolTable) -> list[symtable.SymbolTable]:
    return [table, *(each for child in table.get_children() for each in _tables(child))]

"""Writes docs/api.md from the docstrings: `python -m docs.api_page`.

The text comes from the source and not from `repr`, so the page is the same under every version of
Python and JAX.
"""

import ast
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jaxval.quant
import jaxval.testing
from jaxval.targets.naming import is_literal

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

`python -m docs.api_page` makes this page from the docstrings. The operators of `jaxval.ops` and
`jaxval.reference` are in [Operators](operators.md). The last section has the parts of
`jaxval.bounds` that [an operator of your own](own-operator.md) uses."""


class Entry(NamedTuple):
    name: str
    doc: str
    signature: str = ""
    """What follows the name: the parameters of a function, or the value of a constant."""
    members: tuple["Entry", ...] = ()
    needs_doc: bool = True
    """False for a field, whose name or class may say enough."""


def sections() -> dict[str, list[Entry]]:
    found = {
        module.__name__: [entry(f"{module.__name__}.{name}") for name in module.__all__]
        for module in (jaxval, jaxval.testing, jaxval.quant)
    }
    return found | {"jaxval.bounds": [entry(name) for name in sorted(bounds_names())]}


def bounds_names() -> Iterator[str]:
    """What own-operator.md imports from `jaxval.bounds`, or reads from a module so imported."""
    guide = PAGE.with_name("own-operator.md").read_text("utf-8")
    for package, names in re.findall(r"^from (jaxval\.bounds\S*) import (.*)", guide, re.MULTILINE):
        for name in names.split(", "):
            used = set(re.findall(rf"\b{name}(\.\w+)\(", guide)) or {""}
            yield from (f"{package}.{name}{member}" for member in used)


def entry(name: str) -> Entry:
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value):
        members = {}
        for base in reversed(value.__mro__):
            if base.__module__.startswith("jaxval."):
                members |= {member.name: member for member in class_members(base)}
        public = tuple(each for each in members.values() if not each.name.startswith("_"))
        return Entry(name, ast.get_docstring(parsed(value)) or "", members=public)
    if callable(value):
        return Entry(name, inspect.getdoc(value) or "", signature(value))
    # A constant does not know its module, so look in each that holds it.
    short = name.rpartition(".")[2]
    homes = [m for n, m in sorted(sys.modules.items()) if n.startswith("jaxval.")]
    homes = [module for module in homes if vars(module).get(short) is value]
    docs = (each.doc for home in homes for each in assigned(parsed(home)) if each.name == short)
    return Entry(name, next(docs, ""), f" = {value!r}" if is_literal(value) else "")


def class_members(cls: type) -> Iterator[Entry]:
    definition = parsed(cls)
    yield from assigned(definition)
    for node in definition.body:
        if isinstance(node, ast.FunctionDef):
            if node.name == "__init__":
                yield from (attribute for attribute in assigned(node) if attribute.doc)
            member = getattr(cls, node.name)
            call = signature(member) if callable(member) else ""
            yield Entry(node.name, ast.get_docstring(node) or "", call)


def assigned(parent: ast.AST) -> Iterator[Entry]:
    """Each name that a body assigns or declares, with the string that follows it."""
    for node, following in zip(parent.body, [*parent.body[1:], None]):
        match node:
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                match following:
                    case ast.Expr(ast.Constant(str(text))):
                        doc = inspect.cleandoc(text)
                    case _:
                        doc = ""
                yield Entry(ast.unparse(target).removeprefix("self."), doc, needs_doc=False)


def parsed(owner: type | ModuleType) -> ast.AST:
    tree = ast.parse(inspect.getsource(owner))
    return tree.body[0] if inspect.isclass(owner) else tree


def signature(function: object) -> str:
    """Without annotations, and with `...` for a default that is no plain value."""
    parameters = [
        p.replace(
            annotation=p.empty,
            default=p.default if p.default is p.empty or is_literal(p.default) else ...,
        )
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def undocumented() -> list[str]:
    missing = []
    for entries in sections().values():
        for each in entries:
            missing += [] if each.doc else [each.name]
            missing += [f"{each.name}.{m.name}" for m in each.members if m.needs_doc and not m.doc]
    return missing


def markdown(doc: str) -> str:
    """Turns the indented lines under `Args:` into a list."""

    def as_list(section: re.Match[str]) -> str:
        return re.sub(r"(?m)^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(section[1]))

    return re.sub(r"(?m)^Args:\n((?: +.*\n?)+)", as_list, doc)


def paragraphs(each: Entry) -> Iterator[str]:
    yield f"### `{each.name}`"
    if each.signature:
        line = each.name.rpartition(".")[2] + each.signature
        wrapped = textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```py\n{wrapped}\n```"
    yield markdown(each.doc)
    items = (f"- `{m.name}{m.signature}`: {markdown(m.doc)}" for m in each.members if m.doc)
    yield "\n".join(re.sub(r"\n(?=.)", "\n  ", item) for item in items)
    bare = [f"`{m.name}`" for m in each.members if not m.doc and f" {m.name}: " not in each.doc]
    if bare:
        yield textwrap.fill(f"It also has {', '.join(bare)}.", 100)


def page() -> str:
    parts = [INTRODUCTION]
    for title, entries in sections().items():
        parts.append(f"## `{title}`")
        parts += [paragraph for each in entries for paragraph in paragraphs(each) if paragraph]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")

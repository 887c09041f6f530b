"""The text of the header: `checker.h`, with the chosen cases in it."""

import itertools
from collections.abc import Iterator
from importlib import resources

from jaxval.core.grounds import LEAST_SHARE_JUDGED
from jaxval.core.version import VERSION
from jaxval.outside.header import constants as c
from jaxval.outside.header.packing import GUARD
from jaxval.outside.header.selection import Selection
from jaxval.outside.manifest import POISON

HEADER = "jaxval_cases.h"


def header_text(selection: Selection, notes: list[str]) -> str:
    """`notes` say what the header leaves out."""
    rows, told = list(_rows(selection)), c.text("".join(f"{line}\n" for line in notes))
    macros = {
        "VERSION": f'"{VERSION}"',
        "CASE_COUNT": len(rows),
        "CASES_PER_PASS": round(1 / LEAST_SHARE_JUDGED),
        "MOST_OUTPUTS": max(each.outputs for each in selection.cases),
        "ARENA_BYTES": selection.arena,
        "GUARD": GUARD,
        "POISON": POISON,
        "LEFT_OUT": told.source,
    }
    lines = [
        *(f"#define JAXVAL_{name} {value}" for name, value in macros.items()),
        "",
        *(each.source for each in c.needs_of([told, *rows]).values()),
        "",
        "static const jaxval_case jaxval_cases[JAXVAL_CASE_COUNT] = {",
        *(f"    {row.source}," for row in rows),
        "};",
    ]
    checker = resources.files(__package__).joinpath("checker.h").read_text("ascii")
    return checker.replace("@CASES@", "\n".join(lines))


def _rows(selection: Selection) -> Iterator[c.Constant]:
    for group in selection.groups:
        yield group[0].row("GROUP")
        for before, each in itertools.pairwise(group):
            yield each.row("VALUES" if each.kind == before.kind else "CALL")

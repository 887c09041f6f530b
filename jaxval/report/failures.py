"""A group of failures as plain text: its plainest case, shrunk, and how to run that again."""

import itertools
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.cases.saved import SavedCase
from jaxval.core.dtypes import is_float
from jaxval.core.encoding import compact
from jaxval.core.privacy import public
from jaxval.core.quantized import QArray, values_of
from jaxval.report.groups import Group
from jaxval.report.text import printable
from jaxval.runner.journal import reproducer_path

_TINY_CASE = 24
"""The inputs of a case with no more elements are shown."""

Commands = tuple[tuple[str, str], ...]
"""Each with its label, such as `replay`."""


class Failure(NamedTuple):
    """A group, with its leader shrunk to `saved` and the commands that run that again."""

    group: Group
    saved: SavedCase | None = None
    commands: Commands = ()

    @property
    def shrunk_text(self) -> str:
        case, saved = self.group.leader.case, self.saved
        if not saved or not case:
            return ""
        lines = list(_tiny_inputs(saved))
        if saved.call.shapes == case.program.shapes and not lines:
            return ""
        if saved.result.mismatch:
            lines.append(str(saved.result.mismatch))
        sizes = saved.description or compact(saved.call.shapes)
        body = textwrap.indent("\n".join(lines), "  ")
        return f"shrunk to {sizes}\n{body}".rstrip()


def _tiny_inputs(saved: SavedCase) -> Iterator[str]:
    if saved.call.elements > _TINY_CASE:
        return
    names = itertools.chain(saved.input_names, map("input {}".format, itertools.count()))
    for name, tensor in zip(names, saved.call.inputs):
        qinfo = f", scale@zero point {compact(tensor.qinfo)}" if isinstance(tensor, QArray) else ""
        yield f"{name} = {_nested(values_of(tensor))}{qinfo}"


def _nested(values: np.ndarray) -> str:
    if np.ndim(values):
        return f"[{', '.join(map(_nested, values))}]"
    return f"{float(values):.9g}" if is_float(values.dtype) else str(values)


def group_text(failure: Failure, brief: bool = False) -> str:
    group, leader = failure.group, failure.group.leader
    if brief:
        lines = [leader.id, str(leader.mismatch or leader.detail).rpartition("\n")[2]]
        lines.append(leader.cause and f"likely cause: {leader.cause}")
    else:
        lines = [group.pattern, leader.id, leader.message, failure.shrunk_text]
    lines += [f"{label}: {words}" for label, words in failure.commands]
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return printable(f"{group.title}\n{body}".rstrip())


def commands_for(saved: SavedCase, path: Path, within: Path | None = None) -> Commands:
    """For the case that is stored at `path`. A replay is given only if it runs this very kernel.

    A page that lies `within` a folder gives paths from there, and none of this machine's.
    """
    script, is_page = reproducer_path(path), within is not None
    case, source = (str(each.relative_to(within) if within else each) for each in (path, script))
    words = ["jaxval", "replay", case, *catalog.load_options([saved.result.op])]
    words += ["--kernel", saved.address] if saved.address else []
    replay = shlex.join(words)
    is_exact = saved.address or saved.kernel is None
    is_private = is_page and public(replay) != replay
    first = ("replay", replay) if is_exact and not is_private else ("saved case", case)
    return (first, ("reproducer", shlex.join(["python", source]))) if script.is_file() else (first,)

"""A run as plain text."""

import itertools
import re
import shlex
import textwrap
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxval import catalog
from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import compact
from jaxval.core.result import ERROR, FAIL, KNOWN, PASS, STATUSES
from jaxval.report.summary import Group, Summary, Tally, dtype_order
from jaxval.runner.journal import reproducer_path

GROUPS_SHOWN = 8
"""So many groups of failures are shrunk and shown whole. The others get a line each."""
WIDTH = 80
_LONGEST_LISTING = 16
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Commands get pasted, and a traceback has its own layout, so they stay whole.
_UNBROKEN = re.compile(
    r'^ *(?:(?:replay|reproducer|report): .*|File ".*(?:\n {6}.*)*)', re.MULTILINE
)


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, or be invalid in XML or UTF-8."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str = "case") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def heading(header: dict[str, Any]) -> str:
    """`header` is what `run.json` holds."""
    settings, device, library = header["settings"], header["device"], header.get("arrays")
    facts = [f"{name} {settings[name]}" for name in ("suite", "seed") if name in settings]
    if settings.get("shard"):
        facts.append("shard {}/{}".format(*settings["shard"]))
    # A runtime's package is the last that is recorded.
    library = [*header["versions"]][-1] if settings.get("target") else library
    if library in header["versions"]:
        facts.append(f"{library} {header['versions'][library]}")
    kernel = settings.get("kernel") or settings.get("target") or "jaxval.ops"
    return f"{kernel} on {device['name']} ({device['platform']})\n{', '.join(facts)}"


def table(summary: Summary) -> str:
    """A line for each operator and dtype or, if that is too many, a line for each operator."""
    if len(summary.cells) > _LONGEST_LISTING:
        legend = "The worst error as a share of its bound, or the cases that did not pass:"
        return f"{legend}\n\n{grid(summary.cells, lambda key: outcome(summary.cells[key]))}"
    shown = [s for s in STATUSES if summary.total.counts[s] or s in (PASS, FAIL)]
    rows = [["operator", "dtype", *shown, "worst/bound"]]
    for op, dtype in sorted(summary.cells, key=lambda key: (key[0], dtype_order(key[1]))):
        tally = summary.cells[op, dtype]
        counts = [str(tally.counts[status]) for status in shown]
        rows.append([op, dtype, *counts, share_text(tally.worst_share)])
    return _aligned(rows, 2)


def outcome(tally: Tally) -> str:
    """The one thing most worth knowing about some results."""
    status = tally.status
    if status == PASS:
        return share_text(tally.worst_share)
    if tally.failed:
        return f"{tally.counts[FAIL] + tally.counts[ERROR]} {status.upper()}"
    if status == KNOWN:
        return f"{tally.counts[KNOWN]} known"
    return status[:5] + "."


def grid(keys: Collection[tuple[str, str]], cell: Callable[[tuple[str, str]], str]) -> str:
    """Operators down and dtypes across, cut into several tables if one would be too wide."""
    ops, dtypes = sorted({op for op, _ in keys}), sorted({d for _, d in keys}, key=dtype_order)
    tables: list[list[list[str]]] = []
    first = ["", "operator", *ops]
    for dtype in dtypes:
        above, _, below = dtype.rpartition("_")
        column = [above, below, *(cell((op, dtype)) if (op, dtype) in keys else "" for op in ops)]
        if not tables or sum(max(map(len, c)) + 1 for c in (*tables[-1], column)) > WIDTH + 1:
            tables.append([first])
        tables[-1].append(column)
    return "\n\n".join(_aligned([row for row in zip(*each) if any(row[1:])], 1) for each in tables)


def _aligned(rows: Sequence[Sequence[str]], labels: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    return "\n".join(
        gap.join(
            cell.ljust(w) if i < labels else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def share_text(share: float) -> str:
    return f"{share:.2f}" if share < 100 else f"{share:.2g}"


def arithmetics(summary: Summary) -> Iterator[str]:
    dtypes: dict[tuple[str, str], list[str]] = {}
    for op, dtype in sorted(summary.cells):
        agreement = summary.cells[op, dtype].agreement
        if agreement.matched or agreement.refuted:
            dtypes.setdefault((op, str(agreement)), []).append(dtype)
    return (f"{op} ({', '.join(names)}) {told}" for (op, told), names in dtypes.items())


def notes(summary: Summary) -> Iterator[str]:
    yield from arithmetics(summary)
    for note, count in summary.notes.most_common(GROUPS_SHOWN):
        yield f"note ({counted(count)}): {note}"
    yield from stale_entries(summary)
    if unused := [entry.pattern for entry, tally in summary.known.items() if not tally.counts]:
        rest = f" and {len(unused) - 3} more" * (len(unused) > 3)
        yield f"note: no case of this run matches the known failure {', '.join(unused[:3])}{rest}"


def stale_entries(summary: Summary) -> Iterator[str]:
    for entry in summary.stale:
        yield f"known failure no longer fails: {entry.pattern} ({entry.reason})"


class Failure(NamedTuple):
    """A group, with its leader shrunk to `saved` and the command that runs that again."""

    group: Group
    saved: SavedCase | None = None
    replay: str = ""
    reproducer: str = ""
    """The command that shows it without jaxval."""

    @property
    def shrunk_text(self) -> str:
        case, saved = self.group.leader.case, self.saved
        if not saved or not case or saved.call.shapes == case.program.shapes:
            return ""
        mismatch = textwrap.indent(str(saved.result.mismatch or ""), "  ")
        return f"shrunk to {compact(saved.call.shapes)}\n{mismatch}".rstrip()


def group_text(failure: Failure, brief: bool = False) -> str:
    group, leader = failure.group, failure.group.leader
    if brief:
        lines = [leader.cause and f"likely cause: {leader.cause}"]
    else:
        lines = [group.pattern, leader.id, leader.message, failure.shrunk_text]
    lines.append(failure.replay and f"replay: {failure.replay}")
    lines.append(failure.reproducer and f"reproducer: {failure.reproducer}")
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return printable(f"{group.title}\n{body}".rstrip())


def replay_command(saved: SavedCase, path: Path) -> str:
    words = ["jaxval", "replay", str(path), *catalog.load_options([saved.result.op])]
    if saved.kernel and "<" not in saved.kernel and not saved.kernel.startswith("__main__:"):
        words += ["--kernel", saved.kernel]
    return shlex.join(words)


def commands(saved: SavedCase, path: Path) -> tuple[str, str]:
    """The replay and the reproducer of the case that is stored at `path`."""
    script = reproducer_path(path)
    return replay_command(saved, path), shlex.join(["python", str(script)]) * script.is_file()


def fitted(text: str, width: int) -> str:
    """Long lines broken after a space, or after a slash or a comma within a case id."""
    whole = {line for found in _UNBROKEN.findall(text) for line in found.split("\n")}
    lines = ([line] if line in whole else _broken(line, width) for line in text.split("\n"))
    return "\n".join(itertools.chain.from_iterable(lines))


def _broken(line: str, width: int) -> Iterator[str]:
    words = line.lstrip(" ")
    if len(line) <= width:
        yield line
        return
    current = margin = line[: len(line) - len(words)]
    for piece in re.split("(?<= )" if " " in words else "(?<=[/,])", words):
        if current.strip() and len(current + piece.rstrip()) > width:
            yield current.rstrip()
            current = margin + "    "
        current += piece
    yield current

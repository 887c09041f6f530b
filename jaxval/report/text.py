"""A run as plain text."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import compact
from jaxval.core.result import FAIL, STATUSES
from jaxval.report.summary import Group, Summary

GROUPS_SHOWN = 8
"""So many groups of failures are shrunk and shown whole. The others get a line each."""


def heading(header: dict[str, Any]) -> str:
    """`header` is what `run.json` holds."""
    settings, device = header["settings"], header["device"]
    libraries = [f"{name} {header['versions'][name]}" for name in (header["arrays"],)]
    return (
        f"{settings['kernel'] or 'jaxval.ops'} on {device['name']} ({device['platform']})\n"
        f"suite {settings['suite']}, seed {header['seed']}, {', '.join(libraries)}"
    )


def table(summary: Summary) -> str:
    """The counts, and the worst error as a share of its bound, by operator and dtype."""
    shown = [
        s for s in STATUSES if summary.total.counts[s] or s in STATUSES[: STATUSES.index(FAIL) + 1]
    ]
    rows = [["operator", "dtype", *shown, "worst/bound"]]
    for (op, dtype), tally in sorted(summary.cells.items()):
        counts = [str(tally.counts[status]) for status in shown]
        rows.append([op, dtype, *counts, _share(tally.worst_share)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join(
            cell.ljust(w) if i < 2 else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        )
        for row in rows
    )


def _share(share: float) -> str:
    return f"{share:.2f}" if share < 100 else f"{share:.2g}"


def notes(summary: Summary) -> Iterator[str]:
    for note, count in summary.notes.most_common(GROUPS_SHOWN):
        yield f"note ({count} case{'s' * (count > 1)}): {note}"


def stale_entries(summary: Summary) -> Iterator[str]:
    for entry in summary.stale:
        yield f"known failure no longer fails: {entry.pattern} ({entry.reason})"


def group_text(group: Group, saved: SavedCase | None = None, path: Path | None = None) -> str:
    """A group of failures, with its leader shrunk to `saved` and stored at `path`."""
    lines = [group.pattern, group.leader.id, group.leader.message]
    if saved and saved.result is not group.leader and saved.result != group.leader:
        lines.append(f"shrunk to {compact(saved.call.shapes)}")
        lines.append(textwrap.indent(str(saved.result.mismatch or ""), "  "))
    if saved and path:
        lines.append(f"replay: {replay_command(saved, path)}")
    return group.title + "\n" + textwrap.indent("\n".join(filter(None, lines)), "  ")


def replay_command(saved: SavedCase, path: Path) -> str:
    words = ["jaxval", "replay", str(path)]
    if saved.kernel and "<" not in saved.kernel and not saved.kernel.startswith("__main__:"):
        words += ["--kernel", saved.kernel]
    return shlex.join(words)

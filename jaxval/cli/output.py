"""How the subcommands that judge many cases record and print them."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from typer import Exit

from jaxval.cli.progress import with_progress
from jaxval.core.encoding import JsonObject
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.report.overview import PAGE, Overview
from jaxval.report.summary import Summary
from jaxval.runner.journal import Journal
from jaxval.runner.stored import StoredRun


def say(paragraph: str, end: str = "\n\n") -> None:
    """Prints text that may hold a kernel's own words, safely and to the terminal's width."""
    width = max(shutil.get_terminal_size((0, 0)).columns, text.WIDTH)
    encoding = sys.stdout.encoding or "utf-8"
    shown = text.printable(paragraph).encode(encoding, "backslashreplace").decode(encoding)
    print(text.fitted(shown, width), end=end, flush=True)


def record(header: JsonObject, results: Iterable[Result], out: Path | None) -> Summary:
    """Prints the heading, then sums up `results` and writes them to a new folder `out`."""
    say(text.heading(header))
    summary = Summary(header)
    with Journal(out, header) if out else contextlib.nullcontext() as journal:
        for result in with_progress(results, header["cases"]):
            summary.add(result)
            if journal:
                journal.add(result)
    return summary


def conclude(
    overview: Overview, out: Path | None, started: float | None = None, grid: bool = False
) -> NoReturn:
    """Completes the folder `out`, prints the rest of the report and exits with its status."""
    try:
        if out:
            overview.write_reports(out, StoredRun(out).results())
        else:
            overview.save_failures()
    finally:  # a full disk must not cost the verdict
        if not isinstance(sys.exception(), KeyboardInterrupt):
            for paragraph in overview.paragraphs(grid):
                say(paragraph)
    if out:
        say(f"report: {out / PAGE}", end="\n")
    took = "" if started is None else f" in {time.monotonic() - started:.1f} s"
    say(overview.summary.verdict + took, end="\n")
    raise Exit(overview.summary.grounds.exit_status)

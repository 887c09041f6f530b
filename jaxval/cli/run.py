"""`jaxval run`"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from jaxval.cli import options

if TYPE_CHECKING:
    from jaxval.core.result import Result
    from jaxval.report.summary import Summary
    from jaxval.runner.run import Run


def run(
    suite: options.Suite = "quick",
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    layout: options.Layouts = None,
    pin: options.Pins = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    kernel: options.Kernel = None,
    arrays: options.Arrays = None,
    opt_in: options.OptIns = None,
    subnormals: options.Subnormals = "any",
    operands: options.Operands = None,
    algorithm: options.Algorithm = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    cache: Annotated[bool, Option(help="Keep compiled programs on disk.")] = True,
    pack: Annotated[bool, Option(help="Compile several programs as one.")] = True,
    workers: Annotated[int | None, Option(help="Processes. By default, one a core.")] = None,
    timeout: Annotated[float, Option(help="Seconds that one case may take.")] = 60.0,
    size: Annotated[int, Option(help="Draw the varied programs of full so many times.")] = 1,
) -> None:
    """Run a suite on jaxval's operators or on your kernel, and judge every element."""
    started = time.monotonic()
    from jaxval.bounds.model import Model
    from jaxval.report import text
    from jaxval.report.summary import Summary
    from jaxval.runner.journal import Journal, require_unused
    from jaxval.runner.run import IsolatedRun
    from jaxval.runner.settings import Settings

    settings = Settings(
        ops=options.names(op),
        kernel=kernel,
        dtypes=options.names(dtype),
        layouts=options.names(layout),
        pins=options.parse_pins(pin),
        suite=suite,
        size=size,
        seed=seed,
        model=Model(subnormals, operands, algorithm),
        arrays=arrays,
        opt_in=options.names(opt_in),
        device=device,
        cache=cache,
        pack=pack,
        workers=workers,
        timeout=timeout,
    )
    if out:
        require_unused(out)
    summary = Summary()
    with IsolatedRun(settings) as running:
        print(text.heading(running.header), end="\n\n", flush=True)
        with Journal(out, running.header) if out else contextlib.nullcontext() as journal:
            for result in with_progress(running.results(), running.plan.size):
                summary.add(result)
                if journal:
                    journal.add(result)
        print(text.table(summary), end="\n\n", flush=True)
        _show_failures(running, summary, out)
    print(
        *text.notes(summary), f"{summary.verdict} in {time.monotonic() - started:.1f} s", sep="\n"
    )
    raise Exit(summary.exit_status)


def with_progress(results: Iterable["Result"], total: int) -> Iterator["Result"]:
    if not sys.stderr.isatty():
        yield from results
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield from progress.track(results, total, description="judging")


def _show_failures(running: "Run", summary: "Summary", out: Path | None) -> None:
    from jaxval.report import text
    from jaxval.runner.investigate import unshrunk
    from jaxval.runner.journal import save_failure

    for index, group in enumerate(summary.groups):
        out = out or Path(tempfile.mkdtemp(prefix="jaxval-"))
        if index < text.GROUPS_SHOWN:
            saved = running.shrunk(group.leader)
            print(text.group_text(group, saved, save_failure(out, saved)), end="\n\n", flush=True)
        else:
            saved = unshrunk(running.settings, group.leader, running.environment["arrays"])
            print(
                f"{group.title}\n  replay: {text.replay_command(saved, save_failure(out, saved))}\n"
            )

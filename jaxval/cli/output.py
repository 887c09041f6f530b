"""How the subcommands that judge many cases record and print them, and show their progress."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from typer import Exit

from jaxval.core.encoding import JsonObject
from jaxval.core.errors import require
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.report.report import PAGE, CaseMaker, Overview
from jaxval.report.summary import Summary
from jaxval.runner.journal import Journal, can_resume, require_unused
from jaxval.runner.run import IsolatedRun, Run
from jaxval.runner.settings import Settings
from jaxval.runner.stored import HEADER, StoredRun

if TYPE_CHECKING:
    from jaxval.api.grading.run import GradedRun

_INTERRUPTED = 130  # as shells report Ctrl-C
# Seconds between the lines of a log: the shorter pause holds once another tenth is done.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3, 30


def carry_out(
    settings: Settings,
    cluster: str | None,
    out: Path | None,
    resume: bool,
    started: float,
    grid: bool,
) -> NoReturn:
    """What `jaxval run` does once its options are read."""
    require(not (cluster and settings.workers), "--workers is for this machine, not for --cluster")
    resume = is_resumed(out, resume)
    with interruptible(out), _open(settings, cluster) as run:
        conclude(summed_up(run, out, resume), out, started, grid)


def is_resumed(out: Path | None, resume: bool) -> bool:
    """Whether `out` holds a run to finish. If not, it must be fit for a new one."""
    require(out or not resume, "--resume needs --out, the folder of the run to finish")
    if out and resume:
        return can_resume(out)
    if out:
        require_unused(out)
    return False


@contextlib.contextmanager
def interruptible(out: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        advice = ": add --resume to finish" if out and (out / HEADER).exists() else ""
        print(f"jaxval: interrupted{advice}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


def _open(settings: Settings, cluster: str | None) -> Run:
    if cluster is None:
        return IsolatedRun(settings)
    from jaxval.runner.cluster import ClusterRun

    return ClusterRun(settings, cluster)


def summed_up(
    run: "Run | GradedRun", out: Path | None, resume: bool, is_quiet: bool = False
) -> Overview:
    """Sums up any results that `out` has already, then runs the rest and adds them to it."""
    summary, done = Summary(run.header), set[str]()
    tell = (lambda paragraph: None) if is_quiet else say
    with Journal(out, run.header, resume) if out else contextlib.nullcontext() as journal:
        tell(text.heading(run.header))
        for result in StoredRun(out).results() if out else ():
            summary.add(result)
            done.add(result.id)
        if resume:
            strays = len(done) - sum(case.id in done for case in run.plan.cases())
            refusal = f"cannot resume {out}: it has {text.counted(strays)} of another run"
            require(not strays, refusal)
            tell(f"resuming after {len(done)} of {text.counted(run.plan.size)}")
        # A batch that was broken off runs whole, so that it compiles to the same pack as before.
        batches = (batch for batch in run.plan.batches() if any(c.id not in done for c in batch))
        remaining, workers = (r for r in run.results(batches) if r.id not in done), 0
        due = run.plan.size - len(done)
        for result in remaining if is_quiet else with_progress(remaining, due):
            if journal:
                if len(run.workers) > workers:  # run.json names each as soon as it has a result
                    workers = len(run.workers)
                    journal.amend(run.header)
                journal.add(result)
            summary.add(result)
    return Overview(summary, run.shrunk, run.unshrunk)


def say(paragraph: str, end: str = "\n\n") -> None:
    """Prints text that may hold a kernel's own words, safely and to the terminal's width."""
    width = max(shutil.get_terminal_size((0, 0)).columns, text.WIDTH)
    encoding = sys.stdout.encoding or "utf-8"
    shown = text.printable(paragraph).encode(encoding, "backslashreplace").decode(encoding)
    print(text.fitted(shown, width), end=end, flush=True)


def record(
    header: JsonObject, results: Iterable[Result], out: Path | None, *makers: CaseMaker
) -> Overview:
    """Prints the heading, then sums up `results` and writes them to a new folder `out`."""
    say(text.heading(header))
    summary = Summary(header)
    with Journal(out, header) if out else contextlib.nullcontext() as journal:
        for result in with_progress(results, header["cases"]):
            summary.add(result)
            if journal:
                journal.add(result)
    return Overview(summary, *makers)


def conclude(
    overview: Overview, out: Path | None, started: float | None = None, grid: bool = False
) -> NoReturn:
    finish(overview, out, started, grid)
    raise Exit(overview.summary.grounds.exit_status)


def finish(overview: Overview, out: Path | None, started: float | None, grid: bool) -> None:
    """Completes the folder `out`, and prints the rest of the report."""
    try:
        if out:
            overview.write_reports(out, StoredRun(out).records())
        else:
            overview.save_failures()
    finally:  # a full disk must not cost the verdict
        if not isinstance(sys.exception(), KeyboardInterrupt):
            for paragraph in overview.paragraphs(grid):
                say(paragraph)
    if out:
        say(f"report: {out / PAGE}", end="\n")
    took = "" if started is None else f" in {time.monotonic() - started:.1f} s"
    say(overview.summary.last_line + took, end="\n")


@contextlib.contextmanager
def progress(verb: str, noun: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that takes how many are done, and of how many."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(verb, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    last_time, last_done = time.monotonic(), 0

    def log(done: int, total: int) -> None:
        nonlocal last_time, last_done
        pause = _SHORTEST_PAUSE if done - last_done >= total / 10 else _LONGEST_PAUSE
        if done < total and time.monotonic() - last_time >= pause:
            last_time, last_done = time.monotonic(), done
            line = f"{verb} {done:,} of {total:,} {noun} ({done / total:.0%})"
            print(line, file=sys.stderr, flush=True)

    yield log


def with_progress[T](results: Iterable[T], total: int) -> Iterator[T]:
    with progress("judged", "cases") as report:
        for done, result in enumerate(results, 1):
            report(done, total)
            yield result

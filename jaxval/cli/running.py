"""What `jaxval run` does once its options are read."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from typer import Exit

from jaxval.cli.output import conclude, record, say
from jaxval.cli.progress import with_progress
from jaxval.core.errors import require
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.report.overview import Overview
from jaxval.report.summary import Summary
from jaxval.runner.journal import Journal, can_resume, require_unused
from jaxval.runner.run import IsolatedRun, Run
from jaxval.runner.settings import Settings
from jaxval.runner.stored import HEADER, StoredRun, distinct

_INTERRUPTED = 130  # as shells report Ctrl-C


def carry_out(
    settings: Settings,
    cluster: str | None,
    out: Path | None,
    resume: bool,
    started: float,
    grid: bool,
) -> NoReturn:
    require(out or not resume, "--resume needs --out, the folder of the run to finish")
    require(not (cluster and settings.workers), "--workers is for this machine, not for --cluster")
    if out and resume:
        resume = can_resume(out)
    elif out:
        require_unused(out)
    try:
        with _open(settings, cluster) as run:
            summary = (
                _journaled(run, out, resume) if out else record(run.header, run.results(), None)
            )
            conclude(Overview(run.header, summary, run.shrunk, run.unshrunk), out, started, grid)
    except KeyboardInterrupt:
        advice = ": add --resume to finish" if out and (out / HEADER).exists() else ""
        print(f"jaxval: interrupted{advice}", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


def _open(settings: Settings, cluster: str | None) -> Run:
    if cluster is None:
        return IsolatedRun(settings)
    from jaxval.runner.cluster import ClusterRun

    return ClusterRun(settings, cluster)


def _journaled(run: Run, out: Path, resume: bool) -> Summary:
    """Sums up the results that `out` has already, then runs the rest and adds them to it."""
    summary, done = Summary(run.header), set[str]()
    with Journal(out, run.header, resume) as journal:
        say(text.heading(run.header))
        for result in distinct(StoredRun(out).results(), out):
            summary.add(result)
            done.add(result.id)
        if resume:
            strays = len(done) - sum(case.id in done for case in run.plan.cases())
            require(
                not strays, f"cannot resume {out}: it has {text.counted(strays)} of another run"
            )
            say(f"resuming after {len(done)} of {text.counted(run.plan.size)}")
        workers = 0
        for result in with_progress(_remaining(run, done), run.plan.size - len(done)):
            if len(run.workers) > workers:  # run.json names each as soon as it has a result
                workers = len(run.workers)
                journal.amend(run.header)
            journal.add(result)
            summary.add(result)
    return summary


def _remaining(run: Run, done: set[str]) -> Iterator[Result]:
    """A batch that was broken off runs whole, so that it compiles to the same pack as before."""
    batches = (batch for batch in run.plan.batches() if any(c.id not in done for c in batch))
    return (result for result in run.results(batches) if result.id not in done)

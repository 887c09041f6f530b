"""`jaxval show`, `jaxval merge` and `jaxval diff`: the subcommands that read finished runs."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from jaxval.cli import options

_CASES_LISTED = 10


def show(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a run.")],
    grid: options.Grid = False,
) -> None:
    """Print the report of a saved run, even of one that was broken off."""
    from jaxval.cli.output import conclude, record
    from jaxval.report.overview import Overview
    from jaxval.runner.journal import saved_failure
    from jaxval.runner.stored import StoredRun, distinct

    stored = StoredRun(folder)
    summary = record(stored.header, distinct(stored.results(), stored.folder), None)
    overview = Overview(stored.header, summary, functools.partial(saved_failure, [stored.folder]))
    overview.find_failures(stored.folder)
    conclude(overview, None, grid=grid)


def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The --out of every shard.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the whole run.")],
    grid: options.Grid = False,
) -> None:
    """Join the shards of a run into one folder and one report."""
    from jaxval.cli.output import conclude, record
    from jaxval.report.overview import Overview
    from jaxval.runner.journal import require_unused, saved_failure
    from jaxval.runner.merge import merged_header, merged_results
    from jaxval.runner.stored import StoredRun

    require_unused(out)
    shards = [StoredRun(folder) for folder in folders]
    header = merged_header(shards)
    summary = record(header, merged_results(shards), out)
    saved = functools.partial(saved_failure, [shard.folder for shard in shards])
    conclude(Overview(header, summary, saved), out, grid=grid)


def diff(
    old: Annotated[Path, Argument(metavar="A", help="The --out of the earlier run.")],
    new: Annotated[Path, Argument(metavar="B", help="The --out of the later run.")],
    everything: Annotated[bool, Option("--all", help="List every case that changed.")] = False,
) -> None:
    """Compare two runs: new failures, fixed ones, and bits that changed within bounds.

    The exit status is 1 if B has a new failure, or no longer judges a case that passed in A.
    """
    from jaxval.cli.output import say
    from jaxval.report.diff import Diff
    from jaxval.runner.stored import StoredRun

    compared = Diff(StoredRun(old), StoredRun(new))
    say("\n\n".join(compared.paragraphs(None if everything else _CASES_LISTED)), end="\n")
    raise Exit(compared.exit_status)

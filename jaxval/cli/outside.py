"""`jaxval export` and `jaxval judge`"""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jaxval.cli import options
from jaxval.core.errors import UsageError

_FILES_NAMED = 20


@options.takes("suite", "op", "dtype", "layout", "pin", "opt_in", "seed", "size", "load")
def export(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A new folder.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The same, as an option.")] = None,
    attribute: Annotated[
        options.Names,
        Option(
            metavar="NAME",
            help="An attribute that the kernel supports, or none. The others keep their defaults. "
            "Repeatable. By default, all but the rare ones.",
        ),
    ] = None,
    inputs: Annotated[
        int | None, Option(help="The most arrays that the kernel takes: 2 leaves out a bias.")
    ] = None,
    **keywords: Any,
) -> None:
    """Write cases as .npy files with a manifest, for a kernel outside Python."""
    from jaxval import catalog
    from jaxval.outside.export import export_cases

    destination = folder or out
    if destination is None or (folder and out):
        raise UsageError("name one folder to export to")
    settings = options.settings(**keywords)
    supported = [name for name in options.names(attribute) if name != "none"]
    count = export_cases(destination, settings, supported if attribute else None, inputs)
    print(f"wrote {count:,} cases to {destination}. Put the outputs in {destination / 'outputs'},")
    words = ["jaxval", "judge", str(destination), *catalog.load_options(settings.operators())]
    print(f"then run: {shlex.join(words)}")


@options.takes("subnormals", "operands", "algorithm", "load")
def judge(
    folder: Annotated[Path, Argument(metavar="DIR", help="An exported folder, or its manifest.")],
    outputs: Annotated[
        Path | None, Option(metavar="DIR", help="Where the outputs are, if not in DIR/outputs.")
    ] = None,
    out: options.Out = None,
    grid: options.Grid = False,
    **keywords: Any,
) -> None:
    """Judge the outputs that your program wrote for exported cases."""
    started = time.monotonic()
    from jaxval.cli.output import conclude, record, say
    from jaxval.outside.judging import Judging
    from jaxval.report.overview import Overview
    from jaxval.runner.journal import require_unused

    if out:
        require_unused(out)
    judging = Judging(folder, options.settings(**keywords).model, outputs)
    summary = record(judging.header, judging.results(), out)
    if judging.unusable:
        named, rest = judging.unusable[:_FILES_NAMED], len(judging.unusable) - _FILES_NAMED
        more = [f"and {rest:,} more: --out lists them all"] if rest > 0 else []
        say("\n  ".join(["unusable outputs:", *named, *more]))
    conclude(Overview(judging.header, summary, judging.saved), out, started, grid)

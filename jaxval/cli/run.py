"""`jaxval run`"""

import time
from typing import Annotated, Any

from typer import Option

from jaxval.cli import options


@options.takes(*options.EVERY_SETTING)
def run(
    out: options.Out = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run that --out holds.")] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    grid: options.Grid = False,
    **keywords: Any,
) -> None:
    """Run a suite on jaxval's operators, your kernel or a runtime, and judge every element."""
    started = time.monotonic()
    from jaxval.cli.running import carry_out

    carry_out(options.settings(**keywords), cluster, out, resume, started, grid)

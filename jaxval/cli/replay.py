"""`jaxval replay`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from jaxval.cli import options


def replay(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A file from the failures folder of a run.")
    ],
    kernel: options.Kernel = None,
    arrays: options.Arrays = None,
    device: options.Device = None,
    load: options.Load = None,
) -> None:
    """Run a saved case again.

    Your own kernel is imported only if --kernel names it. Otherwise the output that it gave is
    judged again.
    """
    from jaxval.cases.saved import SavedCase
    from jaxval.core.result import INCONCLUSIVE, PASS
    from jaxval.runner.replay import replay_case

    result = replay_case(SavedCase.load(file), kernel, arrays, device)
    print(result)
    if result.status not in (PASS, INCONCLUSIVE):
        raise Exit(1 if result.failed else 2)

"""`jaxval sweep`"""

import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from jaxval.cli import options
from jaxval.cli.progress import progress
from jaxval.core.errors import UsageError, require

if TYPE_CHECKING:
    from jaxval.core.quantized import QuantInfo
    from jaxval.runner.session import Session
    from jaxval.sweeps.result import Sweep

_QINFO = "SCALE,ZERO_POINT"


@options.takes("kernel", "arrays", "device", "subnormals", "pin", "seed", "load")
def sweep(
    op: Annotated[str, Argument(metavar="OP", help="An elementwise operator of one input.")],
    dtype: Annotated[str, Option(help="Every value of this dtype is tried.")],
    stride: Annotated[int, Option(help="Try one bit pattern in so many. Odd is best.")] = 1,
    qinfo: Annotated[str | None, Option(metavar=_QINFO, help="Of a quantized input.")] = None,
    out_qinfo: Annotated[str | None, Option(metavar=_QINFO, help="Of its output.")] = None,
    screen: Annotated[
        bool, Option(help="Let the device pick the inputs that NumPy judges.")
    ] = True,
    **keywords: Any,
) -> None:
    """Try every input of a unary operator, and plot its error."""
    # The screen shares the GPU with a PyTorch kernel.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from jaxval.api.sweeping import isolated
    from jaxval.runner.session import Session

    require("," not in op + dtype, "a sweep takes one operator and one dtype")
    settings = options.settings(op=[op], dtype=[dtype], **keywords)
    if out_qinfo:
        settings = replace(settings, pins={**settings.pins, "out_qinfo": _parse_qinfo(out_qinfo)})
    started = time.monotonic()
    arguments = stride, _parse_qinfo(qinfo) if qinfo else None, screen
    if settings.kernel or settings.loaded:  # the user's code, which may crash
        result = isolated(settings, _with_progress, *arguments)
    else:
        result = _with_progress(Session(settings), *arguments)
    print(f"{result} ({time.monotonic() - started:.1f} s)")
    raise Exit(result.exit_status)


def _with_progress(
    session: "Session", stride: int, qinfo: "QuantInfo | None", screen: bool
) -> "Sweep":
    from jaxval.api.sweeping import run_sweep

    with progress("swept", "inputs") as report:
        return run_sweep(session, stride, qinfo, screen, report)


def _parse_qinfo(text: str) -> "QuantInfo":
    from jaxval.core.quantized import QuantInfo

    try:
        scale, zero_point = map(float, text.split(","))
    except ValueError:
        raise UsageError(f"a quantization is given as {_QINFO}, got {text!r}") from None
    return QuantInfo(scale, zero_point)

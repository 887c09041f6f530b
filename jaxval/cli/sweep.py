"""`jaxval sweep`"""

import os
import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from jaxval.cli import options
from jaxval.cli.progress import progress
from jaxval.core.errors import UsageError

if TYPE_CHECKING:
    from jaxval.core.quantized import QuantInfo
    from jaxval.runner.session import Session
    from jaxval.sweeps.result import Sweep

_QINFO = "SCALE,ZERO_POINT"


def sweep(
    op: Annotated[str, Argument(metavar="OP", help="An elementwise operator of one input.")],
    dtype: Annotated[str, Option(help="Every value of this dtype is tried.")],
    kernel: options.Kernel = None,
    arrays: options.Arrays = None,
    stride: Annotated[int, Option(help="Try one bit pattern in so many. Odd is best.")] = 1,
    device: options.Device = None,
    subnormals: options.Subnormals = "any",
    pin: options.Pins = None,
    qinfo: Annotated[str | None, Option(metavar=_QINFO, help="Of a quantized input.")] = None,
    out_qinfo: Annotated[str | None, Option(metavar=_QINFO, help="Of its output.")] = None,
    seed: options.Seed = 0,
    screen: Annotated[
        bool, Option(help="Let the device pick the inputs that NumPy judges.")
    ] = True,
    load: options.Load = None,
) -> None:
    """Try every input of a unary operator, and plot its error."""
    # The screen shares the GPU with a PyTorch kernel.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from jaxval.api.sweeping import isolated
    from jaxval.bounds.model import Model
    from jaxval.runner.session import Session
    from jaxval.runner.settings import Settings

    pins = options.parse_pins(pin) | ({"out_qinfo": _parse_qinfo(out_qinfo)} if out_qinfo else {})
    settings = Settings(
        ops=(op,),
        kernel=kernel,
        dtypes=(dtype,),
        pins=pins,
        seed=seed,
        model=Model(subnormals),
        arrays=arrays,
        device=device,
    )
    started = time.monotonic()
    options_of_sweep = stride, _parse_qinfo(qinfo) if qinfo else None, screen
    if kernel or load:
        result = isolated(settings, _with_progress, *options_of_sweep)
    else:
        result = _with_progress(Session(settings), *options_of_sweep)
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

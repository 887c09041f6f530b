"""`jaxval run`"""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from jaxval.cli import options


def run(
    suite: options.Suite = "quick",
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    layout: options.Layouts = None,
    pin: options.Pins = None,
    device: options.Device = None,
    seed: options.Seed = 0,
    kernel: options.Kernel = None,
    target: Annotated[
        str | None,
        Option(
            help="A runtime's kernels: litert, litert-optimized, litert-xnnpack or onnxruntime."
        ),
    ] = None,
    arrays: options.Arrays = None,
    opt_in: options.OptIns = None,
    subnormals: options.Subnormals = "any",
    operands: options.Operands = None,
    algorithm: options.Algorithm = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run that --out holds.")] = False,
    known: options.Known = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run part I of N, from 1.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    cache: Annotated[bool, Option(help="Keep compiled programs on disk.")] = True,
    pack: Annotated[bool, Option(help="Compile several programs as one.")] = True,
    workers: Annotated[int | None, Option(help="Processes. By default, one a core.")] = None,
    timeout: Annotated[float, Option(help="Seconds that one case may take.")] = 60.0,
    size: Annotated[int, Option(help="Draw the varied programs of full so many times.")] = 1,
    load: options.Load = None,
    grid: options.Grid = False,
) -> None:
    """Run a suite on jaxval's operators, your kernel or a runtime, and judge every element."""
    started = time.monotonic()
    from jaxval.bounds.model import Model
    from jaxval.cli.running import carry_out
    from jaxval.runner.known import load_known
    from jaxval.runner.settings import Settings

    settings = Settings(
        ops=options.names(op),
        kernel=kernel,
        target=target,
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
        known=load_known(known),
        shard=options.parse_shard(shard),
        loaded=tuple(load or ()),
    )
    carry_out(settings, cluster, out, resume, started, grid)

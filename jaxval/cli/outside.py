"""`jaxval export` and `jaxval judge`"""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from jaxval.cli import options
from jaxval.core.errors import require

_FILES_NAMED = 20


def export(
    folder: Annotated[Path | None, Argument(metavar="DIR", help="A new folder.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The same, as an option.")] = None,
    suite: options.Suite = "quick",
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    layout: options.Layouts = None,
    pin: options.Pins = None,
    attribute: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="An attribute that the kernel supports, or none. The others keep their defaults. "
            "Repeatable. By default, all but the rare ones.",
        ),
    ] = None,
    inputs: Annotated[
        int | None, Option(help="The most arrays that the kernel takes: 2 leaves out a bias.")
    ] = None,
    opt_in: options.OptIns = None,
    seed: options.Seed = 0,
    size: Annotated[int, Option(help="Draw the varied programs of full so many times.")] = 1,
    load: options.Load = None,
) -> None:
    """Write cases as .npy files with a manifest, for a kernel outside Python."""
    from jaxval import catalog
    from jaxval.outside.export import export_cases
    from jaxval.runner.settings import Settings

    destination = folder or out
    require(destination and not (folder and out), "name one folder to export to")
    assert destination
    settings = Settings(
        ops=options.names(op),
        dtypes=options.names(dtype),
        layouts=options.names(layout),
        pins=options.parse_pins(pin),
        suite=suite,
        size=size,
        seed=seed,
        opt_in=options.names(opt_in),
    )
    supported = [name for name in options.names(attribute) if name != "none"]
    count = export_cases(destination, settings, supported if attribute else None, inputs)
    print(f"wrote {count:,} cases to {destination}. Put the outputs in {destination / 'outputs'},")
    words = ["jaxval", "judge", str(destination), *catalog.load_options(settings.operators())]
    print(f"then run: {shlex.join(words)}")


def judge(
    folder: Annotated[Path, Argument(metavar="DIR", help="An exported folder, or its manifest.")],
    outputs: Annotated[
        Path | None, Option(metavar="DIR", help="Where the outputs are, if not in DIR/outputs.")
    ] = None,
    subnormals: options.Subnormals = "any",
    operands: options.Operands = None,
    algorithm: options.Algorithm = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")] = None,
    load: options.Load = None,
    grid: options.Grid = False,
) -> None:
    """Judge the outputs that your program wrote for exported cases."""
    started = time.monotonic()
    from jaxval.bounds.model import Model
    from jaxval.cli.output import conclude, record, say
    from jaxval.outside.judging import Judging
    from jaxval.report.overview import Overview
    from jaxval.runner.journal import require_unused

    if out:
        require_unused(out)
    judging = Judging(folder, Model(subnormals, operands, algorithm), outputs)
    summary = record(judging.header, judging.results(), out)
    if judging.unusable:
        named, rest = judging.unusable[:_FILES_NAMED], len(judging.unusable) - _FILES_NAMED
        more = [f"and {rest:,} more: --out lists them all"] * (rest > 0)
        say("\n  ".join(["unusable outputs:", *named, *more]))
    conclude(Overview(judging.header, summary, judging.saved), out, started, grid)

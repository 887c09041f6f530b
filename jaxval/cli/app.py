"""The subcommands. Each imports what it needs only once it is chosen."""

import functools
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from jaxval.cli import exporting, options
from jaxval.cli.options import QINFO, parse_qinfo
from jaxval.core.errors import UsageError, require

_CASES_LISTED, _FILES_NAMED = 10, 20

app = Typer(
    help="Is this tensor kernel right, on this device?\n\n"
    "Exit status: 0 ok; 1 a kernel failed or errored; "
    "2 bad usage, a missing device or too little judged.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
@options.takes(*(name for name in options.SHARED if name != "kernel"))
def run(
    kernel: Annotated[
        options.Names,
        Option(metavar="FILE:NAME", help=f"{options.KERNEL_HELP} Repeatable with --spec."),
    ] = None,
    spec: Annotated[
        str | None,
        Option(
            metavar="FILE:NAME",
            help="A JAX or PyTorch reference to hold the kernel to, or a KernelBench problem.",
        ),
    ] = None,
    input: Annotated[
        options.Names,
        Option(
            metavar="[NAME=]VALUE",
            help="An argument of the spec: bfloat16[rows,128], int32[5]:below=rows, a Python "
            "literal or a .npy file. With --model, NAME=FILE.npy. Repeatable.",
        ),
    ] = None,
    inputs: Annotated[
        str | None,
        Option(
            metavar="FILE:NAME",
            help="A function or a list that gives the arguments. By default, get_inputs.",
        ),
    ] = None,
    gradients: Annotated[
        bool, Option("--gradients", help="Also judge the gradients against the spec's.")
    ] = False,
    pairs: Annotated[
        Path | None,
        Option(metavar="FILE", help="Grade many: a spec, a kernel and any inputs on each line."),
    ] = None,
    out: options.Out = None,
    resume: Annotated[bool, Option("--resume", help="Finish the run that --out holds.")] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    grid: options.Grid = False,
    **shared: object,
) -> None:
    """Run a suite on jaxval's operators, your kernel or a runtime, and judge every element."""
    started = time.monotonic()
    if spec is not None or pairs:
        from jaxval.cli.grading import Request, grade

        selection = spec, kernel or [], input or [], inputs, pairs
        given = shared | {"gradients": gradients, "cluster": cluster}
        grade(Request(*selection, given, out, resume, grid, started))
    from jaxval.cli.output import carry_out

    options.refuse({"inputs": inputs, "gradients": gradients}, "only with --spec")
    require(len(kernel or ()) <= 1, "more than one --kernel needs --spec")
    only = kernel[0] if kernel else None
    carry_out(
        options.settings(shared | {"kernel": only}, input), cluster, out, resume, started, grid
    )


@app.command()
@options.takes("target", "seed", "subnormals", "operands", "algorithm", "allow", "known")
def audit(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx or a .tflite file.")],
    input: options.ModelInputs = None,
    out: options.Out = None,
    grid: options.Grid = False,
    **shared: Any,
) -> None:
    """Run a model in its runtime, and judge every node on the inputs that it received."""
    started = time.monotonic()
    from jaxval.api.models import audit_file
    from jaxval.bounds.model import Model
    from jaxval.cli.arrays import named_arrays
    from jaxval.cli.output import conclude, interruptible, record, with_progress
    from jaxval.runner.journal import require_unused
    from jaxval.runner.known import load_known

    if out:
        require_unused(out)
    declared, known = Model.of(options.parsed(shared)), load_known(shared["known"])
    with interruptible(None):
        given = shared["target"], named_arrays(input or ()), declared, known, shared["seed"]
        report = audit_file(model, *given, with_progress)
        overview = record(report.header, report.results, out, *report.case_makers)
        conclude(overview, out, started, grid)


@app.command("list")
@options.takes("load")
def list_operators(
    op: Annotated[
        options.Names, Option("--op", metavar="OP", help="Describe this operator. Repeatable.")
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print a table of signatures.")] = False,
    **shared: object,
) -> None:
    """List the operators and the suites, or describe an operator."""
    from jaxval.cli import listing

    print("\n".join(listing.lines(options.names(op), markdown)))


@app.command()
@options.takes("kernel", "arrays", "device", "load")
def replay(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A file from the failures folder of a run.")
    ],
    spec: Annotated[
        str | None,
        Option(metavar="FILE:NAME", help="If --kernel is a class, the spec to build it like."),
    ] = None,
    **shared: str | None,
) -> None:
    """Run a saved case again.

    Your own kernel is imported only if --kernel names it. Otherwise the output that it gave is
    judged again.
    """
    from jaxval.api.grading.replaying import replayed_kernel
    from jaxval.cases.saved import SavedCase
    from jaxval.core.result import INCONCLUSIVE, PASS
    from jaxval.runner.replay import replay_case

    saved, device = SavedCase.load(file), shared["device"]
    kernel = replayed_kernel(saved, shared["kernel"], spec, device)
    result = replay_case(saved, kernel, shared["arrays"], device)
    print(result)
    if result.status not in (PASS, INCONCLUSIVE):
        raise Exit(1 if result.failed else 2)


@app.command()
def show(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a run.")],
    grid: options.Grid = False,
) -> None:
    """Print the report of a saved run, even of one that was broken off."""
    from jaxval.cli.output import conclude, record
    from jaxval.runner.stored import StoredRun

    stored = StoredRun(folder)
    overview = record(stored.header, stored.results(), None, stored.saved)
    overview.find_failures(stored.folder)
    conclude(overview, None, grid=grid)


@app.command()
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


@app.command()
def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="The --out of every shard.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the whole run.")],
    grid: options.Grid = False,
) -> None:
    """Join the shards of a run into one folder and one report."""
    from jaxval.cli.output import conclude, record
    from jaxval.runner.journal import require_unused
    from jaxval.runner.stored import MergedRun

    require_unused(out)
    merged = MergedRun(folders)
    conclude(record(merged.header, merged.results(), out, merged.saved), out, grid=grid)


@app.command()
@options.takes("device")
def probe(**shared: str | None) -> None:
    """Measure what this device does: TF32, subnormals, fused multiply-add and more."""
    from jaxval.probes import measurements, probed_device
    from jaxval.targets.device import describe_environment

    found = probed_device(shared["device"])
    environment = describe_environment(found)
    flags = [f"{name}={value}" for name, value in environment["flags"].items()]
    print(f"{found.name} ({found.platform}), jax {environment['versions']['jax']}", *flags, "\n")
    for topic, answer in measurements(found):
        print(f"{topic:31} {answer}", flush=True)


@app.command()
@options.takes("kernel", "arrays", "device", "subnormals", "pin", "seed", "load")
def sweep(
    op: Annotated[str, Argument(metavar="OP", help="An elementwise operator of one input.")],
    dtype: Annotated[str, Option(help="Every value of this dtype is tried.")],
    stride: Annotated[int, Option(help="Try one bit pattern in so many. Odd is best.")] = 1,
    qinfo: Annotated[str | None, Option(metavar=QINFO, help="Of a quantized input.")] = None,
    out_qinfo: Annotated[str | None, Option(metavar=QINFO, help="Of its output.")] = None,
    screen: Annotated[
        bool, Option(help="Let the device pick the inputs that NumPy judges.")
    ] = True,
    **shared: object,
) -> None:
    """Try every input of a unary operator, and plot its error."""
    # The screen shares the GPU with a PyTorch kernel.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from jaxval.api.sweeping import Sweeper
    from jaxval.cli.output import progress

    require("," not in op + dtype, "a sweep takes one operator and one dtype")
    settings = options.settings(shared | {"op": [op], "dtype": [dtype]})
    if out_qinfo:
        settings = replace(settings, pins={**settings.pins, "out_qinfo": parse_qinfo(out_qinfo)})
    started = time.monotonic()
    isolate = bool(settings.kernel or settings.loaded)  # the user's code may crash
    watch = functools.partial(progress, "swept", "inputs")
    result = Sweeper(stride, parse_qinfo(qinfo), screen, watch).run(settings, isolate)
    print(f"{result} ({time.monotonic() - started:.1f} s)")
    raise Exit(result.exit_status)


@app.command()
@options.takes(
    *("suite", "op", "dtype", "layout", "pin", "opt_in", "assume", "shape", "seed", "size", "load"),
    *("model", "subnormals", "operands", "algorithm", "allow"),
)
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
    input: options.ModelInputs = None,
    header: exporting.Header = False,
    flash: exporting.Flash = None,
    ram: exporting.Ram = None,
    **shared: object,
) -> None:
    """Write cases as .npy files with a manifest, for a kernel outside Python."""
    destination = folder or out
    if destination is None or (folder and out):
        raise UsageError("name one folder to export to")
    settings = options.settings(shared, input)
    supported = [name for name in options.names(attribute) if name != "none"]
    room = exporting.room(header, flash, ram, settings)
    exporting.export(destination, settings, room, supported if attribute else None, inputs)


@app.command()
@options.takes("subnormals", "operands", "algorithm", "allow", "known", "load")
def judge(
    folder: Annotated[Path, Argument(metavar="DIR", help="An exported folder, or its manifest.")],
    outputs: Annotated[
        Path | None, Option(metavar="DIR", help="Where the outputs are, if not in DIR/outputs.")
    ] = None,
    out: options.Out = None,
    grid: options.Grid = False,
    **shared: object,
) -> None:
    """Judge the outputs that your program wrote for exported cases."""
    started = time.monotonic()
    from jaxval.cli.output import conclude, record, say
    from jaxval.outside.judging import Judging
    from jaxval.runner.journal import require_unused

    if out:
        require_unused(out)
    settings = options.settings(shared)
    judging = Judging(folder, settings.model, outputs, settings.known)
    overview = record(judging.header, judging.results(), out, judging.saved)
    if judging.unusable:
        named, rest = judging.unusable[:_FILES_NAMED], len(judging.unusable) - _FILES_NAMED
        more = [f"and {rest:,} more: --out lists them all"] if rest > 0 else []
        say("\n  ".join(["unusable outputs:", *named, *more]))
    conclude(overview, out, started, grid)

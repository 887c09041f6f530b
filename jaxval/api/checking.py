"""`check` and `compare`."""

from collections.abc import Iterable, Sequence
from os import PathLike

from jaxval import catalog
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.attributes import AttrValue
from jaxval.core.quantized import Tensor, on_host
from jaxval.core.result import Result
from jaxval.report.report import Report
from jaxval.report.text import GROUPS_SHOWN
from jaxval.runner.known import KnownSource
from jaxval.runner.run import IsolatedRun, LocalRun
from jaxval.runner.settings import DEFAULT_TIMEOUT, Settings, settings_from_arguments
from jaxval.targets.direct import fetch
from jaxval.targets.naming import Kernel
from jaxval.verdict.judge import judge_alone


def check(
    op: str | Operator,
    kernel: Kernel | None = None,
    *,
    target: str | None = None,
    dtypes: object = None,
    arrays: str | None = None,
    seed: int = 0,
    suite: str = "quick",
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    allow: Iterable[str] | str = (),
    device: str | None = None,
    opt_in: Iterable[str] | str = (),
    assume: Iterable[str] | str = (),
    shapes: Sequence[Sequence[object]] | None = None,
    model: str | PathLike[str] | None = None,
    known: KnownSource = None,
    cache: bool = True,
    pack: bool = True,
    isolate: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
    **pins: AttrValue,
) -> Report:
    """Runs `kernel`, or `jaxval.ops.<op>`, on a suite of cases and judges every output.

    Args:
        target: "litert", "litert-optimized", "litert-xnnpack" or "onnxruntime", to check that
            runtime's kernel. A runtime may abort, so it is always isolated.
        dtypes: by default, all that the operator has.
        arrays: "jax", "numpy" or "torch". By default, the library that the kernel's code uses.
        subnormals: "keep" fails a kernel that flushes float32 or bfloat16 subnormals.
        operands: "tf32" or "bfloat16", if the kernel narrows its operands on purpose.
        algorithm: "winograd" or "fft", if the kernel is such a convolution.
        allow: the trades of precision that the kernel makes: any of "bfloat16-steps",
            "float16-steps", "float8-sums", "fast-math" and "any-ties".
        device: "cpu" or "gpu". By default, the best one present.
        opt_in: any of "empty", "per_channel", "always_per_channel",
            "in_place", "jit", "dynamic" and "runtime".
        assume: what holds of every input that the kernel gets: "finite", "contiguous" or both.
        shapes: in place of the suite's, each with a shape for each input: `[((5, 77), (77, 3))]`.
        model: an .onnx or a .tflite file, whose layers of `op` take the place of the suite.
        known: a file of known failures, or a dict of their patterns and reasons.
        isolate: runs in `workers` processes, where a crash or `timeout` seconds cost one case.
        pins: attributes that keep one value in every case.
    """
    settings = settings_from_arguments([op], kernel, locals(), pins=pins)
    return run_to_report(settings, isolate or bool(target))


def run_to_report(settings: Settings, isolate: bool = False) -> Report:
    with (IsolatedRun if isolate else LocalRun)(settings) as run:
        order = {case.id: index for index, case in enumerate(run.plan.cases())}
        results = sorted(run.results(), key=lambda result: order[result.id])
        report = Report(run.header, results, run.shrunk, run.unshrunk)
        if isolate:  # shrink while the workers are still there
            for group in report.groups[:GROUPS_SHOWN]:
                report.shrunk(group.leader)
    return report


def compare(
    op: str | Operator,
    actual: object,
    *inputs: Tensor | None,
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    allow: Iterable[str] | str = (),
    **attrs: AttrValue,
) -> Result:
    """Judges an output that you already have, given the inputs and attributes that made it."""
    operator, model = catalog.lookup(op), Model.of(locals())
    call = operator.bind(inputs, attrs)
    return judge_alone(operator, call.with_inputs(*map(on_host, call.inputs)), fetch(actual), model)

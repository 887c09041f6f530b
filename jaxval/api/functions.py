"""`check_function`"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxval.api.checking import run_to_report
from jaxval.api.faithfulness import verified
from jaxval.bounds.model import Model
from jaxval.core.case import FINITE, JIT
from jaxval.core.errors import choose, require
from jaxval.core.handovers import CONTIGUOUS
from jaxval.frontends.arguments import Leaf
from jaxval.frontends.calling import ROOT, FlatKernel
from jaxval.frontends.holdings import Holdings
from jaxval.frontends.pairing import counterparts
from jaxval.frontends.reading import Reading
from jaxval.frontends.spec import Spec
from jaxval.report.report import Report
from jaxval.runner.known import KnownSource
from jaxval.runner.settings import (
    DEFAULT_TIMEOUT,
    Settings,
    listed,
    parse_shapes,
    settings_from_arguments,
)
from jaxval.targets.libraries import needs_a_gpu
from jaxval.targets.naming import Kernel, kernel_address

_OPT_INS = ("nonfinite", "overflow", JIT)


def check_function(
    kernel: Kernel,
    spec: Callable[..., object],
    *inputs: object,
    kwargs: Mapping[str, object] | None = None,
    gradients: bool = False,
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
    known: KnownSource = None,
    cache: bool = True,
    isolate: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
) -> Report:
    """Judges `kernel` against `spec`, whose dtypes say what may be rounded.

    Args:
        spec: a plain function in JAX or PyTorch, or a `torch.nn.Module`.
        inputs: pytrees of `jax.ShapeDtypeStruct`s or `jaxval.Input`s, which jaxval fills, and of
            arrays and plain Python values, which are used as they are.
        kwargs: more inputs, which the kernel and the spec get by keyword.
        gradients: also judges the kernel's VJP, for every float input and parameter.
        opt_in: "nonfinite" adds inputs with NaN and infinities, "overflow" adds inputs near
            overflow, and "jit" compiles the kernel.
        shapes: the sizes to try for named dimensions, each with a shape for each array.

    The other options are those of `jaxval.check`.
    """
    require(callable(kernel), f"kernel must be callable, got {type(kernel).__name__}")
    return run_to_report(function_settings(kernel, spec, inputs, locals()), isolate)


def function_settings(
    kernel: Kernel,
    spec: Callable[..., object],
    inputs: Sequence[object],
    options: Mapping[str, Any],
    refilled: Collection[int] = (),
) -> Settings:
    """What `check_function` runs.

    Args:
        options: all the keywords of `check_function`.
        refilled: the positions, among the arrays, of given ones that get every fill as well.
    """
    require(callable(spec), f"spec must be callable, got {type(spec).__name__}")
    opted = [choose("opt_in", name, _OPT_INS) for name in listed(options["opt_in"])]
    assumed, keywords = listed(options["assume"]), options["kwargs"] or {}
    require(isinstance(keywords, Mapping), f"kwargs must be a dict, got {type(keywords).__name__}")
    is_contradictory = FINITE in assumed and "nonfinite" in opted
    require(not is_contradictory, "assume='finite' rules out opt_in='nonfinite'")
    extras = [name for name in opted if name != JIT]
    reading = Reading(
        function=spec,
        arguments=(*inputs, *keywords.values()),
        keywords=tuple(keywords),
        refilled=refilled,
        gradients=options["gradients"],
        kernel=kernel,
        arrays=options["arrays"],
        device=options["device"],
        keeps_views=CONTIGUOUS not in assumed,
        model=Model.of(options),
        suite=choose("suite", options["suite"], ("quick", "full")),
        extras=[*extras, "subnormal"] if options["subnormals"] == "keep" else extras,
    )
    count = len(reading.leaves)
    for entry in parse_shapes(options["shapes"]):
        require(len(entry) == count, f"shapes has {entry}, but there are {count} arrays")
    traced, arrays = reading.spec()
    operator, holdings = traced.record(), Holdings(kernel, *traced.convention.leaves)
    if traced.front.library == "PyTorch":
        operator = verified(traced, operator, options["seed"], options["device"] != "cpu")
    is_on_cpu = arrays == "torch" and _is_for_the_cpu(kernel, holdings, reading, traced)
    decided = {
        "arrays": arrays,
        "device": options["device"] or ("cpu" if is_on_cpu else None),
        "opt_in": [JIT] if JIT in opted else [],  # the spec has taken the others, which are fills
    }
    return settings_from_arguments(
        [operator],
        _adapted(kernel, holdings, traced, bool(options.get("isolate"))),
        {**options, **decided},
        address=kernel_address(kernel),
        left_out=tuple(_left_out(reading.leaves, traced)),
    )


def _is_for_the_cpu(kernel: object, holdings: Holdings, reading: Reading, spec: Spec) -> bool:
    """Whether all that a PyTorch kernel would meet lies there. A JAX spec's arrays say nothing."""
    given = reading.given_device
    is_telling = given != "cpu" or spec.front.library == "PyTorch"
    return {holdings.device, given if is_telling else None} - {None} == {"cpu"} and not needs_a_gpu(
        kernel
    )


def _left_out(leaves: list[Leaf], spec: Spec) -> Iterator[str]:
    pairs = zip(leaves, spec.inputs)
    if any(str(x.dtype).endswith("float64") and y.dtype != np.float64 for x, y in pairs):
        yield "float64, as such arrays are narrowed to float32 unless jax_enable_x64 is on"


def _adapted(kernel: Kernel, holdings: Holdings, spec: Spec, travels: bool) -> Kernel:
    """A kernel from arrays to one array needs no adapter, so a reproducer can copy its source."""
    convention = spec.kernel_convention
    if convention.parameters:
        paired = counterparts(spec.front.holdings.parameters, holdings.tensors)
        convention = replace(convention, parameters=paired)
    is_plain = convention.is_flat and convention.outputs == (ROOT,)
    if is_plain and not (travels and holdings.tensors):
        return kernel
    return FlatKernel(kernel, convention, len(spec.first.outputs))

"""`sweep`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxval.cases.generate import make_call
from jaxval.catalog import Operator
from jaxval.core.attributes import AttrValue, parse_qinfo
from jaxval.core.call import Call
from jaxval.core.case import FITTED, Case, Fill
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import JsonObject
from jaxval.core.errors import require
from jaxval.core.grounds import Grounds
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, PASS, Result
from jaxval.runner.pool import Pool
from jaxval.runner.process import Crash
from jaxval.runner.session import Session
from jaxval.runner.settings import Settings, settings_from_arguments
from jaxval.sweeps.domain import Domain, is_elementwise, on_values
from jaxval.sweeps.passes import KernelFailed, Pass
from jaxval.sweeps.result import Sweep
from jaxval.targets.direct import Target
from jaxval.targets.naming import Kernel, kernel_name
from jaxval.verdict.judge import judge
from jaxval.verdict.outcomes import from_exception

Progress = Callable[[int, int], None]
# A few values are repeated up to this length, so that they take a kernel's vector path.
_SHORTEST_VECTOR = 256
_ORDINARY_FLOATS = (-8, 8)


def sweep(
    op: str | Operator,
    kernel: Kernel | str | None = None,
    *,
    dtype: object,
    arrays: str | None = None,
    stride: int = 1,
    device: str | None = None,
    subnormals: str = "any",
    qinfo: QuantInfo | None = None,
    seed: int = 0,
    screen: bool = True,
    progress: Progress | None = None,
    isolate: bool = False,
    **pins: AttrValue,
) -> Sweep:
    """Runs `kernel`, or `jaxval.ops.<op>`, on every value of `dtype` and judges each output.

    Args:
        stride: tries one bit pattern in so many, and the special values.
        qinfo: of a quantized input. By default, each that the operator's fills use.
        screen: False has NumPy judge every input of a 32-bit dtype, which is far slower.
        progress: is called with the number of inputs done, and their total.
        isolate: runs in a worker process, where a crash is an `error`.
        pins: the operator's attributes, where they are not to have their defaults.
    """
    settings = settings_from_arguments([op], kernel, locals() | {"dtypes": [dtype]}, pins=pins)
    require(not isolate or progress is None, "progress cannot be followed from another process")
    return Sweeper(stride, qinfo, screen, partial(nullcontext, progress)).run(settings, isolate)


class Sweeper(NamedTuple):
    stride: int
    qinfo: QuantInfo | None
    screen: bool
    watch: Callable[[], AbstractContextManager[Progress | None]]
    """Opens the display of progress, in the process that does the work."""

    def run(self, settings: Settings, isolate: bool) -> Sweep:
        """In a worker if `isolate`, so that a kernel that ends its process is an error."""
        if not isolate:
            return self._in_session(Session(settings))
        pool = Pool(replace(settings, timeout=math.inf))
        try:
            environment = pool.description().environment
            return pool.with_session(self._in_session)
        except Crash as crash:
            result = self._blank(settings, environment)
            result.stop(Result(result.op, result.op, result.dtype, ERROR, detail=str(crash)))
            return result
        finally:
            pool.close()

    def _in_session(self, session: Session) -> Sweep:
        settings, stride = session.settings, self.stride
        result = self._blank(settings, session.environment)
        name, dtype, patterns = result.op, result.dtype, Domain(result.dtype).size
        require(
            isinstance(stride, int | np.integer) and 1 <= stride < patterns,
            f"stride must be an integer from 1 to {patterns - 1} for {dtype}, got {stride!r}",
        )
        domain, target = Domain(dtype, int(stride)), session.target(name)
        templates = _templates(settings, target, self.qinfo)
        result.quantizations = len(templates) if domain.element.is_quantized else 0
        result.grounds = Grounds(due=len(templates))
        passes = [Pass(target, each, domain, settings.model, settings.seed) for each in templates]
        blank = Result(name, name, dtype, ERROR, ordinary=True)
        session.health.require()
        try:
            with self.watch() as progress:
                _try_special_values(passes[0], result)
                for each in passes:
                    for tally in each.tallies(self.screen):
                        result.tally.merge(tally)
                        if progress:
                            progress(result.tried, domain.size * len(passes))
                    result.grounds.add(_on_ordinary_inputs(each, blank))
        except KernelFailed as failure:
            result.stop(from_exception(blank, failure.__cause__ or failure))
        if (result.failures or result.grounds.failed) and result.status != ERROR:
            result.status = FAIL
            result.grounds.add(replace(blank, status=FAIL))
        elif result.status == PASS and not result.ok:
            result.status = INCONCLUSIVE
        return result

    def _blank(self, settings: Settings, environment: JsonObject) -> Sweep:
        (dtype,), (name,), device = settings.dtypes, settings.operators(), environment["device"]
        kernel = "jaxval.ops" if settings.kernel is None else kernel_name(settings.kernel)
        return Sweep(name, dtype, kernel, f"{device['name']} ({device['platform']})", self.stride)


def _on_ordinary_inputs(each: Pass, blank: Result) -> Result:
    """Shows whether the bound is narrow enough for the sweep to have meant anything."""
    element = each.domain.element
    low, high = _ORDINARY_FLOATS if element.is_float else (element.lowest, element.highest)
    values = np.linspace(low, high, _SHORTEST_VECTOR).astype(element.storage)
    call = on_values(each.template, values)
    return judge(blank, each.target.operator, call, each.outputs(values), each.model)


def _try_special_values(first: Pass, result: Sweep) -> None:
    values = first.domain.special_values()
    outputs = first.outputs(np.resize(values, _SHORTEST_VECTOR))[: len(values)]
    measured = first.measured(values, outputs)
    result.special_values = list(map(measured.point, range(len(values))))
    result.tally.note(measured)


def _templates(settings: Settings, target: Target, qinfo: QuantInfo | None) -> list[Call]:
    """Calls that hold the attributes, and for codes the quantizations, to sweep under."""
    operator, (dtype,) = target.operator, settings.dtypes
    refusal = f"{operator.name} is not an elementwise operator of one input, so it has no sweep"
    require(all(map(operator.is_optional, range(1, len(operator.input_parameters)))), refusal)
    (scope,) = settings.scopes(operator)
    attrs = operator.defaults | scope.fixed(operator, target.interface)
    for name in operator.attribute_names:
        require(name in attrs, f"{operator.name} has no default for {name}: pin it, as {name}=...")
    element = element_type(dtype)
    require(qinfo is None or element.is_quantized, f"qinfo is for quantized dtypes, not {dtype}")
    zeros = np.zeros(_SHORTEST_VECTOR, element.storage)
    x: HostTensor = zeros
    if element.is_quantized:
        x = QArray(zeros, parse_qinfo("qinfo", qinfo or QuantInfo(1.0)))
    template = Call((x,), attrs)
    require(is_elementwise(operator, template), refusal)
    if qinfo or not element.is_quantized:
        return [template]
    if "out_qinfo" in target.interface.attributes and not attrs.get("out_qinfo"):
        attrs = attrs | {"out_qinfo": FITTED}
    program = scope.program(operator, target.interface, dtype, template.shapes, attrs)
    fills = operator.fills(dtype, attrs)
    return [make_call(operator, Case(program, Fill(name), settings.seed)) for name in fills]

"""Runs cases in this process: makes the inputs, calls the kernel, judges the output."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from jaxval.cases.generate import make_call
from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Case, Program
from jaxval.core.result import ERROR, Result
from jaxval.report.diagnosis import agreed_causes
from jaxval.runner.matching import Matcher
from jaxval.runner.plan import Batch
from jaxval.runner.settings import Settings
from jaxval.runner.trial import KERNEL_ERRORS, Leads, Trial
from jaxval.targets import configuration
from jaxval.targets.cache import compile_cache
from jaxval.targets.device import describe_environment, find_device
from jaxval.targets.direct import Target
from jaxval.targets.interface import Interface, inspect_kernel, own_interface
from jaxval.targets.naming import Kernel, load_kernel
from jaxval.targets.runtimes import load_runtime


@dataclass
class Prepared:
    """The calls of a batch, and the outputs of those that ran in a pack."""

    calls: dict[Case, Call]
    packed: dict[Case, Any] = field(default_factory=dict)


def kernel_interfaces(settings: Settings) -> dict[str, Interface]:
    """What the kernel takes, for each operator. It touches no device."""
    operators = settings.operators()
    return {
        name: own_interface(operators[name])
        if kernel is None
        else inspect_kernel(kernel, operators[name], settings.arrays)
        for name, kernel in _kernels(settings).items()
    }


def _kernels(settings: Settings) -> dict[str, Kernel | None]:
    named = {op: settings.kernel_for(op) for op in settings.operators()}
    return {op: load_kernel(each) if isinstance(each, str) else each for op, each in named.items()}


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.operators = settings.operators()
        self._kernels = _kernels(settings)
        self.interfaces = kernel_interfaces(settings)
        self.device = find_device(settings.device, next(iter(self.interfaces.values())).arrays)
        packages = load_runtime(settings.target).packages if settings.target else ()
        self.environment: dict[str, Any] = describe_environment(self.device, packages) | {
            "arrays": self.device.library
        }

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """What the kernel is called under, even long after the session was opened."""
        with contextlib.ExitStack() as stack:
            if self.device.library == "jax":
                stack.enter_context(compile_cache(self.settings.cache))
            switches = configuration.among(self.environment["flags"])
            stack.enter_context(configuration.adopted(switches))
            yield

    def target(self, op: str) -> Target:
        operator, kernel = self.operators[op], self._kernels[op]
        kernel = operator.kernel() if kernel is None else kernel
        return Target(operator, kernel, self.interfaces[op], self.device)

    def trial(self, program: Program, leads: Leads | None = None) -> Trial:
        return Trial(self.settings, self.target(program.op), program, leads or Leads())

    def results(self, batches: Iterable[Batch], threads: int = 1) -> Iterator[Result]:
        """Judges each batch while `threads` compile the packs that follow it."""
        matcher = Matcher()
        with self.surroundings(), ThreadPoolExecutor(threads) as pool:
            started = ((batch, self._starting(batch, pool)) for batch in batches)
            queue = list(itertools.islice(started, threads))
            while queue:
                batch, prepared = queue.pop(0)
                queue += itertools.islice(started, 1)
                yield from self.judged(batch, prepared(), matcher=matcher)

    def _starting(self, batch: Batch, pool: ThreadPoolExecutor) -> Callable[[], Prepared]:
        return (
            pool.submit(self.prepare, batch).result if self.packs(batch) else lambda: Prepared({})
        )

    def packs(self, batch: Batch) -> bool:
        first = batch[0].program
        return (
            self.settings.pack and first.mode not in (CALL, IN_PLACE) and first != batch[-1].program
        )

    def prepare(self, batch: Batch) -> Prepared:
        """Runs the programs of `batch` as one pack, once for each round of fills."""
        from jaxval.targets.compiled import Pack

        target = self.target(batch[0].program.op)
        prepared = Prepared({case: make_call(target.operator, case) for case in batch})
        series = _by_program(batch)
        # Whatever goes wrong in a pack shows again, and is recorded, when its cases run alone.
        with contextlib.suppress(*KERNEL_ERRORS):
            pack = Pack(
                target, list(series), [prepared.calls[cases[0]] for cases in series.values()]
            )
            for index in range(max(map(len, series.values()))):
                chosen = [cases[min(index, len(cases) - 1)] for cases in series.values()]
                prepared.packed.update(zip(chosen, pack([prepared.calls[case] for case in chosen])))
        return prepared

    def judged(
        self,
        batch: Batch,
        prepared: Prepared,
        starting: Callable[[int], None] = lambda index: None,
        matcher: Matcher | None = None,
    ) -> Iterator[Result]:
        """The results in order. `starting` is told the index of each case as it is taken up."""
        indices, matcher, leads = itertools.count(), matcher or Matcher(), Leads()
        for program, cases in _by_program(batch).items():
            trial, held = self.trial(program, leads), []
            for case in cases:
                starting(next(indices))
                call = prepared.calls.get(case) or make_call(trial.operator, case)
                held.append(trial.result(case, call, prepared.packed.get(case), matcher))
                if held[-1].status == ERROR:  # the caller may have to stop here
                    yield from agreed_causes(held)
                    held = []
            yield from agreed_causes(held)


def _by_program(batch: Batch) -> dict[Program, list[Case]]:
    return {
        program: list(cases) for program, cases in itertools.groupby(batch, lambda c: c.program)
    }

"""Runs cases in this process: makes the inputs, calls the kernel, judges the output."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

from jaxval.cases.generate import make_call
from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Case, Program
from jaxval.core.dtypes import element_type
from jaxval.core.errors import KERNEL_ERRORS
from jaxval.core.progress import listening
from jaxval.core.result import Result
from jaxval.runner.caller import Caller, Turn
from jaxval.runner.health import Health
from jaxval.runner.pace import Pace
from jaxval.runner.plan import Batch
from jaxval.runner.settings import Settings
from jaxval.runner.trial import Trial
from jaxval.targets import configuration
from jaxval.targets.cache import compile_cache
from jaxval.targets.device import describe_environment, find_device
from jaxval.targets.direct import Target, forget_compiled, own_kernel
from jaxval.targets.interface import Interface, inspect_kernel, own_interface
from jaxval.targets.naming import Kernel, load_kernel
from jaxval.targets.runtimes import PACKAGES
from jaxval.targets.screeners import screeners_for
from jaxval.verdict.agreement import reconciled
from jaxval.verdict.diagnosis import Leads
from jaxval.verdict.matching import Matcher

Packed = dict[Case, tuple[Call, object]]
"""The call of each case that has run in a pack, and its output."""
Announcer = Callable[[int], None]
"""Is told the index of each case as it is taken up."""
_PROGRAM = attrgetter("program")


def kernel_interfaces(settings: Settings) -> dict[str, Interface]:
    """What the kernel takes, for each operator. It touches no device."""
    interfaces = {}
    for name, operator in settings.operators().items():
        if (kernel := _loaded(settings.kernel_for(name))) is None:
            interfaces[name] = own_interface(operator)
        else:
            interfaces[name] = inspect_kernel(kernel, operator, settings.arrays)
    return interfaces


def _loaded(kernel: Kernel | str | None) -> Kernel | None:
    return load_kernel(kernel) if isinstance(kernel, str) else kernel


class Session:
    """A kernel that has been loaded, on a device that has been found."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.kernel_turn: Turn = contextlib.nullcontext
        self.operators = settings.operators()
        self._kernels = {name: _loaded(settings.kernel_for(name)) for name in self.operators}
        self.interfaces = kernel_interfaces(settings)
        self.device = find_device(settings.device, next(iter(self.interfaces.values())).arrays)
        screener = screeners_for(self.device.platform, self.device.library)
        self.operators = {name: x.screened_by(screener) for name, x in self.operators.items()}
        self.health = Health(self.device)
        if self.device.library == "torch":
            forget_compiled()
        packages = PACKAGES[settings.target] if settings.target else ()
        self.environment = describe_environment(self.device, packages)
        self.environment["arrays"] = self.device.library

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
        kernel = own_kernel(operator) if kernel is None else kernel
        return Target(operator, kernel, self.interfaces[op], self.device)

    def trial(self, program: Program, leads: Leads, matcher: Matcher | None = None) -> Trial:
        settings, target = self.settings, self.target(program.op)
        is_users = not (target.interface.own or settings.target)
        is_unasked = is_users and not settings.dtypes and element_type(program.dtype).is_quantized
        caller = Caller(target, program, self.health, self.kernel_turn)
        model = settings.model_for(program.op, program.dtype)
        return Trial(caller, model, leads, matcher, has_unasked_codes=is_unasked)

    def results(self, batches: Iterable[Batch], threads: int = 1) -> Iterator[Result]:
        """Judges each batch while `threads` compile the packs that follow it."""
        matcher = Matcher()
        self.health.require()
        with self.surroundings(), ThreadPoolExecutor(threads) as pool:
            # Another thread would not have a switch that this one holds in a `with` block.
            others = pool if threads > 1 and not configuration.current() else None

            def start(batch: Batch) -> Callable[[], Packed]:
                run = functools.partial(self.packed, batch)
                return others.submit(run).result if others else run

            started = ((batch, start(batch)) for batch in batches)
            queue = list(itertools.islice(started, threads))
            while queue and not self.health.is_lost:
                batch, finish = queue.pop(0)
                queue += itertools.islice(started, 1)
                packed = finish()
                if self.health.is_lost:  # a pack did it, so no one case can be blamed
                    self.health.require()
                yield from self.judged(batch, packed, matcher)

    def packed(self, batch: Batch) -> Packed:
        """If the programs of `batch` can be compiled as one, runs that for each round of fills."""
        first, last = batch[0].program, batch[-1].program
        if not self.settings.pack or first.mode in (CALL, IN_PLACE) or first == last:
            return {}
        from jaxval.targets.compiled import Pack  # it loads JAX

        target, packed = self.target(first.op), Packed()
        calls = {case: make_call(target.operator, case) for case in batch}
        series = {program: list(cases) for program, cases in itertools.groupby(batch, _PROGRAM)}
        try:
            pack = Pack(target, list(series), [calls[cases[0]] for cases in series.values()])
            for index in range(max(map(len, series.values()))):
                chosen = [cases[min(index, len(cases) - 1)] for cases in series.values()]
                inputs = [calls[case] for case in chosen]
                packed.update(zip(chosen, zip(inputs, pack(inputs))))
        except KERNEL_ERRORS as error:
            # It shows again, and is recorded, when the cases run alone.
            self.health.has_raised(error, f"the pack that starts with {first.id}")
        return packed

    def judged(
        self, batch: Batch, packed: Packed, matcher: Matcher, starting: Announcer | None = None
    ) -> Iterator[Result]:
        """The results in order, up to a case that leaves the process unusable."""
        indices, leads = itertools.count(), Leads()
        for program, group in itertools.groupby(batch, _PROGRAM):
            # Our own operators are not matched, since they are told which arithmetic to follow.
            trial = self.trial(program, leads, None if self.interfaces[program.op].own else matcher)
            results, cases = [], list(group)
            pace = Pace(program, len(cases))
            for case in cases:
                pace.next_case()
                if starting:
                    starting(next(indices))
                call, output = packed.get(case) or (make_call(trial.operator, case), None)
                with listening(pace.blocks_done):
                    results.append(trial.result(case, call, output))
                if self.health.was_lost_before:
                    self.health.require()
                if self.health.is_lost:
                    self.health.last_case = case.id
                    yield from reconciled(results, trial.operator)
                    return
            yield from reconciled(results, trial.operator)

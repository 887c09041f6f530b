"""Runs cases in this process: makes the inputs, calls the kernel, judges the output."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from jaxval.cases.generate import make_call
from jaxval.core.call import Call
from jaxval.core.case import CALL, IN_PLACE, Case, Program
from jaxval.core.dtypes import QUANTIZED
from jaxval.core.errors import Violation
from jaxval.core.result import ERROR, UNSUPPORTED, Result
from jaxval.report.diagnosis import Evidence, agreed_causes
from jaxval.runner.examine import Arrays
from jaxval.runner.judge import checked_arrays, from_exception, judge, pending
from jaxval.runner.matching import Matcher
from jaxval.runner.plan import Batch
from jaxval.runner.settings import Settings
from jaxval.targets.cache import compile_cache
from jaxval.targets.device import describe_environment, find_device
from jaxval.targets.direct import Target, call_directly
from jaxval.targets.interface import Interface, Kernel, inspect_kernel, load_kernel, own_interface
from jaxval.targets.runtimes import load_runtime

Run = Callable[[Call], Any]
KERNEL_ERRORS = (Exception, SystemExit)
# After so many elements' worth of open searches, a program's failures try known causes only.
_SEARCH_ELEMENTS, _SEARCHES = 20_000, 3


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

    def environment(self) -> dict[str, Any]:
        target = self.settings.target
        packages = load_runtime(target).packages if target else ()
        return describe_environment(self.device, packages) | {"arrays": self.device.library}

    def caching(self) -> contextlib.AbstractContextManager[None]:
        uses_jax = self.device.library == "jax"
        return compile_cache(self.settings.cache) if uses_jax else contextlib.nullcontext()

    def target(self, op: str) -> Target:
        operator, kernel = self.operators[op], self._kernels[op]
        kernel = operator.kernel() if kernel is None else kernel
        return Target(operator, kernel, self.interfaces[op], self.device)

    def results(self, batches: Iterable[Batch], threads: int = 1) -> Iterator[Result]:
        """Judges each batch while `threads` compile the packs that follow it."""
        with self.caching(), ThreadPoolExecutor(threads) as pool:
            started = ((batch, self._starting(batch, pool)) for batch in batches)
            queue = list(itertools.islice(started, threads))
            while queue:
                batch, prepared = queue.pop(0)
                queue += itertools.islice(started, 1)
                yield from self.judged(batch, prepared())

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
        self, batch: Batch, prepared: Prepared, starting: Callable[[int], None] = lambda index: None
    ) -> Iterator[Result]:
        """The results in order. `starting` is told the index of each case as it is taken up."""
        indices = itertools.count()
        for program, cases in _by_program(batch).items():
            trial, held = Trial(self, program), []
            for case in cases:
                starting(next(indices))
                held.append(trial.result(case, prepared))
                if held[-1].status == ERROR:  # the caller may have to stop here
                    yield from agreed_causes(held)
                    held = []
            yield from agreed_causes(held)


class Trial:
    """One program on its own. It is compiled when first needed, and then only once."""

    def __init__(self, session: Session, program: Program) -> None:
        self._settings, self._program = session.settings, program
        self._target = session.target(program.op)
        self.operator = self._target.operator
        self._compiled: Run | BaseException | None = None
        self._causes: set[str] = set()
        self._searches = 0

    def result(self, case: Case, prepared: Prepared) -> Result:
        """The verdict on its output in the pack. Without one, or if that fails, it runs alone."""
        call = prepared.calls.get(case) or make_call(self.operator, case)
        blank = pending(self.operator, case)
        if case not in prepared.packed:
            return self.attempt(blank, call)[0]
        in_pack = judge(blank, self.operator, call, prepared.packed[case], self._settings.model)
        if not in_pack.failed:
            return in_pack
        alone = self.attempt(blank, call)[0]
        differs = in_pack.digest != alone.digest or not alone.failed
        summary = str(in_pack.mismatch or in_pack.detail).replace("\n", "; ")
        note = f"in a pack: {in_pack.status}{f' ({summary})' * differs}; alone: {alone.status}"
        return replace(alone, notes=(*alone.notes, note))

    def attempt(self, blank: Result, call: Call, diagnose: bool = True) -> tuple[Result, Any]:
        """The result of `call`, and the output if there is one."""
        try:
            output = self._run(call)
        except KERNEL_ERRORS as error:
            return self._from_exception(blank, error), None
        result = judge(blank, self.operator, call, output, self._settings.model)
        if result.mismatch and diagnose:
            result = replace(result, cause=self._cause(call, output, result.mismatch.wrong))
        return result, output

    def confirmed(self, blank: Result, call: Call, packed: Any) -> tuple[Result, Any]:
        """The same for an output that came from a pack. If that fails, the call is run alone."""
        in_pack = judge(blank, self.operator, call, packed, self._settings.model)
        if not in_pack.failed:
            return in_pack, packed
        alone, output = self.attempt(blank, call)
        summary = str(in_pack.mismatch or in_pack.detail).replace("\n", "; ")
        note = f"in a pack: {in_pack.status} ({summary}); alone: {alone.status}"
        return replace(alone, notes=(*alone.notes, note)), output

    def _run(self, call: Call) -> Any:
        mode = self._program.mode
        if mode == CALL or self._target.device.library != "jax":
            return call_directly(self._target, call, mode == IN_PLACE)
        if self._compiled is None:
            from jaxval.targets.compiled import compile_alone

            try:
                self._compiled = compile_alone(self._target, self._program, call)
            except KERNEL_ERRORS as error:
                self._compiled = error
        if isinstance(self._compiled, BaseException):
            raise self._compiled
        return self._compiled(call)

    def _from_exception(self, blank: Result, error: BaseException) -> Result:
        result = from_exception(blank, error)
        # Nobody asked for quantized dtypes, and this kernel has never heard of a QArray.
        is_unasked = blank.dtype in QUANTIZED and not self._settings.dtypes
        if (
            result.status == ERROR
            and is_unasked
            and "QArray" in str(error)
            and not self._target.interface.own
        ):
            return replace(blank, status=UNSUPPORTED, detail="the kernel does not take a QArray")
        return result

    def _cause(self, call: Call, output: Any, wrong: int) -> str:
        specs = self.operator.output_specs(call)

        def rerun(other: Call) -> Arrays | None:
            try:
                return checked_arrays(self._run(other), specs)
            except (*KERNEL_ERRORS, Violation):
                return None

        # A kernel may hand back the same buffer on every call.
        outputs = tuple(array.copy() for array in checked_arrays(output, specs))
        evidence = Evidence(self.operator, call, outputs, self._settings.model, wrong, rerun)
        cause = evidence.cause(frozenset(self._causes))
        if not cause and self._searches < _SEARCHES:
            self._searches += 1 if call.elements < _SEARCH_ELEMENTS else _SEARCHES
            cause = evidence.cause()
        self._causes.add(cause)
        return cause


def _by_program(batch: Batch) -> dict[Program, list[Case]]:
    return {
        program: list(cases) for program, cases in itertools.groupby(batch, lambda c: c.program)
    }

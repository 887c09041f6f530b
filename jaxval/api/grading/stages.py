"""What `run.py` asks of its worker, in this order. These run in the worker.

The kernel's code runs only within a `kernel_turn`, which is how a fault is told from the spec's.
"""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib import import_module

from jaxval.api.grading.classes import built, import_libraries, imported, load_spec, needs_building
from jaxval.api.grading.task import GET_INPUTS, Task
from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import JsonObject
from jaxval.core.errors import KERNEL_ERRORS, require
from jaxval.core.privacy import public
from jaxval.core.result import Result
from jaxval.runner.plan import Batch, Plan
from jaxval.runner.run import LocalRun
from jaxval.runner.session import kernel_interfaces
from jaxval.runner.settings import Settings
from jaxval.runner.sources import source_digest
from jaxval.runner.worker import announce_case, kernel_turn
from jaxval.targets.importing import MissingModule, attempt_to
from jaxval.targets.naming import load_kernel, split_name, with_member
from jaxval.verdict.matching import Matcher


class _WatchedRun(LocalRun):
    """Tells the parent of each case, and of each call of the kernel."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._session.kernel_turn = functools.partial(kernel_turn, settings.timeout, *KERNEL_ERRORS)

    @property
    def is_usable(self) -> bool:
        return not self._session.health.is_lost

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        with self._session.surroundings():
            for batch in batches:
                yield from self._session.judged(batch, {}, Matcher(), announce_case)


class Stages:
    def __init__(self, task: Task) -> None:
        self._task, self._device = task, task.options["device"]
        self._is_built = False

    def import_spec(self) -> None:
        task = self._task
        # Nothing tells whose part of a shared file has failed. A machine wrote the kernel's.
        with self._loading() if task.is_one_file else contextlib.nullcontext():
            self._problem = imported(task.sources[0])

    def build_spec(self) -> None:
        from jaxval.api.grading.arguments import arguments_of  # it loads JAX

        self._spec = self._kernel = load_spec(self._task.spec_name, self._problem, self._device)
        self._arguments = arguments_of(self._task, self._problem)

    def import_kernel(self) -> None:
        with self._loading():
            imported(self._task.sources[1])

    def build_kernel(self) -> None:
        name = self._task.kernel_name
        found = load_kernel(name)
        require(callable(found), f"{name} must be callable, got {type(found).__name__}")
        self._is_built = needs_building(found)
        with self._loading(), attempt_to(f"build {name}"):
            self._kernel = built(found, self._problem, self._device, like=self._spec)

    def open(self) -> tuple[JsonObject, Plan]:
        """The header of the run, and its cases. Before `build_kernel`, the spec is the kernel."""
        from jaxval.api.functions import function_settings  # it loads JAX

        task, (positional, keywords, refilled) = self._task, self._arguments
        options = {**task.options, "kwargs": keywords}
        settings = function_settings(self._kernel, self._spec, positional, options, refilled)
        # A reproducer would call a class that it has imported by name, and not build it.
        address = None if self._is_built else task.kernel_name
        settings = replace(settings, address=address, shard=task.shard, pack=False)
        with self._loading():
            kernel_interfaces(settings)  # refuses a kernel that takes other arguments
        self._run = _WatchedRun(settings)
        header = self._run.header
        header["settings"] |= {"kernel": public(task.kernel_name), "spec": public(task.spec_name)}
        return header, self._run.plan

    def source(self) -> str:
        """A checksum of the code and the arguments, which `--resume` compares."""
        task = self._task
        names = [task.kernel_name, task.spec_name]
        names += [with_member(task.inputs, GET_INPUTS)] if isinstance(task.inputs, str) else []
        given = zlib.crc32(pickle.dumps((task.inputs, task.options["gradients"])))
        modules, *members = zip(*map(split_name, names))
        return source_digest(modules, repr([members, given]))

    def results(self, batch: Batch) -> tuple[list[Result], bool]:
        """They stop short if the process is no longer usable, which is told too."""
        return list(self._run.results([batch])), self._run.is_usable

    def saved(self, failure: Result, is_shrunk: bool) -> tuple[SavedCase, bool]:
        saved = self._run.shrunk(failure) if is_shrunk else self._run.unshrunk(failure)
        name, spec = self._task.kernel_name, self._task.spec_name if self._is_built else None
        return replace(saved, kernel=name, address=name, spec_address=spec), self._run.is_usable

    def _loading(self) -> contextlib.AbstractContextManager[None]:
        return kernel_turn(self._task.loading_seconds, MissingModule)


_stages: Stages


def start(task: Task) -> None:
    global _stages
    import_module("jaxval.api.functions")  # now, so that no later stage is charged with the time
    import_libraries(task)
    _stages = Stages(task)


def perform[T](stage: Callable[..., T], *args: object) -> T:
    """Calls a method of `Stages`."""
    return stage(_stages, *args)

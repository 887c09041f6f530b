"""One run, in this process or in workers, behind one interface."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import psutil

from jaxval.cases.saved import SavedCase
from jaxval.core.result import Result
from jaxval.runner import investigate
from jaxval.runner.known import excused
from jaxval.runner.plan import Batch, Plan, make_plan
from jaxval.runner.pool import Crash, Pool
from jaxval.runner.session import Session, kernel_interfaces
from jaxval.runner.settings import Settings
from jaxval.targets.cache import cache_limit, prune_cache
from jaxval.targets.interface import Interface

_MOST_WORKERS = 16
_BYTES_PER_WORKER = 2**30


class Run:
    """Lists the cases and finds the device. Use it as a context manager."""

    plan: Plan
    environment: dict[str, Any]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        cache_limit()

    @property
    def header(self) -> dict[str, Any]:
        """What `run.json` says of this run."""
        settings = self.settings
        return self.environment | {
            "seed": settings.seed,
            "cases": self.plan.size,
            "settings": settings.to_json(),
        }

    def results(self, batches: Iterable[Batch] | None = None) -> Iterator[Result]:
        """The results of the whole plan, or of some `batches`, in no set order."""
        for result in self._results(self.plan.batches() if batches is None else batches):
            yield excused(result, self.settings.known)

    def close(self) -> None:
        if self.settings.cache and self.environment["arrays"] == "jax":
            prune_cache()

    def shrunk(self, failure: Result) -> SavedCase:
        raise NotImplementedError

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalRun(Run):
    def __init__(self, settings: Settings, plan: Plan | None = None) -> None:
        super().__init__(settings)
        self._session = Session(settings)
        self.plan = plan or make_plan(settings, self._session.interfaces)
        self.environment = self._session.environment()

    def shrunk(self, failure: Result) -> SavedCase:
        return investigate.shrunk(self._session, failure)

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        # Threads slow down whatever autotunes on a GPU.
        is_parallel = self._session.device.platform == "cpu" and self.settings.kernel is None
        return self._session.results(batches, usable_cores() if is_parallel else 1)


class IsolatedRun(Run):
    def __init__(self, settings: Settings, plan: Plan | None = None) -> None:
        super().__init__(settings)
        self._pool = Pool(settings)
        try:
            self._pool.grow(1)
            self.plan = plan or make_plan(settings, self._interfaces())
            self._pool.grow(min(settings.workers or _default_workers(), len(self.plan.groups)))
            self.environment = self._pool.description()[1]
        except BaseException:
            self._pool.close()
            raise

    def shrunk(self, failure: Result) -> SavedCase:
        if failure.reason not in ("crash", "timeout"):
            try:
                return self._pool.with_session(investigate.shrunk, failure)
            except Crash:
                pass
        return investigate.unshrunk(self.settings, failure, self.environment["arrays"])

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        return self._pool.results(batches)

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _interfaces(self) -> dict[str, Interface]:
        if self.settings.kernel is None:
            return kernel_interfaces(self.settings)
        # A user's module is imported only where it is free to crash.
        return self._pool.description()[0]


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def _default_workers() -> int:
    fitting = psutil.virtual_memory().available // _BYTES_PER_WORKER
    return max(min(usable_cores(), fitting, _MOST_WORKERS), 1)

"""One run, in this process or in workers, behind one interface."""

from collections.abc import Iterable, Iterator
from typing import Self

from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import JsonObject
from jaxval.core.result import Result
from jaxval.runner import saved_cases
from jaxval.runner.health import ADVICE
from jaxval.runner.known import KnownIndex
from jaxval.runner.machine import default_workers, gpus_to_share, has_idle_gpu, usable_cores
from jaxval.runner.plan import Batch, Plan, left_out, make_plan
from jaxval.runner.pool import Pool
from jaxval.runner.process import DEATHS, Crash
from jaxval.runner.session import Session, kernel_interfaces
from jaxval.runner.settings import Settings
from jaxval.targets.cache import cache_limit, prune_cache
from jaxval.targets.interface import Interface

_FEW_WORKERS = 8


class Run:
    """Lists the cases and finds the device. Use it as a context manager."""

    plan: Plan
    environment: JsonObject

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.workers: dict[str, JsonObject] = {}
        """By name, the environment of each GPU or cluster worker that has given results."""
        cache_limit()  # refuses a bad limit now, and not at the end of the run

    @property
    def header(self) -> JsonObject:
        """What `run.json` says of this run."""
        settings = self.settings
        omitted = _unused_gpu(settings, self.environment) + left_out(settings, self.plan.interfaces)
        return self.environment | {
            "seed": settings.seed,
            "cases": self.plan.size,
            "settings": settings.to_json(),
            "left_out": omitted,
            "workers": dict(self.workers),
        }

    def results(self, batches: Iterable[Batch] | None = None) -> Iterator[Result]:
        """The results of the whole plan, or of some `batches`, in no set order."""
        found = self._results(self.plan.batches() if batches is None else batches)
        return map(KnownIndex(self.settings.known).excused, found)

    def close(self) -> None:
        if self.settings.cache and self.environment["arrays"] == "jax":
            prune_cache()

    def shrunk(self, failure: Result) -> SavedCase:
        raise NotImplementedError

    def unshrunk(self, failure: Result) -> SavedCase:
        interface = self.plan.interfaces[failure.op]
        return saved_cases.unshrunk(self.settings, failure, interface, self.environment)

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        raise NotImplementedError

    def _credited(
        self, worker: str, environment: JsonObject, results: list[Result]
    ) -> list[Result]:
        """Records the worker. If it is unlike the one in the header, its failures name it."""
        self.workers[worker] = environment
        if environment == self.environment:
            return results
        note = f"ran on {environment['device']['name']} (worker {worker})"
        return [r.with_note(note) if r.failed else r for r in results]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LocalRun(Run):
    """Runs the kernel in this process."""

    def __init__(self, settings: Settings, plan: Plan | None = None) -> None:
        super().__init__(settings)
        self._session = Session(settings)
        self.plan = plan or make_plan(settings, self._session.interfaces)
        self.environment = self._session.environment

    def shrunk(self, failure: Result) -> SavedCase:
        return saved_cases.shrunk(self._session, failure)

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        # Threads slow down whatever autotunes on a GPU.
        is_parallel = self._session.device.platform == "cpu" and self.settings.kernel is None
        results = self._session.results(batches, usable_cores() if is_parallel else 1)
        return map(self._blamed, results)

    def _blamed(self, result: Result) -> Result:
        if self._session.health.last_case != result.id:
            return result
        note = f"this case left the process unable to run the kernel, so the check stops. {ADVICE}"
        return result.with_note(note)


class IsolatedRun(Run):
    """Runs the kernel in worker processes, where a crash costs one case."""

    def __init__(self, settings: Settings, plan: Plan | None = None) -> None:
        super().__init__(settings)
        gpus = [] if settings.device == "cpu" else gpus_to_share()
        self._gpus = gpus if len(gpus) > 1 else []
        self._pool, self._is_closed = Pool(settings, self._gpus), False
        try:
            self._pool.grow(1)
            self.plan = plan or make_plan(settings, self._interfaces())
            batches = len(self.plan.groups)
            # Workers take turns to open a GPU, so only a long run repays more than a few.
            worthwhile = min(default_workers(), max(_FEW_WORKERS, batches // _FEW_WORKERS))
            self._pool.grow(min(settings.workers or max(worthwhile, len(gpus)), batches))
            self.environment = self._pool.description().environment
        except BaseException:
            self._pool.close()
            raise

    def shrunk(self, failure: Result) -> SavedCase:
        try:
            return shrunk_in(self._pool, failure) or self.unshrunk(failure)
        finally:
            if self._is_closed:  # a report may ask long after the run
                self._pool.close()

    def close(self) -> None:
        self._is_closed = True
        self._pool.close()
        super().close()

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        for index, environment, results in self._pool.results(batches):
            if self._gpus and environment["device"]["platform"] != "cpu":
                gpu = self._gpus[index % len(self._gpus)]
                yield from self._credited(f"gpu {gpu}", environment, results)
            else:
                yield from results

    def _interfaces(self) -> dict[str, Interface]:
        if self.settings.kernel is None:
            return kernel_interfaces(self.settings)
        # A user's module is imported only where it is free to crash.
        return self._pool.description().interfaces


def shrunk_in(pool: Pool, failure: Result) -> SavedCase | None:
    """None if the failure kills workers, or if shrinking it does."""
    try:
        return None if failure.reason in DEATHS else pool.with_session(saved_cases.shrunk, failure)
    except Crash:
        return None


def _unused_gpu(settings: Settings, environment: JsonObject) -> list[str]:
    """A line if the run is on the CPU only because its library was built for no other device."""
    library, is_on_cpu = environment["arrays"], environment["device"]["platform"] == "cpu"
    is_meant = settings.device or library == "numpy" or not is_on_cpu or not has_idle_gpu()
    return [] if is_meant else [f"this machine's GPU, which the installed {library} cannot use"]

"""A run on Dask distributed.

A Dask worker never calls the kernel itself. Each of its threads keeps a `Pool` of one process,
which is free to crash, and every Dask task is a function of that pool.
"""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from jaxval.cases.saved import SavedCase
from jaxval.core.errors import UsageError, require
from jaxval.core.result import Result
from jaxval.core.version import VERSION
from jaxval.runner.machine import gpus_to_share
from jaxval.runner.plan import Batch, make_plan
from jaxval.runner.pool import Delivery, Pool, pickled_settings
from jaxval.runner.run import Run, shrunk_in
from jaxval.runner.settings import Settings
from jaxval.targets.cache import prune_cache

try:
    import distributed
except ImportError:
    raise UsageError("--cluster needs Dask: install jaxval with its `cluster` extra") from None


_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 60
"""How long a cluster may be without workers, and a worker's process without work."""
_LOSSES_ALLOWED = 3
_TASKS_PER_THREAD = 2
"""One runs and one waits, so that no thread is idle while its result travels."""


class Order(NamedTuple):
    """What every task of a run carries."""

    token: str
    """Tells this run's pools from those of others on the same cluster."""
    settings: bytes
    version: str
    ranks: dict[str, int]
    """The place of each Dask worker among those of its host, which decides its GPU."""


class ClusterRun(Run):
    def __init__(self, settings: Settings, address: str) -> None:
        super().__init__(settings)
        self._address = address
        self._order = Order(uuid.uuid4().hex, pickled_settings(settings), VERSION, {})
        # It logs tracebacks for a lost connection, which is told here in a line.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        try:
            interfaces, self.environment = self._call(Pool.description)
            self.plan = make_plan(settings, interfaces)
        except BaseException:
            self.close()
            raise

    def shrunk(self, failure: Result) -> SavedCase:
        return self._call(lambda pool: shrunk_in(pool, failure)) or self.unshrunk(failure)

    def close(self) -> None:
        # A worker that misses this closes its process once that has been idle for a while.
        with contextlib.suppress(Exception):
            if self._client.status == "running":
                self._client.run(_release, self._order.token, on_error="ignore")
        self._client.close()

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        tasks = (functools.partial(_run_batch, batch) for batch in batches)
        for worker, deliveries in self._map(tasks):
            for delivery in deliveries:
                yield from self._credited(worker, delivery.environment, delivery.results)

    def _call[T](self, task: Callable[[Pool], T]) -> T:
        ((_, value),) = self._map([task])
        return value

    def _map[T](self, tasks: Iterable[Callable[[Pool], T]]) -> Iterator[tuple[str, T]]:
        """The worker and the value of each task, exactly once, whichever workers die meanwhile."""
        fresh = iter(tasks)
        running: dict[distributed.Future, tuple[Callable[[Pool], T], int]] = {}
        finished: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()

        def submit(task: Callable[[Pool], T], losses: int) -> None:
            # As a partial, since Dask would search plain arguments for tasks and rebuild them.
            future = self._client.submit(functools.partial(_serve, self._order, task), pure=False)
            running[future] = task, losses
            future.add_done_callback(finished.put)

        while True:
            room = max(_TASKS_PER_THREAD * self._await_workers() - len(running), 0)
            for task in itertools.islice(fresh, room):
                submit(task, losses=0)
            if not running:
                return
            try:
                future = finished.get(timeout=1)
            except queue.Empty:
                continue
            task, losses = running.pop(future)
            try:
                yield future.result(timeout=_PATIENCE_SECONDS)
            except (distributed.KilledWorker, TimeoutError, distributed.CancelledError) as error:
                require(losses < _LOSSES_ALLOWED, f"the cluster keeps losing a task: {error}")
                self._await_workers()
                submit(task, losses + 1)
            except ImportError as error:
                raise UsageError(f"a Dask worker lacks a module: {error}") from None

    def _await_workers(self) -> int:
        """Waits until there is a worker, ranks the workers, and counts their threads."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (threads := self._threads_by_worker()):
            require(time.monotonic() < deadline, f"the cluster at {self._address} has no workers")
            time.sleep(0.5)
        self._order = self._order._replace(ranks=ranked(self._order.ranks, threads))
        return sum(threads.values())

    def _threads_by_worker(self) -> dict[str, int]:
        lost = f"lost the Dask scheduler at {self._address}"
        require(self._client.status == "running", lost)
        try:
            return self._client.nthreads()
        except OSError:
            raise UsageError(lost) from None


def ranked(before: dict[str, int], addresses: Collection[str]) -> dict[str, int]:
    """Workers keep their ranks, and a new one gets the lowest that is free on its host."""
    ranks = {address: rank for address, rank in before.items() if address in addresses}
    for address in sorted(set(addresses) - ranks.keys()):
        host = address.rpartition(":")[0]
        taken = {rank for other, rank in ranks.items() if other.rpartition(":")[0] == host}
        ranks[address] = next(rank for rank in itertools.count() if rank not in taken)
    return ranks


# What follows runs in the Dask workers.

_idle: dict[Pool, tuple[str, threading.Timer]] = {}
"""The pools that are between tasks, each with its run's token and the timer that will close it."""
_idle_lock = threading.Lock()


def _serve[T](order: Order, task: Callable[[Pool], T]) -> tuple[str, T]:
    address = distributed.get_worker().address
    refusal = f"worker {address} has jaxval {VERSION}, and this is {order.version}"
    require(order.version == VERSION, refusal)
    rank = order.ranks.get(address, 0)
    pool = _take_idle(order.token) or Pool(pickle.loads(order.settings), own_gpu(rank))
    try:
        value = task(pool)
    except BaseException:
        pool.close()
        raise
    timer = threading.Timer(_PATIENCE_SECONDS, _expire, (pool,))
    timer.daemon = True
    with _idle_lock:
        _idle[pool] = order.token, timer
        timer.start()
    return address, value


def own_gpu(rank: int) -> list[str]:
    """Whoever sets CUDA_VISIBLE_DEVICES for a worker, as dask-cuda does, puts its own GPU first."""
    gpus = gpus_to_share()
    rank = 0 if "CUDA_VISIBLE_DEVICES" in os.environ else rank
    return [gpus[rank % len(gpus)]] if gpus else []


def _run_batch(batch: Batch, pool: Pool) -> list[Delivery]:
    return list(pool.results([batch]))


def _take_idle(token: str) -> Pool | None:
    with _idle_lock:
        pool = next((pool for pool, (owner, _) in _idle.items() if owner == token), None)
        if pool:
            _idle.pop(pool)[1].cancel()
    return pool


def _expire(pool: Pool) -> None:
    with _idle_lock:
        entry = _idle.pop(pool, None)
    if entry:
        pool.close()


def _release(token: str) -> None:
    while pool := _take_idle(token):
        pool.close()
    prune_cache()

"""A run on Dask distributed. Each Dask worker keeps a process of ours, which is free to crash."""

import contextlib
import itertools
import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from jaxval.cases.saved import SavedCase
from jaxval.core.errors import UsageError, require
from jaxval.core.result import Result
from jaxval.core.version import VERSION
from jaxval.runner.machine import gpus_to_share
from jaxval.runner.plan import Batch, make_plan
from jaxval.runner.pool import Pool
from jaxval.runner.process import pickled_settings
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


class Order(NamedTuple):
    """What every task of a run carries."""

    token: str
    settings: bytes
    version: str
    ranks: dict[str, int]
    """The place of each Dask worker among those of its host, which decides its GPU."""


class ClusterRun(Run):
    def __init__(self, settings: Settings, address: str) -> None:
        super().__init__(settings)
        self._address = address
        # It logs tracebacks for a lost connection, which is told here in a line.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None
        self._order = Order(uuid.uuid4().hex, pickled_settings(settings), VERSION, {})
        try:
            interfaces, self.environment = self._call(Pool.description)
            self.plan = make_plan(settings, interfaces)
        except BaseException:
            self.close()
            raise

    def shrunk(self, failure: Result) -> SavedCase:
        return self._call(shrunk_in, failure) or self.unshrunk(failure)

    def close(self) -> None:
        # A worker that misses this closes its process once that has been idle for a while.
        with contextlib.suppress(Exception):
            if self._client.status == "running":
                self._client.run(_release, self._order.token, on_error="ignore")
        self._client.close()

    def _results(self, batches: Iterable[Batch]) -> Iterator[Result]:
        for worker, (environment, results) in self._map(_run_batch, batches):
            yield from self._credited(worker, environment, results)

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        ((_, value),) = self._map(lambda pool, args: function(pool, *args), [args])
        return value

    def _map(self, function: Callable[[Pool, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """(worker, `function(pool, item)`) once for each item, whichever workers die meanwhile."""
        fresh = ((item, 0) for item in items)
        running: dict[Any, tuple[Any, int]] = {}
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def submit(item: Any, losses: int) -> None:
            task = _Sealed(function, item)
            future = self._client.submit(_serve, _Sealed(*self._order), task, pure=False)
            running[future] = item, losses
            future.add_done_callback(finished.put)

        while True:
            room = max(2 * self._threads() - len(running), 0)
            for entry in itertools.islice(fresh, room):
                submit(*entry)
            if not running:
                return
            try:
                future = finished.get(timeout=1)
            except queue.Empty:
                continue
            item, losses = running.pop(future)
            try:
                yield future.result(timeout=_PATIENCE_SECONDS)
            except (distributed.KilledWorker, TimeoutError, distributed.CancelledError) as error:
                require(losses < _LOSSES_ALLOWED, f"the cluster keeps losing a task: {error}")
                self._threads()
                submit(item, losses + 1)
            except ImportError as error:
                raise UsageError(f"a Dask worker lacks a module: {error}") from None

    def _threads(self) -> int:
        """How many tasks the cluster can run at once. Waits for a worker if it has none."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (threads := self._workers()):
            require(time.monotonic() < deadline, f"the cluster at {self._address} has no workers")
            time.sleep(0.5)
        self._order = self._order._replace(ranks=ranked(self._order.ranks, threads))
        return sum(threads.values())

    def _workers(self) -> dict[str, int]:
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


class _Sealed:
    """Keeps Dask from searching the arguments of a task for more tasks, and rebuilding them."""

    def __init__(self, *content: Any) -> None:
        self.content = content


# What follows runs in the Dask workers.

_idle: dict[Pool, tuple[str, threading.Timer]] = {}
_idle_lock = threading.Lock()


def _serve(sealed: _Sealed, task: _Sealed) -> tuple[str, Any]:
    order, (function, item) = Order(*sealed.content), task.content
    address = distributed.get_worker().address
    require(
        order.version == VERSION,
        f"worker {address} has jaxval {VERSION}, and this is {order.version}",
    )
    pool = _claim(order.token) or Pool(
        cloudpickle.loads(order.settings), own_gpu(order.ranks.get(address, 0))
    )
    try:
        value = function(pool, item)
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


def _run_batch(pool: Pool, batch: Batch) -> tuple[dict[str, Any], list[Result]]:
    deliveries = list(pool.results([batch]))
    return deliveries[0].environment, [result for each in deliveries for result in each.results]


def _claim(token: str) -> Pool | None:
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
    while pool := _claim(token):
        pool.close()
    prune_cache()

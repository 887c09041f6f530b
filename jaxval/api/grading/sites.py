"""Where the workers of a task run, and how many tasks run side by side."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from jaxval.api.grading.task import Task
from jaxval.runner.forking import preloading
from jaxval.runner.machine import default_workers, gpus_to_share, usable_cores, worker_variables
from jaxval.runner.process import Starter, spawned

_FEW_WORKERS = 8
"""By default, more than these do not share a GPU."""
# None of these opens a device as it is imported. Most would be imported only once a spec is traced.
_ALWAYS = ("jaxval.api.functions", "jaxval.api.grading.stages", "jaxval.api.grading.arguments")
_FOR_TORCH = (
    "jaxval.api.grading.draws",
    "jaxval.frontends.pytorch.front",
    "torch._dynamo",
    "triton",
)


@dataclass(frozen=True)
class Site:
    start: Starter
    variables: dict[str, str]
    stop: threading.Event = field(default_factory=threading.Event)
    """Another thread sets it to break the run off."""


def only_site(device: str | None) -> Site:
    """For a single task, which has the machine to itself."""
    return Site(spawned, worker_variables(device, threads=usable_cores()))


def side_by_side[T](job: Callable[[int, Site], T], tasks: Sequence[Task]) -> list[T]:
    """What `job` returns for each task's index. An exception or an interrupt stops them all."""
    device, workers = (tasks[0].options[name] for name in ("device", "workers"))
    gpus = [] if device == "cpu" else gpus_to_share()
    count = min(workers or max(min(default_workers(), _FEW_WORKERS), len(gpus)), len(tasks))
    threads, stop = max(usable_cores() // count, 1), threading.Event()
    modules = (*_ALWAYS, *_FOR_TORCH) if any(task.mentions_torch for task in tasks) else _ALWAYS
    start = preloading(modules, worker_variables(device, threads=threads))
    free = queue.SimpleQueue[Site]()
    for index in range(count):
        free.put(Site(start, worker_variables(device, gpus, index, threads), stop))

    def at_a_free_site(index: int) -> T:
        site = free.get()
        try:
            return job(index, site)
        finally:
            free.put(site)

    executor = ThreadPoolExecutor(count)
    try:
        futures = [executor.submit(at_a_free_site, index) for index in range(len(tasks))]
        return [future.result() for future in as_completed(futures)]
    finally:
        stop.set()
        executor.shutdown(cancel_futures=True)

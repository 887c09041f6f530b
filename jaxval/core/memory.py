"""Refuses work that cannot fit in memory, before any of it is allocated."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import psutil

from jaxval.core.errors import UsageError


def fits_in_memory(estimate: float) -> bool:
    """For work that can be left out. It gets half of what is free, as other workers need some."""
    return estimate <= min(psutil.virtual_memory().available, total_memory()) / 2


@functools.cache
def total_memory() -> int:
    return min([psutil.virtual_memory().total, *container_limit("memory.max")])


def container_limit(name: str) -> list[int]:
    """The numbers in a cgroup's file, or none if it sets no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else list(map(int, words))


def require_memory(what: str, estimate: float) -> None:
    total = total_memory()
    if estimate > total:
        raise UsageError(
            f"{what} needs about {estimate / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB"
        )


@contextlib.contextmanager
def growing_at_most(count: int) -> Iterator[None]:
    """Within it, the process is refused more than `count` further bytes of address space."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + count
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))

"""Refuses work that cannot fit in memory, before any of it is allocated."""

import contextlib
import functools
from collections.abc import Iterator

import psutil

from jaxval.core.errors import UsageError


def fits_in_memory(estimate: int) -> bool:
    """For work that can be left out. It gets half of what is free, as other workers need some."""
    return estimate <= psutil.virtual_memory().available / 2


@functools.cache
def total_memory() -> int:
    return psutil.virtual_memory().total


def require_memory(what: str, estimate: int) -> None:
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

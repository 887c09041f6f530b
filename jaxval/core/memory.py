"""Refuses work that cannot fit in memory, before any of it is allocated."""

import psutil

from jaxval.core.errors import UsageError


def require_memory(what: str, estimate: int) -> None:
    total = psutil.virtual_memory().total
    if estimate > total:
        raise UsageError(
            f"{what} needs about {estimate / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB"
        )

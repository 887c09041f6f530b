"""Refuses work that cannot fit in memory, before any of it is allocated."""

import psutil

from jaxval.core.errors import UsageError


def fits_in_memory(estimate: int) -> bool:
    """For work that can be left out. It gets half, so that the rest of a run can go on."""
    return estimate <= psutil.virtual_memory().total / 2


def require_memory(what: str, estimate: int) -> None:
    total = psutil.virtual_memory().total
    if estimate > total:
        raise UsageError(
            f"{what} needs about {estimate / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB"
        )

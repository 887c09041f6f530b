"""Locks on open files, which end with the process however it dies."""

from typing import IO


def lock(file: IO[str] | IO[bytes], wait: bool) -> bool:
    """False if another process holds it. Where the system has no locks, it is always free."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        pass  # Windows, and some network file systems
    return True

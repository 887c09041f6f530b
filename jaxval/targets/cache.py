"""The disk cache of compiled programs.

It is JAX's own, whose key is the program's HLO with the compiler's version, flags and device. So an
edited kernel never meets a stale entry.
"""

import contextlib
import os
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxval.core.errors import require
from jaxval.targets.device import cpu_features

_DEFAULT_LIMIT_MB = 1024


def cache_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("JAXVAL_CACHE_DIR") or home / "jaxval") / "compiled"


def cache_limit() -> int:
    megabytes = os.environ.get("JAXVAL_CACHE_MB", str(_DEFAULT_LIMIT_MB))
    require(megabytes.isdecimal(), f"JAXVAL_CACHE_MB must be a whole number, got {megabytes!r}")
    return int(megabytes) * 2**20


@contextlib.contextmanager
def compile_cache(enabled: bool) -> Iterator[None]:
    """Turns the cache on or off for a while. A cache that the user has set up stays in charge."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    folder = _writable_folder() if enabled else None
    settings: dict[str, object] = {
        "jax_compilation_cache_dir": folder,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: getattr(jax.config, name) for name in settings}
    if enabled and before["jax_compilation_cache_dir"]:
        yield
        return

    def apply(values: dict[str, object]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    try:
        with warnings.catch_warnings():
            # An entry that another run is writing or pruning costs one compile and no more.
            warnings.filterwarnings(
                "ignore", "Error (reading|writing) persistent compilation cache"
            )
            yield
    finally:
        apply(before)


def prune_cache() -> None:
    """Deletes the entries that were used longest ago, until the rest fit the limit."""
    entries = []
    for path in cache_root().glob("*/*-cache"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    room = cache_limit()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _writable_folder() -> str | None:
    # Machines that share a home folder must not share code built for one's instruction set.
    folder = cache_root() / f"{zlib.crc32(cpu_features().encode()):08x}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return str(folder)

"""The disk cache of compiled programs.

It is JAX's own, whose key is the program's HLO with the compiler's version, flags and device. So an
edited kernel never meets a stale entry.
"""

import contextlib
import logging
import os
import shutil
import stat
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxval.core.errors import require
from jaxval.targets.configuration import jax_options
from jaxval.targets.device import cpu_field

_DEFAULT_LIMIT_MB = 1024
# JAX's guide to its cache names this logger as the way to follow hits and misses.
_COMPILER_LOG = "jax._src.compiler"
_MISS = "PERSISTENT COMPILATION CACHE MISS"
_ENTRY_ERROR = "Error (reading|writing) persistent compilation cache"
_ENTRY_SUFFIX = "-cache"
_OPEN_FILES = Path("/proc/self/fd")
_descriptors: dict[tuple[int, int], int] = {}
"""Open folders, by device and inode. They stay open, since JAX holds paths through them."""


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

    if enabled and jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    folder = _private_folder() if enabled and os.name == "posix" else None
    settings: dict[str, object] = {
        "jax_compilation_cache_dir": folder and str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    replacing = _replacing_damaged_entries(folder) if folder else contextlib.nullcontext()
    try:
        with jax_options(settings), replacing:
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()


def prune_cache() -> None:
    """Deletes the entries that were used longest ago, until the rest fit the limit."""
    entries = []
    for path in cache_root().glob(f"*/*{_ENTRY_SUFFIX}"):
        with contextlib.suppress(OSError):
            if _is_own_folder(path.parent.lstat()):
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    room = cache_limit()
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def _replacing_damaged_entries(folder: Path) -> Iterator[None]:
    """JAX takes a damaged entry for a miss, but never writes over a file. So a miss deletes it."""
    log = logging.getLogger(_COMPILER_LOG)
    own_level, shown_level = log.level, log.getEffectiveLevel()

    def delete_missed_entry(record: logging.LogRecord) -> bool:
        match record.args:
            case (_, key) if str(record.msg).startswith(_MISS):
                with contextlib.suppress(OSError):
                    (folder / f"{key}{_ENTRY_SUFFIX}").unlink()
        return record.levelno >= shown_level

    log.addFilter(delete_missed_entry)
    log.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            # An entry that another run is writing or pruning costs one compile and no more.
            warnings.filterwarnings("ignore", _ENTRY_ERROR)
            yield
    finally:
        log.setLevel(own_level)
        log.removeFilter(delete_missed_entry)


def _private_folder() -> Path | None:
    """Entries are code that will be run, so nobody else may have had a chance to write them."""
    # Machines that share a home folder must not share code built for one's instruction set.
    features = cpu_field("flags") or cpu_field("Features")
    folder = cache_root() / f"{os.geteuid()}-{zlib.crc32(features.encode()):08x}"
    with contextlib.suppress(OSError):
        if _is_own_folder(status := folder.lstat()) and not _is_private(status):
            # Not chmod: other runs would trust the folder before it is empty.
            shutil.rmtree(folder)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(folder.lstat()):
            return _held_open(folder)
    except OSError:
        return None
    warnings.warn(f"jaxval runs without its cache: {folder} is not private to you", stacklevel=1)
    return None


def _held_open(folder: Path) -> Path | None:
    """A path that leads to this very folder, even if someone swaps it or one of its parents."""
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(opened)
    descriptor = _descriptors.setdefault((status.st_dev, status.st_ino), opened)
    if descriptor != opened:
        os.close(opened)
    if not _is_private(status):
        return None
    return _OPEN_FILES / str(descriptor) if _OPEN_FILES.is_dir() else folder


def _is_own_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    return _is_own_folder(status) and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)

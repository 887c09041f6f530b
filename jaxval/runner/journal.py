"""Writes the folder of a run: `run.json`, `results.jsonl` and `failures/`."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import JsonObject
from jaxval.core.errors import UsageError, require
from jaxval.core.result import Result
from jaxval.runner.stored import (
    FORMAT,
    HEADER,
    RESULTS,
    StoredRun,
    differences,
    failure_path,
    reproducer_path,
)


def require_unused(folder: Path) -> None:
    advice = ", or finish its run with `jaxval run --resume`" if (folder / HEADER).exists() else ""
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder: remove it or name another{advice}",
    )


def can_resume(folder: Path) -> bool:
    """Whether a run has begun there. If not, the folder must be fit for a new one."""
    if (folder / HEADER).exists():
        return True
    results = folder / RESULTS
    if results.exists() and not results.stat().st_size:  # it was killed before its header was whole
        results.unlink()
        _draft(folder / HEADER).unlink(missing_ok=True)
    require_unused(folder)
    return False


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file and the cause, if it cannot be written."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        hint = ". The disk is full: the results written so far are kept" if is_full else ""
        raise UsageError(f"cannot write {path}: {error.strerror or error}{hint}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """A text file that appears at `path` whole or not at all."""
    draft = _draft(path)
    try:
        with writing(path):
            with draft.open("w", encoding="utf-8") as file:
                yield file
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


class Journal:
    """Appends each result as it comes. With `resume`, it goes on from those in `folder`."""

    def __init__(self, folder: Path, header: JsonObject, resume: bool = False) -> None:
        self._folder, self._path = folder, folder / RESULTS
        self._workers: JsonObject = {}
        if not resume:
            require_unused(folder)
        with writing(self._path):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b", buffering=0)
        try:
            require(lock(self._file, wait=False), f"another run is writing to {folder}")
            if resume:
                self._mend(header)
            self.amend(header)
        except BaseException:
            self._file.close()
            raise

    def add(self, result: Result) -> None:
        self._append(json.dumps(result.to_json()).encode() + b"\n")

    def amend(self, header: JsonObject) -> None:
        """Writes `run.json` again, keeping the workers that it has named before."""
        self._workers |= header.get("workers", {})
        with replacing(self._folder / HEADER) as file:
            json.dump({"format": FORMAT, **header, "workers": self._workers}, file, indent=1)
            file.write("\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._file, writing(self._path):
            if kind is None:
                os.fsync(self._file.fileno())

    def _append(self, data: bytes) -> None:
        with writing(self._path):
            while data:
                data = data[self._file.write(data) :]

    def _mend(self, header: JsonObject) -> None:
        """Checks that it is the same run, and cuts off a line that a kill has torn."""
        stored = StoredRun(self._folder)
        changes = differences(stored.header, header)
        refusal = f"cannot resume {stored.folder}, whose run was another:"
        require(not changes, "\n  ".join([refusal, *changes]))
        self._workers = stored.header.get("workers", {})
        end = stored.intact_bytes()
        self._file.truncate(end)
        self._file.seek(max(end - 1, 0))
        if self._file.read() not in (b"", b"\n"):
            self._append(b"\n")


def save_failure(folder: Path, saved: SavedCase) -> Path:
    path = failure_path(folder, saved.result)
    path.parent.mkdir(parents=True, exist_ok=True)
    saved.save(path)
    if saved.reproducer:
        reproducer_path(path).parent.mkdir(exist_ok=True)
        reproducer_path(path).write_text(saved.reproducer, "utf-8")
    return path


def lock(file: IO[str] | IO[bytes], wait: bool) -> bool:
    """False if another process holds it. A lock ends with its process, however that dies."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        pass  # Windows and some network file systems have no locks, so it is always free
    return True

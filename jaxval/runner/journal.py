"""The folder of a run: `run.json`, `results.jsonl` and `failures/`."""

import json
import re
import zlib
from pathlib import Path
from typing import Any, Self

from jaxval.cases.saved import SavedCase
from jaxval.core.errors import require
from jaxval.core.result import Result

FORMAT = 1


def require_unused(folder: Path) -> None:
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder: remove it or name another",
    )


class Journal:
    """Appends each result as it comes."""

    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        require_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "run.json").write_text(json.dumps({"format": FORMAT, **header}, indent=1) + "\n")
        self._file = (folder / "results.jsonl").open("x", buffering=1, encoding="utf-8")

    def add(self, result: Result) -> None:
        self._file.write(json.dumps(result.to_json()) + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def file_stem(result: Result) -> str:
    """A short name that is safe in any file system and shell, and differs between cases."""
    readable = re.sub(r"\W+", "_", f"{result.op} {result.dtype}", flags=re.ASCII)
    return f"{readable}_{zlib.crc32(result.id.encode()):08x}"


def save_failure(folder: Path, saved: SavedCase) -> Path:
    path = folder / "failures" / f"{file_stem(saved.result)}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    saved.save(path)
    return path

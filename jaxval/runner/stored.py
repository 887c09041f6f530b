"""Reads the folder of a run, whole or broken off, or the folders of its shards as one."""

import json
import re
import types
import typing
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

from jaxval.cases.saved import SavedCase
from jaxval.core.encoding import Json, JsonObject, check_format
from jaxval.core.errors import UsageError, choose, require
from jaxval.core.result import STATUSES, Mismatch, Result

FORMAT = 4
HEADER, RESULTS = "run.json", "results.jsonl"
_LARGEST_RECORD = 2**24
_DEEPEST_NAME, _LONGEST_SHOWN = 4, 100
"""In a list of differences: the dots in a name, and the characters of a value."""
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
# These change no result.
_FREE_TO_CHANGE = ("workers", "settings.workers", "settings.cache", "format", "left_out")
# CI jobs land on whichever machines are free. Each shard's own is kept under `workers`.
_OF_THE_MACHINE = ("device", "versions", "flags")
_REQUIRED_IN_HEADER = {
    "device.platform": str,
    "device.name": str,
    "versions": dict,
    "flags": dict,
    "settings": dict,
    "cases": int,
}
_OPTIONAL_IN_HEADER = {
    "settings.known": tuple[tuple[str, str], ...],
    "settings.shard": tuple[int, int] | None,
    "settings.dtypes": tuple[str, ...],
    "settings.layouts": tuple[str, ...],
    "settings.named_ops": tuple[str, ...],
    "settings.model": dict,
    "left_out": tuple[str, ...],
    "gaps": tuple[tuple[str, str], ...],
    "judged": dict,
    "arrays": str,
    "workers": dict,
}


class StoredRun:
    """Its `header` is checked at once, and each result as it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.parent if folder.name in (HEADER, RESULTS) else folder
        path = self.folder / HEADER
        require(path.is_file(), f"{self.folder} is not the folder of a run: it has no {HEADER}")
        require(path.stat().st_size <= _LARGEST_RECORD, f"{path} is over 16 MiB")
        try:
            self.header: JsonObject = json.loads(path.read_bytes())
            check_format(self.header.get("format"), FORMAT, path)
            _check_header(self.header)
        except UsageError:
            raise
        except _MALFORMED as error:
            raise UsageError(f"{path} is damaged: {_told(error)}") from None

    def results(self) -> Iterator[Result]:
        """One at a time. They are refused if a case has two."""
        return _distinct(self.records(), self.folder)

    def records(self) -> Iterator[Result]:
        """The result on each line, without a last one that was only partly written."""
        return (result for result, _ in self._lines())

    def saved(self, failure: Result) -> SavedCase | None:
        path = failure_path(self.folder, failure)
        if not path.is_file():
            return None
        script = reproducer_path(path)
        text = script.read_text("utf-8", "replace") if script.is_file() else ""
        return replace(SavedCase.load(path), reproducer=text)

    def intact_bytes(self) -> int:
        """Where the last whole result ends."""
        return max((end for _, end in self._lines()), default=0)

    def _lines(self) -> Iterator[tuple[Result, int]]:
        path = self.folder / RESULTS
        require(path.is_file(), f"{self.folder} has no {RESULTS}")
        with path.open("rb") as file:
            lines = iter(lambda: file.readline(_LARGEST_RECORD), b"")
            for number, line in enumerate(lines, 1):
                require(len(line) < _LARGEST_RECORD, f"{path}, line {number} is over 16 MiB")
                try:
                    text = line.decode("utf-8-sig")
                    result = _checked(Result.from_json(json.loads(text))) if text.strip() else None
                except _MALFORMED as error:
                    if _is_torn(line):
                        return
                    raise UsageError(f"{path}, line {number} is damaged: {_told(error)}") from None
                if result is not None:
                    yield result, file.tell()


class MergedRun:
    """Refuses shards that do not make up one whole run."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._shards = shards = list(map(StoredRun, folders))
        first, workers = shards[0], {}
        for shard in shards:
            _require_whole_shard(shard, first)
            name = f"shard {shard.header['settings']['shard'][0]}"
            workers[name] = {key: shard.header[key] for key in _OF_THE_MACHINE}
            workers |= {f"{name}, {w}": each for w, each in shard.header.get("workers", {}).items()}
        numbers = sorted(tuple(shard.header["settings"]["shard"]) for shard in shards)
        count, given = numbers[0][1], ", ".join(f"{index}/{of}" for index, of in numbers)
        is_whole = count == len(numbers) and numbers == [(i + 1, count) for i in range(count)]
        require(is_whole, f"each of shards 1 to {count} is needed once, but these are {given}")
        self.header = first.header | {
            "cases": sum(1 for _ in self.results()),  # refuses a doubled case before any is written
            "settings": first.header["settings"] | {"shard": None},
            "workers": workers,
        }

    def results(self) -> Iterator[Result]:
        return _distinct((r for shard in self._shards for r in shard.records()), "the merged run")

    def saved(self, failure: Result) -> SavedCase | None:
        return next(filter(None, (shard.saved(failure) for shard in self._shards)), None)


def _require_whole_shard(shard: StoredRun, first: StoredRun) -> None:
    require(shard.header["settings"].get("shard"), f"{shard.folder} was not run with --shard")
    ignored = ("cases", "settings.shard", "device.name", "versions.python")
    changes = differences(first.header, shard.header, ignored)
    refusal = f"{first.folder} and {shard.folder} are of different runs:"
    require(not changes, "\n  ".join([refusal, *changes]))
    found, due = sum(1 for _ in shard.records()), shard.header["cases"]
    advice = "finish its run with --resume"
    require(found == due, f"{shard.folder} has {found} of {due} results: {advice}")


def failure_path(folder: Path, failure: Result) -> Path:
    """Its name is short, safe in any file system and shell, and differs between cases."""
    readable = re.sub(r"\W+", "_", f"{failure.op} {failure.dtype}", flags=re.ASCII)
    return folder / "failures" / f"{readable}_{zlib.crc32(failure.id.encode()):08x}.npz"


def reproducer_path(case: Path) -> Path:
    """Where the script for the saved `case` goes."""
    return case.parent.with_name("reproducers") / f"{case.stem}.py"


def _is_torn(line: bytes) -> bool:
    """A kill leaves the start of a record, and a power cut may leave zeros."""
    return line.startswith((b"{", b"\0")) and b"\n" not in line and b"\r" not in line


def _distinct(results: Iterable[Result], source: object) -> Iterator[Result]:
    seen: set[int] = set()  # hashes, as millions of ids would take much memory
    for result in results:
        require(hash(result.id) not in seen, f"{source} has two results for {result.id}")
        seen.add(hash(result.id))
        yield result


def differences(old: JsonObject, new: JsonObject, ignored: tuple[str, ...] = ()) -> list[str]:
    """How two headers differ in what results depend on."""
    before, after = (_flattened(json.loads(json.dumps(header))) for header in (old, new))
    skipped = tuple(f"{name}." for name in (*_FREE_TO_CHANGE, *ignored))
    changes = (
        f"{name.removeprefix('settings.')}: {_shown(before.get(name))} -> {_shown(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name) and not f"{name}.".startswith(skipped)
    )
    return list(dict.fromkeys(changes))


def _flattened(value: JsonObject, prefix: str = "") -> JsonObject:
    flat: JsonObject = {}
    for name, item in value.items():
        is_nested = isinstance(item, dict) and prefix.count(".") < _DEEPEST_NAME
        flat |= _flattened(item, f"{prefix}{name}.") if is_nested else {prefix + name: item}
    return flat


def _shown(value: Json) -> str:
    if value in (None, []):
        return "none"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."


def _check_header(header: JsonObject) -> None:
    for name, hint in {**_REQUIRED_IN_HEADER, **_OPTIONAL_IN_HEADER}.items():
        section, _, key = name.rpartition(".")
        holder = header[section] if section else header
        if (key in holder or name in _REQUIRED_IN_HEADER) and not _fits(holder[key], hint):
            raise TypeError(f"{name} has the wrong type")


def _checked(result: Result) -> Result:
    choose("status", result.status, STATUSES)
    records: list[Result | Mismatch] = [result, result.mismatch] if result.mismatch else [result]
    for record in records:
        for field in fields(record):
            if not _fits(getattr(record, field.name), field.type):
                raise TypeError(f"{field.name} has the wrong type")
    if result.case and not _fits(result.case.program.shapes, tuple[tuple[int, ...], ...]):
        raise TypeError("shapes has the wrong type")
    hash(result.case)  # raises if an attribute is no plain value
    return result


def _fits(value: Json, hint: object) -> bool:
    """Whether a value from JSON has the annotated type, with lists standing for tuples."""
    if type(value) is hint:
        is_named_tuple = hasattr(hint, "_fields")
        return not is_named_tuple or all(map(_fits, value, hint.__annotations__.values()))
    arguments = typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return any(_fits(value, each) for each in arguments)
    if not arguments or not isinstance(value, tuple | list):
        return False
    hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
    return len(value) == len(hints) and all(map(_fits, value, hints))


def _told(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]

"""Reads the folder of a run, whole or broken off."""

import json
import types
import typing
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from jaxval.core.encoding import Json, JsonObject, check_format
from jaxval.core.errors import UsageError, choose, require
from jaxval.core.result import STATUSES, Mismatch, Result

FORMAT = 2
HEADER, RESULTS = "run.json", "results.jsonl"
_LARGEST_RECORD = 2**24
_DEEPEST_NAME, _LONGEST_SHOWN = 4, 100
"""In a list of differences: the dots in a name, and the characters of a value."""
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
# These change no result.
_FREE_TO_CHANGE = ("workers", "settings.workers", "settings.cache", "format", "left_out")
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
        """One at a time, without a last line that was only partly written."""
        return (result for result, _ in self._records())

    def intact_bytes(self) -> int:
        """Where the last whole result ends."""
        return max((end for _, end in self._records()), default=0)

    def _records(self) -> Iterator[tuple[Result, int]]:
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


def _is_torn(line: bytes) -> bool:
    """A kill leaves the start of a record, and a power cut may leave zeros."""
    return line.startswith((b"{", b"\0")) and b"\n" not in line and b"\r" not in line


def distinct(results: Iterable[Result], source: object) -> Iterator[Result]:
    """The same results, refused if one case has two."""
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

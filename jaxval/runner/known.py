"""Known failures: a text file with a pattern and a reason on each line."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from jaxval.cases.registry import meaning
from jaxval.core.dtypes import DTYPES
from jaxval.core.encoding import check_format
from jaxval.core.errors import UsageError, require
from jaxval.core.privacy import public
from jaxval.core.result import KNOWN, Result
from jaxval.runner.text_files import numbered_lines

FORMAT = 1
_MOST_MEBIBYTES = 1
_VERSION_LINE = re.compile(r"#\s*format:?\s*(\d{1,9})", re.IGNORECASE)
_PATTERN = re.compile(r"[^\s\"'`;|\\]+")
# In a file that sets its reasons off by a tab or several spaces, a single space before is suspect.
_NARROW_THEN_WIDE = re.compile(r"\S+ (\S+)(?:\t|  )")

KnownSource = str | PathLike[str] | Mapping[str, str] | None


class KnownFailure(NamedTuple):
    pattern: str
    reason: str


class KnownIndex:
    """Finds the entries that cover a whole id, or its leading parts.

    A generated file may list thousands of ids, so only patterns with wildcards are tried in turn.
    """

    def __init__(self, entries: Iterable[KnownFailure]) -> None:
        self._literal: dict[str, list[KnownFailure]] = {}
        self._wild: list[tuple[re.Pattern[str], KnownFailure]] = []
        for entry in entries:
            start = entry.pattern.lower().rstrip("/") + "/"
            if "*" in start or "?" in start:
                glob = start.replace("[", "[[]") + "*"
                self._wild.append((re.compile(fnmatch.translate(glob)), entry))
            else:
                self._literal.setdefault(start, []).append(entry)

    def matching(self, case_id: str) -> list[KnownFailure]:
        parts = [part + "/" for part in case_id.lower().split("/")]
        starts = list(itertools.accumulate(parts))
        found = [entry for start in reversed(starts) for entry in self._literal.get(start, ())]
        return found + [entry for pattern, entry in self._wild if pattern.match(starts[-1])]

    def excused(self, result: Result) -> Result:
        """`result`, with the status `known` if it is a listed failure."""
        entries = self.matching(result.id) if result.failed else []
        if not entries:
            return result
        return replace(result, status=KNOWN, notes=(*result.notes, f"known: {entries[0].reason}"))


def require_no_stray_space(entries: Iterable[KnownFailure], ids: Iterable[str]) -> None:
    """Refuses an entry whose pattern, joined to the first word of its reason, matches a case.

    Such a space has cut the pattern short, so that it excuses far more than was meant.
    """
    joined = {}
    for entry in entries:
        word = entry.reason.split()[0]
        could_join = entry.pattern[-1] in "/,=" or re.search(r"[/*=]|[,?].", word)
        if could_join and word.strip("*/"):
            joined[KnownFailure(entry.pattern + word, "")] = entry
    if not joined:
        return
    index = KnownIndex(joined)
    for case_id in ids:
        if found := index.matching(case_id):
            raise UsageError(f"known failures: {_stray_space(*joined[found[0]])}")


def _is_part_of_an_id(word: str) -> bool:
    is_fill = any(meaning(word.lower(), dtype) for dtype in DTYPES)
    return is_fill or word.lower() in DTYPES or bool(re.fullmatch(r"\d+([x_]\d+)+", word))


def _stray_space(pattern: str, reason: str) -> str:
    return (
        f"{pattern[:80]!r} is followed by {reason.split()[0][:80]!r}, which reads as more of the "
        "pattern. Take out the space, or start the reason with a word"
    )


def load_known(source: KnownSource) -> tuple[KnownFailure, ...]:
    """The entries of a file, or of a mapping from patterns to reasons."""
    if source is None:
        return ()
    if isinstance(source, Mapping):
        return tuple(_entry(str(p), str(reason or ""), "known") for p, reason in source.items())
    require(
        isinstance(source, str | PathLike),
        f"known must be a file or a dict of patterns and reasons, got {type(source).__name__}",
    )
    entries = []
    for number, line in numbered_lines(Path(source), "known failures", _MOST_MEBIBYTES):
        if version := _VERSION_LINE.fullmatch(line):
            check_format(int(version[1]), FORMAT, source)
        if line and not line.startswith("#"):
            pattern, *rest = line.split(maxsplit=1)
            place = f"{source}, line {number}"
            if (words := _NARROW_THEN_WIDE.match(line)) and _is_part_of_an_id(words[1]):
                raise UsageError(f"{place}: {_stray_space(pattern, words[1])}")
            entries.append(_entry(pattern, "".join(rest), place))
    return tuple(dict.fromkeys(entries))


def _entry(pattern: str, reason: str, place: str) -> KnownFailure:
    pattern, reason = pattern.removesuffix(":"), " ".join(reason.lstrip("#: \t").split())
    require(
        _PATTERN.fullmatch(pattern) and pattern.isprintable(),
        f"{place}: {pattern[:80]!r} can match no case id. Write a bare pattern, a space, a reason",
    )
    require(reason, f"{place}: {pattern[:80]} needs a reason after it")
    require(not re.match(r"\**[/,=]", reason), f"{place}: {_stray_space(pattern, reason)}")
    return KnownFailure(pattern, public(reason))

"""A run as plain text, with each group of failures and how to run its plainest case again."""

import itertools
import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxval import catalog
from jaxval.cases.saved import SavedCase
from jaxval.core.dtypes import is_float
from jaxval.core.encoding import JsonObject, compact
from jaxval.core.grounds import gap_lines, listing
from jaxval.core.privacy import public
from jaxval.core.quantized import QArray, values_of
from jaxval.core.result import ERROR, FAIL, INCONCLUSIVE, KNOWN, PASS, STATUSES, UNSUPPORTED
from jaxval.report.groups import Group, dtype_order
from jaxval.report.summary import Summary, Tally
from jaxval.runner.stored import reproducer_path

GROUPS_SHOWN = 8
"""So many groups of failures are shrunk and shown whole. The others get a line each."""
WIDTH = 80
_REASONS_SHOWN, _LONGEST_REASON = 3, 300
_SHORT_DTYPES = {
    "qasymm8": "qu8",
    "qasymm8_signed": "qs8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Commands get pasted, and a traceback has its own layout, so they stay whole.
_UNBROKEN = re.compile(
    r'^ *(?:(?:replay|reproducer|report|saved case): .*|File ".*(?:\n {6}.*)*)', re.MULTILINE
)
_TINY_CASE = 24
"""The inputs of a case with no more elements are shown."""

Commands = tuple[tuple[str, str], ...]
"""Each with its label, such as `replay`."""


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, or be invalid in XML or UTF-8."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(count: int, noun: str = "case") -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def heading(header: JsonObject) -> str:
    """`header` is what `run.json` holds."""
    settings, device, library = header["settings"], header["device"], header.get("arrays")
    facts = [f"{name} {settings[name]}" for name in ("suite", "seed") if name in settings]
    if settings.get("layers"):
        facts[0] = f"the layers of {settings['layers']}"
    if settings.get("shard"):
        facts.append("shard {}/{}".format(*settings["shard"]))
    # A runtime's package is the last that is recorded.
    library = [*header["versions"]][-1] if settings.get("target") else library
    if library in header["versions"]:
        facts.append(f"{library} {header['versions'][library]}")
    kernel = settings.get("kernel") or settings.get("target") or "jaxval.ops"
    return f"{kernel} on {device['name']} ({device['platform']})\n{', '.join(facts)}"


def table(summary: Summary) -> str:
    """The cases of each dtype by status."""
    ops = sorted({op for op, _ in summary.cells})
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (_, dtype), tally in summary.cells.items():
        counts[dtype] += tally.counts
    shown = [s for s in STATUSES if summary.total.counts[s] or s in (PASS, FAIL)]
    rows = [["operators" if len(ops) > 1 else "operator", "dtype", *shown]]
    for dtype in sorted(counts, key=dtype_order):
        having = [op for op in ops if (op, dtype) in summary.cells]
        label = ops[0] if len(ops) == 1 else str(len(having))
        rows.append([label, dtype, *(str(counts[dtype][status]) for status in shown)])
    return _aligned(rows, 2)


def operator_grid(summary: Summary) -> str:
    legend = "The worst error as a share of its bound, or the cases that did not pass:"
    return f"{legend}\n\n{grid(summary.cells, lambda key: outcome(summary.cells[key]))}"


def outcome(tally: Tally) -> str:
    """The one thing most worth knowing about some results."""
    status = tally.status
    if status == PASS:
        return share_text(tally.worst_share)
    if tally.failed:
        return f"{tally.counts[FAIL] + tally.counts[ERROR]} {status.upper()}"
    if status == KNOWN:
        return f"{tally.counts[KNOWN]} known"
    return status[:5] + "."


def grid(keys: Collection[tuple[str, str]], cell: Callable[[tuple[str, str]], str]) -> str:
    """Operators down and dtypes across."""
    ops, dtypes = sorted({op for op, _ in keys}), sorted({d for _, d in keys}, key=dtype_order)
    # float32 becomes f32, bfloat16 bf16 and int32 i32.
    short = [_SHORT_DTYPES.get(d) or re.sub(r"loat|nt(?=\d)", "", d) for d in dtypes]
    rows = [[op, *(cell((op, d)) if (op, d) in keys else "" for d in dtypes)] for op in ops]
    return _aligned([["operator", *short], *rows], 1)


def _aligned(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A table whose first `labels` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    return "\n".join(
        gap.join(
            cell.ljust(w) if i < labels else cell.rjust(w)
            for i, (cell, w) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def share_text(share: float) -> str:
    return f"{share:.2f}" if share < 100 else f"{share:.2g}"


def arithmetics(summary: Summary) -> Iterator[str]:
    dtypes: dict[tuple[str, str], list[str]] = {}
    for op, dtype in sorted(summary.cells):
        matches = summary.cells[op, dtype].matches
        if matches.matched or matches.refuted:
            dtypes.setdefault((op, str(matches)), []).append(dtype)
    return (f"{op} ({', '.join(names)}) {words}" for (op, words), names in dtypes.items())


def notes(summary: Summary) -> Iterator[str]:
    if summary.grounds.is_complete and not summary.grounds.failed:
        yield from gap_lines(summary.grounds.gaps[:GROUPS_SHOWN])
    yield from (f"left out: {line}" for line in omissions(summary))
    yield from arithmetics(summary)
    yield from filter(None, [summary.header.get("departure")])
    for note, count in summary.notes.most_common(GROUPS_SHOWN):
        yield f"note ({counted(count)}): {note}"
    yield from stale_entries(summary)
    if unused := [entry.pattern for entry, tally in summary.known.items() if not tally.counts]:
        rest = f" and {len(unused) - 3} more" if unused[3:] else ""
        yield f"note: no case of this run matches the known failure {', '.join(unused[:3])}{rest}"


def verdict(summary: Summary) -> str:
    """With what an imprecise kernel needs, or how sharply a right one was judged."""
    if summary.need:
        is_exported = summary.header.get("arrays") == "files"
        is_pinned = is_exported and "mixed_precision" in summary.need.keywords
        advice = " The pin goes to jaxval export." if is_pinned else ""
        return f"verdict: {summary.verdict}. {summary.need}{advice}"
    sharpness = summary.resolution.lines() if summary.grounds.ok else []
    return "\n".join([f"verdict: {summary.verdict}", *sharpness])


def omissions(summary: Summary) -> Iterator[str]:
    """What a verdict does not cover."""
    yield from summary.left_out[:GROUPS_SHOWN]
    if rest := summary.left_out[GROUPS_SHOWN:]:
        yield f"and {len(rest)} more of that kind, which run.json lists"
    if count := summary.total.counts[UNSUPPORTED]:
        taken = {dtype for (_, dtype), cell in summary.cells.items() if cell.status != UNSUPPORTED}
        dtypes = sorted({dtype for _, dtype in summary.cells} - taken, key=dtype_order)
        whole = f", all of {listing(dtypes, len(dtypes))} among them" if dtypes else ""
        common = summary.declined.most_common(_REASONS_SHOWN)
        reasons = "".join(f"\n  {count}: {reason[:_LONGEST_REASON]}" for reason, count in common)
        yield f"{counted(count)} that the kernel declined{whole}{reasons}"
    if count := summary.total.counts[INCONCLUSIVE]:
        yield f"{counted(count, 'inconclusive case')}, in which a trivial output would pass too"
    if summary.grounds.ok and (trivial := summary.grounds.trivial):
        yield f"no ordinary case was conclusive for {listing(trivial)}"


def stale_entries(summary: Summary) -> Iterator[str]:
    for entry in summary.stale:
        yield f"known failure no longer fails: {entry.pattern} ({entry.reason})"


def fitted(text: str, width: int) -> str:
    """Long lines broken after a space, or after a slash or a comma within a case id."""
    whole = {line for found in _UNBROKEN.findall(text) for line in found.split("\n")}
    lines = ([line] if line in whole else _broken(line, width) for line in text.split("\n"))
    return "\n".join(itertools.chain.from_iterable(lines))


def _broken(line: str, width: int) -> Iterator[str]:
    words = line.lstrip(" ")
    if len(line) <= width:
        yield line
        return
    current = margin = line[: len(line) - len(words)]
    for piece in re.split("(?<= )" if " " in words else "(?<=[/,])", words):
        if current.strip() and len(current + piece.rstrip()) > width:
            yield current.rstrip()
            current = margin + "    "
        current += piece
    yield current


class Failure(NamedTuple):
    """A group, with its leader shrunk to `saved` and the commands that run that again."""

    group: Group
    saved: SavedCase | None = None
    commands: Commands = ()

    @property
    def shrunk_text(self) -> str:
        case, saved = self.group.leader.case, self.saved
        if not saved or not case:
            return ""
        lines = list(_tiny_inputs(saved))
        if saved.call.shapes == case.program.shapes and not lines:
            return ""
        if saved.result.mismatch:
            lines.append(str(saved.result.mismatch))
        sizes = saved.description or compact(saved.call.shapes)
        body = textwrap.indent("\n".join(lines), "  ")
        return f"shrunk to {sizes}\n{body}".rstrip()


def _tiny_inputs(saved: SavedCase) -> Iterator[str]:
    if saved.call.elements > _TINY_CASE:
        return
    names = itertools.chain(saved.input_names, map("input {}".format, itertools.count()))
    for name, tensor in zip(names, saved.call.inputs):
        qinfo = f", scale@zero point {compact(tensor.qinfo)}" if isinstance(tensor, QArray) else ""
        yield f"{name} = {_nested(values_of(tensor))}{qinfo}"


def _nested(values: np.ndarray) -> str:
    if np.ndim(values):
        return f"[{', '.join(map(_nested, values))}]"
    return f"{float(values):.9g}" if is_float(values.dtype) else str(values)


def group_text(failure: Failure, brief: bool = False) -> str:
    group, leader = failure.group, failure.group.leader
    if brief:
        lines = [leader.id, str(leader.mismatch or leader.detail).rpartition("\n")[2]]
        lines.append(leader.cause and f"likely cause: {leader.cause}")
    else:
        lines = [group.pattern, leader.id, leader.message, failure.shrunk_text]
    lines += [f"{label}: {words}" for label, words in failure.commands]
    body = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return printable(f"{group.title}\n{body}".rstrip())


def commands_for(saved: SavedCase, path: Path, within: Path | None = None) -> Commands:
    """For the case that is stored at `path`. A replay is given only if it runs this very kernel.

    A page that lies `within` a folder gives paths from there, and none of this machine's.
    """
    script, is_page = reproducer_path(path), within is not None
    case, source = (str(each.relative_to(within) if within else each) for each in (path, script))
    words = ["jaxval", "replay", case, *catalog.load_options([saved.result.op])]
    words += ["--kernel", saved.address] if saved.address else []
    words += ["--spec", saved.spec_address] if saved.spec_address else []
    replay = shlex.join(words)
    is_exact = saved.address or saved.kernel is None
    is_private = is_page and public(replay) != replay
    first = ("replay", replay) if is_exact and not is_private else ("saved case", case)
    return (first, ("reproducer", shlex.join(["python", source]))) if script.is_file() else (first,)

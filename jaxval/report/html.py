"""A run as HTML that needs no script and no other file. Its size does not grow with the results."""

import html
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files

from jaxval.core.encoding import Json, JsonObject
from jaxval.core.result import Result
from jaxval.report import text
from jaxval.report.failures import Failure
from jaxval.report.groups import dtype_order
from jaxval.report.summary import Summary, Tally

_GROUPS_SHOWN = 300
_SMALL_GRID = 60
"""A grid of more cells goes after the failures, which it would push off the screen."""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_PICTURE_WIDTH, _CELL_HEIGHT = 256, 12


class Markup(str):
    """Text that is HTML already. `element` escapes any other."""


def element(tag: str, *content: object, **attributes: object) -> Markup:
    """An attribute's name may end in an underscore. One whose value is None is left out."""
    given = {name.rstrip("_"): value for name, value in attributes.items() if value is not None}
    opening = "".join(f' {name}="{_escaped(str(value))}"' for name, value in given.items())
    return Markup(f"<{tag}{opening}>{''.join(map(_escaped, filter(None, content)))}</{tag}>")


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(text.printable(str(value)))


def page(header: JsonObject, summary: Summary, failures: Iterable[Failure]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        '<meta name="color-scheme" content="light dark">\n'
        f"{element('title', 'jaxval: ', summary.verdict)}</head>\n"
        f"<body>{fragment(header, summary, failures, links=True)}</body></html>\n"
    )


def fragment(
    header: JsonObject, summary: Summary, failures: Iterable[Failure], links: bool = False
) -> Markup:
    """For a notebook, where several reports share one page and so cannot have `links`."""
    title, _, subtitle = text.heading(header).partition("\n")
    shown = list(itertools.islice(failures, _GROUPS_SHOWN))
    anchors = {
        (failure.group.leader.op, dtype): f"#group-{index}"
        for index, failure in reversed(list(enumerate(shown if links else ())))
        for dtype in failure.group.dtypes
    }
    hidden = len(summary.groups) - len(shown)
    grid = [element("h2", "Cases"), *_grid(summary, anchors)]
    told = [
        shown and element("h2", "Failures"),
        *(_group(failure, index, links) for index, failure in enumerate(shown)),
        hidden and element("p", f"results.jsonl has {text.counted(hidden, 'more group')}."),
    ]
    return element(
        "div",
        element("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8"))),
        element("h1", title),
        element("p", subtitle, class_="faint"),
        element("p", summary.verdict, class_="verdict ok" if summary.grounds.ok else "verdict"),
        *(element("p", note) for note in text.notes(summary)),
        *(grid + told if len(summary.layout_cells) <= _SMALL_GRID else told + grid),
        _environment(header),
        class_="jaxval",
    )


def _grid(summary: Summary, anchors: dict[tuple[str, str], str]) -> Iterator[Markup]:
    dtypes = sorted({dtype for _, dtype in summary.cells}, key=dtype_order)
    lines = sorted({(op, layout) for op, layout, _ in summary.layout_cells})
    has_layouts = any(layout for _, layout in lines)
    head = ["operator", "layout"] if has_layouts else ["operator"]
    head += [dtype.replace("_", "_\u200b") for dtype in dtypes]  # a long name may break there
    rows = [
        element(
            "tr",
            element("th", op),
            has_layouts and element("th", layout, class_="faint"),
            *(
                _cell(summary.layout_cells.get((op, layout, dtype)), anchors.get((op, dtype)))
                for dtype in dtypes
            ),
        )
        for op, layout in lines
    ]
    yield element(
        "p",
        "A green cell shows its worst error as a share of the bound; above 1 would fail. "
        "The small figure is the number of cases.",
        class_="faint",
    )
    top = element("thead", element("tr", *(element("th", name) for name in head)))
    yield element(
        "div", element("table", top, element("tbody", *rows), class_="grid"), class_="scroll"
    )


def _cell(tally: Tally | None, anchor: str | None) -> Markup:
    if tally is None:
        return element("td")
    label = text.outcome(tally)
    return element(
        "td",
        element("span", tally.counts.total(), class_="faint"),
        element("a", label, href=anchor) if anchor and tally.failed else label,
        class_=tally.status,
        style=f"--share:{min(tally.worst_share, 1):.0%}",
        title=f"{tally}; worst error {text.share_text(tally.worst_share)} of its bound",
    )


def _group(failure: Failure, index: int, links: bool) -> Markup:
    group, leader = failure.group, failure.group.leader
    cause = leader.cause and element("div", f"Likely cause: {leader.cause}", class_="cause")
    # The cause has its own place, and the arithmetics are among the notes of the whole run.
    told = [leader.id, replace(leader, cause="", arithmetics=()).message, failure.shrunk_text]
    others = [name for name in group.examples if name != leader.id]
    words = element(
        "div",
        group.pattern and element("p", group.pattern),
        element("pre", "\n".join(filter(None, told))),
        *(
            element("pre", words, class_="command", title=label)
            for label, words in failure.commands
        ),
        others
        and element(
            "details",
            element("summary", "Some of the other cases", class_="faint"),
            element("pre", "\n".join(others)),
        ),
    )
    return element(
        "details",
        element("summary", element("b", group.title), cause),
        element(
            "div",
            words,
            group.pictured is not None and _figure(group.pictured),
            class_="columns",
            id=f"group-{index}" if links else None,
        ),
        class_="group",
        open="" if index < text.GROUPS_SHOWN else None,
    )


def _figure(result: Result) -> Markup:
    assert result.mismatch and result.mismatch.picture
    mismatch, picture = result.mismatch, result.mismatch.picture
    maps = [(picture.plane, picture.rows)] if picture.rows else []
    maps += [(f"along {name} ({size})", (strip,)) for name, size, strip in picture.axes if size > 1]
    return element(
        "figure",
        element("div", f"{mismatch.wrong} of {mismatch.size} wrong, {mismatch.where}"),
        *(element("div", name, _map(rows), class_="faint") for name, rows in maps),
        element("figcaption", result.id, class_="faint"),
    )


def _map(rows: Sequence[str]) -> Markup:
    """A path for each shade, the faintest of which still stands out from the ground."""
    squares: dict[str, list[str]] = {}
    for y, row in enumerate(rows):
        for x, shade in enumerate(row):
            squares.setdefault(shade, []).append(f"M{x} {y}h1v1h-1z")
    return element(
        "svg",
        *(
            element("path", d="".join(squares[str(shade)]), opacity=f"{0.28 + 0.08 * shade:.2f}")
            for shade in range(1, 10)
            if str(shade) in squares
        ),
        viewBox=f"0 0 {len(rows[0])} {len(rows)}",
        width=_PICTURE_WIDTH,
        height=_CELL_HEIGHT * len(rows),
        preserveAspectRatio="none",
        role="img",
        **{"shape-rendering": "crispEdges", "aria-label": "where the wrong elements lie"},
    )


def _environment(header: JsonObject) -> Markup:
    rows = [
        element("tr", element("th", name), element("td", _described(value)))
        for name, value in header.items()
        if value not in ({}, None) and name != "format"
    ]
    summary = element("summary", "Device, versions and settings", class_="faint")
    return element("details", summary, element("table", *rows))


def _described(value: Json) -> str:
    if not isinstance(value, dict):
        return value if isinstance(value, str) else json.dumps(value)
    return ", ".join(f"{name}: {json.dumps(item)}" for name, item in value.items())

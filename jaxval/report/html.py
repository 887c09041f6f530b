"""A run as HTML that needs no script and no other file. Its size does not grow with the results."""

import html
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files

from jaxval.core.encoding import Json, JsonObject
from jaxval.core.result import Result
from jaxval.report import steps, text
from jaxval.report.groups import dtype_order
from jaxval.report.summary import Summary, Tally
from jaxval.report.text import Failure

_GROUPS_SHOWN = 300
_SMALL_GRID = 60
"""A grid of more cells goes after the failures, which it would push off the screen."""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = (
    "A green cell shows its worst error as a share of the bound; above 1 would fail. "
    "The small figure is the number of cases."
)
_STEPS_LEGEND = (
    "Each step's worst error, in the order of the model. The line is its bound, and the scale runs "
    "from a thousandth of that to a thousand times. Point at a bar for its step."
)
_DECADES, _MOST_BARS = 3, 1000
_PICTURE_WIDTH, _CELL_HEIGHT = 256, 12


class Markup(str):
    """Text that is HTML already. `element` escapes any other."""


def element(tag: str, *content: object, **attributes: object) -> Markup:
    """An attribute's name may end in an underscore. One whose value is None is left out."""
    given = {name.rstrip("_"): value for name, value in attributes.items() if value is not None}
    opening = "".join(f' {name}="{_escaped(str(value))}"' for name, value in given.items())
    return Markup(f"<{tag}{opening}>{''.join(map(_escaped, filter(None, content)))}</{tag}>")


def _faint(tag: str, *content: object) -> Markup:
    return element(tag, *content, class_="faint")


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(text.printable(str(value)))


def page(summary: Summary, failures: Iterable[Failure]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        '<meta name="color-scheme" content="light dark">\n'
        f"{element('title', 'jaxval: ', summary.last_line)}</head>\n"
        f"<body>{fragment(summary, failures, links=True)}</body></html>\n"
    )


def fragment(summary: Summary, failures: Iterable[Failure], links: bool = False) -> Markup:
    """For a notebook, where several reports share one page and so cannot have `links`."""
    title, _, subtitle = text.heading(summary.header).partition("\n")
    shown = list(itertools.islice(failures, _GROUPS_SHOWN))
    anchors = {
        (failure.group.leader.op, dtype): f"#group-{index}"
        for index, failure in reversed(list(enumerate(shown if links else ())))
        for dtype in failure.group.dtypes
    }
    hidden = len(summary.groups) - len(shown)
    grid = _grid(summary, anchors)
    told = [
        shown and element("h2", "Failures"),
        *(_group(failure, index, links) for index, failure in enumerate(shown)),
        hidden and element("p", f"results.jsonl has {text.counted(hidden, 'more group')}."),
    ]
    return element(
        "div",
        element("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8"))),
        element("h1", title),
        _faint("p", subtitle),
        element("p", summary.last_line, class_=f"verdict {summary.verdict}"),
        *(element("p", line) for line in text.verdict(summary).split("\n")),
        *(element("p", note) for note in text.notes(summary)),
        *_steps(summary.steps),
        *(grid + told if len(summary.layout_cells) <= _SMALL_GRID else told + grid),
        _environment(summary.header),
        class_="jaxval",
    )


def _steps(errors: Sequence[steps.StepError]) -> list[Markup]:
    """A bar for each step of an audit, on a logarithmic scale with the bound in the middle."""

    def bar(place: int, step: steps.StepError) -> Markup:
        decades = (
            math.log10(step.share) if step.share > 0 else _DECADES if step.failed else -math.inf
        )
        height = _DECADES + min(max(decades, 0.05 - _DECADES), _DECADES)
        label = element("title", f"{step.source}: {text.share_text(step.share)} of its bound")
        box = {"x": place, "y": f"{2 * _DECADES - height:.2f}", "height": f"{height:.2f}"}
        return element("rect", label, **box, width=0.9, class_="fail" if step.failed else "pass")

    if not (bars := list(itertools.starmap(bar, enumerate(steps.binned(errors, _MOST_BARS))))):
        return []
    chart = element(
        "svg",
        *bars,
        element("path", d=f"M0 {_DECADES}H{len(bars)}"),
        viewBox=f"0 0 {len(bars)} {2 * _DECADES}",
        preserveAspectRatio="none",
        role="img",
        class_="steps",
        **{"aria-label": "the error of each step"},
    )
    told = element("p", steps.first_wrong(errors))
    return [element("h2", "Error by layer"), told, _faint("p", _STEPS_LEGEND), chart]


def _grid(summary: Summary, anchors: dict[tuple[str, str], str]) -> list[Markup]:
    dtypes = sorted({dtype for _, dtype in summary.cells}, key=dtype_order)
    lines = sorted({(op, layout) for op, layout, _ in summary.layout_cells})
    has_layouts = any(layout for _, layout in lines)
    head = ["operator", "layout"] if has_layouts else ["operator"]
    head += [dtype.replace("_", "_\u200b") for dtype in dtypes]  # a long name may break there
    rows = []
    for op, layout in lines:
        tallies = {dtype: summary.layout_cells.get((op, layout, dtype)) for dtype in dtypes}
        cells = (_cell(tally, anchors.get((op, dtype))) for dtype, tally in tallies.items())
        rows.append(element("tr", element("th", op), has_layouts and _faint("th", layout), *cells))
    top = element("thead", element("tr", *(element("th", name) for name in head)))
    table = element("table", top, element("tbody", *rows), class_="grid")
    return [element("h2", "Cases"), _faint("p", _LEGEND), element("div", table, class_="scroll")]


def _cell(tally: Tally | None, anchor: str | None) -> Markup:
    if tally is None:
        return element("td")
    label = text.outcome(tally)
    return element(
        "td",
        _faint("span", tally.counts.total()),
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
    words = [group.pattern and element("p", group.pattern)]
    words.append(element("pre", "\n".join(filter(None, told))))
    words += [element("pre", line, class_="command", title=name) for name, line in failure.commands]
    if others := "\n".join(name for name in group.examples if name != leader.id):
        label = _faint("summary", "Some of the other cases")
        words.append(element("details", label, element("pre", others)))
    figure = group.pictured is not None and _figure(group.pictured)
    anchor = f"group-{index}" if links else None
    return element(
        "details",
        element("summary", element("b", group.title), cause),
        element("div", element("div", *words), figure, class_="columns", id=anchor),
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
        *(_faint("div", name, _map(rows)) for name, rows in maps),
        _faint("figcaption", result.id),
    )


def _map(rows: Sequence[str]) -> Markup:
    """A path for each shade, the faintest of which still stands out from the ground."""
    squares: dict[str, list[str]] = {}
    for y, row in enumerate(rows):
        for x, shade in enumerate(row):
            squares.setdefault(shade, []).append(f"M{x} {y}h1v1h-1z")
    paths = [
        element("path", d="".join(squares[shade]), opacity=f"{0.28 + 0.08 * int(shade):.2f}")
        for shade in "123456789"
        if shade in squares
    ]
    return element(
        "svg",
        *paths,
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
    summary = _faint("summary", "Device, versions and settings")
    return element("details", summary, element("table", *rows))


def _described(value: Json) -> str:
    if not isinstance(value, dict):
        return value if isinstance(value, str) else json.dumps(value)
    return ", ".join(f"{name}: {json.dumps(item)}" for name, item in value.items())

"""The options of `jaxval export --header`, and what an export prints."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from jaxval.cli import options
from jaxval.core.errors import UsageError

if TYPE_CHECKING:
    from jaxval.outside.header.selection import Room
    from jaxval.runner.settings import Settings

_FLASH, _RAM = "256K", "16K"
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}

Header = Annotated[
    bool, Option("--header", help="Also write a C header with which a device tests itself.")
]
Flash = Annotated[
    str | None,
    Option(metavar="SIZE", help=f"The most for the header's cases. By default, {_FLASH}."),
]
Ram = Annotated[
    str | None,
    Option(metavar="SIZE", help=f"The most for the outputs of one of them. By default, {_RAM}."),
]


def room(header: bool, flash: str | None, ram: str | None, settings: "Settings") -> "Room | None":
    """None if no header is asked for."""
    from jaxval.outside.header.selection import Room

    if header:
        return Room(_parse_size("flash", flash or _FLASH), _parse_size("ram", ram or _RAM))
    options.refuse({"flash": flash, "ram": ram}, "only with --header")
    options.refuse(dict(_model_options(settings)), "only with --header, or else for jaxval judge")
    return None


def export(
    folder: Path,
    settings: "Settings",
    room: "Room | None",
    attributes: list[str] | None,
    most_inputs: int | None,
) -> None:
    from jaxval import catalog
    from jaxval.outside.export import export_cases, export_header

    if room:
        header = export_header(folder, settings, room, attributes, most_inputs)
        print(
            f"wrote {header.cases:,} cases to {header.path}. On a 32-bit device they take at most "
            f"{header.flash:,} bytes of flash and {header.ram:,} of RAM",
            *(f"left out: {line}" for line in header.left_out),
            f"For likely causes, put the outputs in {folder / 'outputs'},",
            sep="\n",
        )
    else:
        count = export_cases(folder, settings, attributes, most_inputs)
        print(f"wrote {count:,} cases to {folder}. Put the outputs in {folder / 'outputs'},")
    words = ["jaxval", "judge", str(folder), *catalog.load_options(settings.operators())]
    words += (f"--{name}={value}" for name, value in _model_options(settings))
    print(f"then run: {shlex.join(words)}")


def _model_options(settings: "Settings") -> Iterator[tuple[str, str]]:
    """Those that are not at their defaults."""
    for name, value in settings.model.declared().items():
        if value != options.SHARED[name].default:
            yield name, value if isinstance(value, str) else ",".join(value)


def _parse_size(option: str, text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}) ?(?:([kmg])i?)?b?", text.strip().lower())
    if not found:
        raise UsageError(f"--{option} takes a size such as 4096, 64K or 1M, got {text!r}")
    return int(found[1]) * _UNITS[found[2] or ""]

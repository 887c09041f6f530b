"""The options that several subcommands share."""

import ast
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxval.core.errors import UsageError, require

Suite = Annotated[str, Option(help="quick, full, acl or acl-nightly.")]
Ops = Annotated[
    list[str] | None, Option("--op", metavar="OP", help="Only this operator. Repeatable.")
]
Dtypes = Annotated[
    list[str] | None, Option("--dtype", metavar="DTYPE", help="Only this dtype. Repeatable.")
]
Layouts = Annotated[
    list[str] | None, Option("--layout", metavar="LAYOUT", help="Only this layout. Repeatable.")
]
Pins = Annotated[
    list[str] | None,
    Option(
        "--pin", metavar="NAME=VALUE", help="Hold an attribute, as in kind=avg or window=(3,3)."
    ),
]
Seed = Annotated[int, Option(help="Decides every input.")]
Device = Annotated[str | None, Option(help="cpu or gpu. By default, the best one present.")]
Kernel = Annotated[
    str | None,
    Option(metavar="MODULE:FUNCTION", help="Your kernel. By default, jaxval's operators."),
]
Arrays = Annotated[
    str | None,
    Option(help="What the kernel is handed: jax, numpy or torch. By default, what it uses."),
]
OptIns = Annotated[
    list[str] | None,
    Option(
        "--opt-in",
        metavar="NAME",
        help="empty, per_channel, always_per_channel, in_place, jit, dynamic or runtime.",
    ),
]
Subnormals = Annotated[str, Option(help="any, or keep to fail a kernel that flushes them.")]
Operands = Annotated[
    str | None, Option(help="tf32 or bfloat16, if operands are narrowed on purpose.")
]
Algorithm = Annotated[str | None, Option(help="winograd or fft, for such a convolution.")]
Known = Annotated[
    Path | None, Option(metavar="FILE", help="Known failures: a pattern and a reason a line.")
]
Grid = Annotated[bool, Option("--grid", help="Also print each operator's worst error by dtype.")]


def _load(modules: list[str] | None) -> list[str] | None:
    for module in modules or ():
        from jaxval import catalog

        catalog.load(module)
    return modules


Load = Annotated[
    list[str] | None,
    Option(
        metavar="MODULE",
        callback=_load,
        help="Import this module or file first: it registers operators. Repeatable.",
    ),
]


def names(values: list[str] | None) -> tuple[str, ...]:
    """The values of a repeatable option, which may also be separated by commas."""
    return tuple(name.strip() for value in values or () for name in value.split(","))


def parse_shard(shard: str | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found:
        raise UsageError(f"--shard takes I/N, as in 1/4, got {shard!r}")
    return int(found[1]), int(found[2])


def parse_pins(pins: list[str] | None) -> dict[str, Any]:
    parsed = {}
    for pin in pins or ():
        name, equals, text = (part.strip() for part in pin.partition("="))
        require(equals, f"--pin takes NAME=VALUE, got {pin!r}")
        try:
            parsed[name] = ast.literal_eval(_SPELLINGS.get(text.lower(), text))
        except (ValueError, SyntaxError):
            parsed[name] = text
    return parsed


_SPELLINGS = {"true": "True", "false": "False", "none": "None"}

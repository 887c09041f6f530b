"""The options that several subcommands share."""

import ast
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from jaxval.core.errors import UsageError, require

if TYPE_CHECKING:
    from jaxval.runner.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])
Names = list[str] | None
"""The values of a repeatable option."""

_PIN_SPELLINGS = {"true": "True", "false": "False", "none": "None"}


def _load(modules: Names) -> Names:
    for module in modules or ():
        from jaxval import catalog
        from jaxval.targets.importing import load_module

        with catalog.registering(module):
            load_module(module)
    return modules


Device = Annotated[str | None, Option(help="cpu or gpu. By default, the best one present.")]
Kernel = Annotated[
    str | None,
    Option(metavar="MODULE:FUNCTION", help="Your kernel. By default, jaxval's operators."),
]
Arrays = Annotated[
    str | None,
    Option(help="What the kernel is handed: jax, numpy or torch. By default, what it uses."),
]
Load = Annotated[
    Names,
    Option(
        metavar="MODULE",
        callback=_load,
        help="Import this module or file first: it registers operators. Repeatable.",
    ),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")]
Grid = Annotated[bool, Option("--grid", help="Also print each operator's worst error by dtype.")]


def settings(
    suite: Annotated[str, Option(help="quick, full, acl or acl-nightly.")] = "quick",
    op: Annotated[Names, Option(metavar="NAME", help="Only this operator. Repeatable.")] = None,
    dtype: Annotated[Names, Option(metavar="NAME", help="Only this dtype. Repeatable.")] = None,
    layout: Annotated[Names, Option(metavar="NAME", help="Only this layout. Repeatable.")] = None,
    pin: Annotated[
        Names,
        Option(metavar="NAME=VALUE", help="Hold an attribute, as in kind=avg or window=(3,3)."),
    ] = None,
    opt_in: Annotated[
        Names,
        Option(
            metavar="NAME",
            help="empty, per_channel, always_per_channel, in_place, jit, dynamic or runtime.",
        ),
    ] = None,
    seed: Annotated[int, Option(help="Decides every input.")] = 0,
    size: Annotated[int, Option(help="Draw the varied programs of full so many times.")] = 1,
    load: Load = None,
    kernel: Kernel = None,
    target: Annotated[
        str | None,
        Option(
            help="A runtime's kernels: litert, litert-optimized, litert-xnnpack or onnxruntime."
        ),
    ] = None,
    arrays: Arrays = None,
    device: Device = None,
    subnormals: Annotated[
        str, Option(help="any, or keep to fail a kernel that flushes them.")
    ] = "any",
    operands: Annotated[
        str | None, Option(help="tf32 or bfloat16, if operands are narrowed on purpose.")
    ] = None,
    algorithm: Annotated[
        str | None, Option(help="winograd or fft, for such a convolution.")
    ] = None,
    known: Annotated[
        Path | None, Option(metavar="FILE", help="Known failures: a pattern and a reason a line.")
    ] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run part I of N, from 1.")] = None,
    cache: Annotated[bool, Option(help="Keep compiled programs on disk.")] = True,
    pack: Annotated[bool, Option(help="Compile several programs as one.")] = True,
    workers: Annotated[int | None, Option(help="Processes. By default, one a core.")] = None,
    timeout: Annotated[float, Option(help="Seconds that one case may take.")] = 60.0,
) -> "Settings":
    """Declares every option that goes into the settings, and builds them. See `takes`."""
    from jaxval.bounds.model import Model
    from jaxval.runner.known import load_known
    from jaxval.runner.settings import Settings

    return Settings(
        suite=suite,
        ops=names(op),
        dtypes=names(dtype),
        layouts=names(layout),
        pins=dict(map(_parse_pin, pin or ())),
        opt_in=names(opt_in),
        seed=seed,
        size=size,
        loaded=tuple(load or ()),
        kernel=kernel,
        target=target,
        arrays=arrays,
        device=device,
        model=Model(subnormals, operands, algorithm),
        known=load_known(known),
        shard=None if shard is None else _parse_shard(shard),
        cache=cache,
        pack=pack,
        workers=workers,
        timeout=timeout,
    )


_SHARED = inspect.signature(settings).parameters
EVERY_SETTING = tuple(_SHARED)


def takes(*shared: str) -> Callable[[Command], Command]:
    """Gives a command these options of `settings`. It receives them as its `**keywords`."""

    def add_options(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_SHARED[name] for name in shared]
        # Typer reads the signature, and passes everything by name.
        command.__signature__ = inspect.Signature(
            [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *added)]
        )
        return command

    return add_options


def names(values: Names) -> tuple[str, ...]:
    """The values of a repeatable option, which may also be separated by commas."""
    return tuple(name.strip() for value in values or () for name in value.split(","))


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found:
        raise UsageError(f"--shard takes I/N, as in 1/4, got {shard!r}")
    return int(found[1]), int(found[2])


def _parse_pin(pin: str) -> tuple[str, object]:
    """The value is a Python literal if it reads as one, and otherwise a word."""
    name, equals, text = (part.strip() for part in pin.partition("="))
    require(equals, f"--pin takes NAME=VALUE, got {pin!r}")
    try:
        return name, ast.literal_eval(_PIN_SPELLINGS.get(text.lower(), text))
    except (ValueError, SyntaxError):
        return name, text

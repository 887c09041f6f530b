"""The options that several subcommands share."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from jaxval.core.errors import UsageError, require

if TYPE_CHECKING:
    from jaxval.core.quantized import QuantInfo
    from jaxval.runner.settings import Settings

Word = str | None
Names = list[str] | None
"""The values of a repeatable option."""

QINFO = "SCALE,ZERO_POINT"
_SPELLINGS = {"true": "True", "false": "False", "none": "None"}


class Shared(NamedTuple):
    type: object
    default: object
    help: str
    metavar: str | None = None


_OPT_INS = (
    "empty, per_channel, always_per_channel, in_place, jit, dynamic or runtime. "
    "With --spec: nonfinite, overflow or jit."
)
_TARGETS = "A runtime's kernels: litert, litert-optimized, litert-xnnpack or onnxruntime."
_TRADES = "bfloat16-steps, float16-steps, float8-sums, fast-math or any-ties. Repeatable."
KERNEL_HELP = "Your kernel. By default, jaxval's operators."
_LOAD = "Import this module or file first: it registers operators. Repeatable."
_ARRAYS = "What the kernel is handed: jax, numpy or torch. By default, what it uses."
SHARED = {
    "suite": Shared(str, "quick", "quick, full, acl or acl-nightly."),
    "op": Shared(Names, None, "Only this operator. Repeatable.", "NAME"),
    "dtype": Shared(Names, None, "Only this dtype; int8 and uint8 are codes. Repeatable.", "NAME"),
    "layout": Shared(Names, None, "Only this layout. Repeatable.", "NAME"),
    "pin": Shared(Names, None, "Hold an attribute, as in kind=avg or window=(3,3).", "NAME=VALUE"),
    "opt_in": Shared(Names, None, _OPT_INS, "NAME"),
    "assume": Shared(Names, None, "What holds of all inputs: finite or contiguous.", "NAME"),
    "shape": Shared(Names, None, "Input shapes, as in 5x77,77x3. Repeatable.", "SHAPES"),
    "model": Shared(Path | None, None, "Test the layers of this .onnx or .tflite file.", "FILE"),
    "seed": Shared(int, 0, "Decides every input."),
    "size": Shared(int, 1, "Cover the space so many times in full."),
    "load": Shared(Names, None, _LOAD, "MODULE"),
    "kernel": Shared(Word, None, KERNEL_HELP, "MODULE:FUNCTION"),
    "target": Shared(Word, None, _TARGETS),
    "arrays": Shared(Word, None, _ARRAYS),
    "device": Shared(Word, None, "cpu or gpu. By default, the best one present."),
    "subnormals": Shared(str, "any", "any, or keep to fail a kernel that flushes them."),
    "operands": Shared(Word, None, "tf32 or bfloat16, if operands are narrowed on purpose."),
    "algorithm": Shared(Word, None, "winograd or fft, for such a convolution."),
    "allow": Shared(Names, None, _TRADES, "TRADE"),
    "known": Shared(Path | None, None, "Known failures: a pattern and a reason a line.", "FILE"),
    "shard": Shared(Word, None, "Run part I of N, from 1.", "I/N"),
    "cache": Shared(bool, True, "Keep compiled programs on disk."),
    "pack": Shared(bool, True, "Compile several programs as one."),
    "workers": Shared(int | None, None, "Processes. By default, one a core."),
    "timeout": Shared(float, 60.0, "Seconds that one case may take."),
}
"""The options that go into the settings."""
Out = Annotated[Path | None, Option(metavar="DIR", help="A new folder for the results.")]
ModelInputs = Annotated[
    Names,
    Option(
        metavar="NAME=FILE.npy", help="An input of the model. Repeatable. The others are generated."
    ),
]
Grid = Annotated[bool, Option("--grid", help="Also print each operator's worst error by dtype.")]


def settings(given: Mapping[str, Any], model_inputs: Names = None) -> "Settings":
    """From the `SHARED` options that a command has received. The others have their defaults."""
    from jaxval.cli.arrays import named_arrays
    from jaxval.runner.settings import settings_from_arguments

    require(given.get("model") or not model_inputs, "--input: only with --spec or --model")
    values = parsed(given)
    values["model_inputs"] = named_arrays(model_inputs or ())
    return settings_from_arguments(
        names(values["op"]) or None,
        values["kernel"],
        values | {"dtypes": names(values["dtype"]) or None},
        layouts=names(values["layout"]),
        pins=dict(map(_parse_pin, values["pin"] or ())),
        size=values["size"],
        loaded=tuple(values["load"] or ()),
        shard=values["shard"],
    )


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """All the `SHARED` options, with those that `jaxval.check` has as it takes them."""
    values: dict[str, Any] = {name: option.default for name, option in SHARED.items()}
    values |= given
    values |= {name: names(values[name]) for name in ("opt_in", "allow", "assume")}
    values["shapes"] = list(map(_parse_shapes, values["shape"] or ())) or None
    values["shard"] = None if values["shard"] is None else _parse_shard(values["shard"])
    return values


def refuse(given: Mapping[str, object], why: str) -> None:
    """Each option of which `given` says that it was used is bad usage."""
    flags = [f"--{name.replace('_', '-')}" for name, is_used in given.items() if is_used]
    require(not flags, f"{', '.join(flags)}: {why}")


def takes[Command: Callable[..., None]](*shared: str) -> Callable[[Command], Command]:
    """Gives a command these `SHARED` options. It receives them as its `**shared`."""

    def add_options(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        # Typer reads the signature, and passes everything by name.
        command.__signature__ = inspect.Signature([*own, *map(_parameter, shared)])
        return command

    return add_options


def _parameter(name: str) -> inspect.Parameter:
    kind, default, help, metavar = SHARED[name]
    option = Option(help=help, metavar=metavar, callback=_load if name == "load" else None)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def names(values: Names) -> tuple[str, ...]:
    """The values of a repeatable option, which may also be separated by commas."""
    return tuple(name.strip() for value in values or () for name in value.split(","))


def _load(modules: Names) -> Names:
    for module in modules or ():
        from jaxval import catalog
        from jaxval.targets.importing import load_module

        with catalog.registering(module):
            load_module(module)
    return modules


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found:
        raise UsageError(f"--shard takes I/N, as in 1/4, got {shard!r}")
    return int(found[1]), int(found[2])


def _parse_shapes(text: str) -> list[tuple[int, ...]]:
    """A case id joins its shapes with underscores, and so may this."""
    words = re.split(r"\s*[,_]\s*", text.strip().lower())
    is_valid = all(re.fullmatch(r"\d{1,18}(\s*x\s*\d{1,18})*|scalar", word) for word in words)
    require(is_valid, f"--shape takes a shape for each input, as in 5x77,77x3, got {text!r}")
    return [tuple(map(int, re.findall(r"\d+", word))) for word in words]


def _parse_pin(pin: str) -> tuple[str, object]:
    """The value is a Python literal if it reads as one, and otherwise a word."""
    name, equals, text = (part.strip() for part in pin.partition("="))
    require(equals, f"--pin takes NAME=VALUE, got {pin!r}")
    try:
        return name, literal(text)
    except ValueError:
        return name, text


def literal(text: str) -> object:
    """A Python literal, with true, false and none in any letter case. Or else a ValueError."""
    try:
        return ast.literal_eval(_SPELLINGS.get(text.lower(), text))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def parse_qinfo(text: str | None) -> "QuantInfo | None":
    from jaxval.core.quantized import QuantInfo

    if not text:
        return None
    try:
        scale, zero_point = map(float, text.split(","))
    except ValueError:
        raise UsageError(f"a quantization is given as {QINFO}, got {text!r}") from None
    return QuantInfo(scale, zero_point)

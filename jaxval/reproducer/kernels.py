"""The ways in which a script can come by its kernel. Each defines `run(*inputs)`."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.catalog import is_chain
from jaxval.core.case import CALL, IN_PLACE, RUNTIME
from jaxval.core.privacy import public
from jaxval.core.quantized import HostTensor, QArray, QuantInfo
from jaxval.reproducer import copying
from jaxval.reproducer.literals import value_source
from jaxval.reproducer.syntax import Unwritable, is_public
from jaxval.targets.direct import Target
from jaxval.targets.naming import split_name
from jaxval.verdict.contract import as_returned

_REAL_TYPES = (
    'if real := sys.modules.get("jaxval"):  # the kernel knows the real types\n'
    "    QArray, QuantInfo = real.QArray, real.QuantInfo"
)


@dataclass(frozen=True)
class KernelSource:
    origin: str
    """What the reader should know of where the kernel comes from."""
    library: str
    inputs: tuple[HostTensor, ...]
    """As the kernel is handed them."""
    statements: list[str]
    copy: str = ""
    """The user's own source, which goes before the statements."""
    is_public: bool = True
    is_doubtful: bool = False
    """Whether it may be another kernel than the one that failed."""


def copied(target: Target, saved: SavedCase) -> KernelSource:
    if target.interface.own or hasattr(target.kernel, "convention"):
        raise Unwritable("jaxval made it")
    copy, expression = copying.copy_of(target.kernel)
    if not copy and saved.address:
        raise Unwritable("it has no source of the user's, and its name says it all")
    bound = target.kernel.keywords if isinstance(target.kernel, functools.partial) else {}
    plain = {name: value for name, value in bound.items() if copying.is_plain(value)}
    given = f"under_test = imported(sys.argv[1]{_keywords(plain)})\n{_real_types(saved)}".strip()
    given = given.replace("\n", "\n    ")
    statements = [
        f"if sys.argv[1:]:\n    {given}\nelse:\n    under_test = {expression}",
        _run(target, saved),
    ]
    return KernelSource(
        "The kernel's source is copied below. To try another, give MODULE:FUNCTION.",
        target.device.library,
        target.interface.widened(saved.call.inputs),
        statements,
        copy,
        all(map(is_public, [copy, *statements])),
    )


def by_name(target: Target, saved: SavedCase) -> KernelSource:
    address = saved.address
    is_in_ops = not (target.operator.implementation or is_chain(target.operator.name))
    if target.interface.own and is_in_ops:
        address = f"jaxval.ops:{target.operator.name}"
    if address is None or hasattr(target.kernel, "convention"):
        raise Unwritable("no name leads to it")
    source, path, keywords = split_name(address)
    if source.endswith(".py") and (Path(source).is_absolute() or public(source) != source):
        source = Path(source).name
    bound = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    name = f"{source}:{path}({bound})" if bound else f"{source}:{path}"
    statements = [
        f"under_test = imported(sys.argv[1] if sys.argv[1:] else {name!r}{_keywords(keywords)})\n"
        f"{_real_types(saved)}".strip(),
        _run(target, saved),
    ]
    return KernelSource(
        "The kernel is imported by name: run this where its module is found.",
        target.device.library,
        target.interface.widened(saved.call.inputs),
        statements,
        is_public=all(map(is_public, statements)),
    )


def recorded(saved: SavedCase) -> KernelSource:
    output = as_returned(saved.outputs)
    return KernelSource(
        "The kernel is out of reach: `run` returns what it gave. Call it there instead.",
        "numpy",
        saved.call.inputs,
        [f"RECORDED = {value_source(output)}", "def run(*inputs):\n    return RECORDED"],
    )


def _keywords(keywords: dict[str, object]) -> str:
    return "".join(f", {name}={value_source(value)}" for name, value in keywords.items())


def _real_types(saved: SavedCase) -> str:
    values = (*saved.call.inputs, *saved.call.attrs.values())
    return _REAL_TYPES if any(isinstance(v, QArray | QuantInfo) for v in values) else ""


def _run(target: Target, saved: SavedCase) -> str:
    """A `run` that calls the kernel just as the harness did."""
    mode = saved.result.case.program.mode if saved.result.case else CALL

    def spell(value: object, name: str = "") -> str:
        for position, tensor in enumerate(saved.call.inputs):
            if value is tensor:
                return f"inputs[{position}]"
        is_tensor = mode == RUNTIME and name in target.operator.runtime
        return value_source(np.array(value, np.int32) if is_tensor else value)

    def spelled(*args: object, **kwargs: object) -> str:
        named = [f"{name}={spell(value, name)}" for name, value in kwargs.items()]
        return f"under_test({', '.join([*map(spell, args), *named])})"

    # The interface calls `spelled` as it would the kernel, which gives the text of that call.
    text = target.interface.invoke(spelled, target.operator, saved.call)
    definition = f"def run(*inputs):\n    return {text}"
    if target.device.library != "jax" or mode == CALL:
        return definition
    decorator = "@jax.jit(donate_argnums=0)" if mode == IN_PLACE else "@jax.jit"
    return f"{decorator}\n{definition}"

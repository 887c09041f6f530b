"""What a kernel takes, as read from its signature and its code."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxval.catalog import Operator
from jaxval.catalog.record import QUANTIZATION
from jaxval.core.call import Call
from jaxval.core.errors import UsageError, require, unknown
from jaxval.targets.libraries import library_used_by

Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Interface:
    attributes: frozenset[str]
    """The attributes that the kernel names."""
    arrays: str = "jax"
    own: bool = False
    """Whether it is the operator's own implementation."""
    required_inputs: int = 0
    most_inputs: int = sys.maxsize
    keyword_inputs: tuple[str, ...] = ()
    """The last inputs, if the kernel takes them by keyword only."""
    unnamed_extras: frozenset[str] = frozenset()
    """The operator's `extras` that the kernel takes through `**attrs` alone."""

    def invoke(self, kernel: Kernel, operator: Operator, call: Call, **replaced: Any) -> Any:
        """Calls `kernel` with the attributes that it names, or the `replaced` ones."""
        attrs = {name: value for name, value in call.attrs.items() if name in self.attributes}
        for name in self.unnamed_extras:
            if attrs[name] == operator.defaults[name]:
                del attrs[name]
        qinfo = operator.output_qinfo(call)
        if not self.own:
            attrs = {n: v for n, v in attrs.items() if v is not None or n not in QUANTIZATION}
            attrs |= {"out_qinfo": qinfo} if qinfo and "out_qinfo" in self.attributes else {}
        positional = self.most_inputs - len(self.keyword_inputs)
        attrs |= dict(zip(self.keyword_inputs, call.inputs[positional:]))
        return kernel(*call.inputs[:positional], **attrs | replaced)


def own_interface(operator: Operator) -> Interface:
    return Interface(frozenset(operator.attribute_names), own=True)


def inspect_kernel(kernel: Kernel, operator: Operator, arrays: str | None) -> Interface:
    require(callable(kernel), f"kernel must be callable, got {type(kernel).__name__}")
    arrays = arrays or library_used_by(kernel)
    needed = sum(
        p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in operator.input_parameters
    )
    try:
        parameters = inspect.signature(getattr(kernel, "forward", kernel)).parameters
    except ValueError:  # a built-in that does not tell
        return Interface(frozenset(), arrays, most_inputs=max(needed, 1))
    kinds = {p.kind for p in parameters.values()}
    named = {
        n for n, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds
    attributes = frozenset(n for n in operator.attribute_names if takes_all or n in named)
    extras = attributes.intersection(operator.extras) - named
    input_names = [p.name for p in operator.input_parameters]
    others = [p for p in parameters.values() if p.name not in attributes]
    positional = [p for p in others if p.kind <= p.POSITIONAL_OR_KEYWORD]
    by_keyword = [p for p in others if p.kind == p.KEYWORD_ONLY and p.name in input_names]
    is_variadic = operator.input_parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL
    inputs = positional[: None if is_variadic else len(input_names)] + by_keyword
    for p in others:
        if (
            p not in inputs
            and p.default is p.empty
            and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ):
            raise unknown(
                f"{operator.name} argument", p.name, [*input_names, *operator.attribute_names]
            )
    required = sum(p.default is p.empty for p in inputs)
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return Interface(attributes, arrays, required_inputs=required, unnamed_extras=extras)
    require(
        len(inputs) >= needed,
        f"the kernel takes {len(inputs)} arrays, but {operator.name} has {', '.join(input_names)}",
    )
    return Interface(
        attributes, arrays, False, required, len(inputs), tuple(p.name for p in by_keyword), extras
    )


def load_kernel(name: str) -> Kernel:
    """The function that `module:function` or `file.py:function` names."""
    source, _, attribute = name.rpartition(":")
    require(source and attribute, f"kernel must be given as MODULE:FUNCTION, got {name!r}")
    found: Any = load_module(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [n for n in dir(found) if n[0] != "_" and callable(getattr(found, n))]
            raise unknown(f"function of {source}", part, public)
        found = getattr(found, part)
    return found


def load_module(source: str) -> Any:
    """A module by name, the working directory included, or by the path of its file."""
    folder = os.getcwd()
    if source.endswith(".py"):
        require(Path(source).is_file(), f"there is no file {source}")
        folder, source = str(Path(source).resolve().parent), Path(source).stem
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return import_module(source)
    except (Exception, SystemExit) as error:
        frames = [
            f
            for f in traceback.extract_tb(error.__traceback__)[1:]
            if "importlib" not in f.filename
        ]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise UsageError(
            f"cannot import {source}: {type(error).__name__}: {error}{place}"
        ) from error


def kernel_name(kernel: Kernel | str) -> str:
    if isinstance(kernel, str):
        return kernel
    named: Any = kernel if hasattr(kernel, "__name__") else getattr(kernel, "func", type(kernel))
    module = getattr(named, "__module__", None) or type(named).__module__
    return f"{module}:{getattr(named, '__qualname__', getattr(named, '__name__', '?'))}"

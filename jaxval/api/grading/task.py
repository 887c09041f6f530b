"""What is to be graded, in plain values that a worker can be sent."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxval.core.errors import UsageError, require
from jaxval.targets.naming import split_name, with_member

# KernelBench's names.
SPEC_CLASS, KERNEL_CLASS = "Model", "ModelNew"
GET_INPUTS, GET_INIT_INPUTS = "get_inputs", "get_init_inputs"

_LOADING_IN_CALLS = 3
_LEAST_OWN_SECONDS = 60.0


class Arguments(NamedTuple):
    positional: tuple[object, ...] = ()
    keywords: Mapping[str, object] = {}
    refilled: tuple[int, ...] = ()
    """The positions, among the arrays, of given ones that get every fill as well."""


@dataclass(frozen=True)
class Task:
    """The names are those that the user wrote, and so may be a file alone."""

    spec: str
    kernel: str | None = None
    """By default it is in the spec's file."""
    inputs: Arguments | str | None = None
    """The arguments, or the name of what gives them. By default, the spec file's `get_inputs`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keywords of `check_function`."""
    shard: tuple[int, int] | None = None

    @property
    def spec_name(self) -> str:
        return with_member(self.spec, SPEC_CLASS)

    @property
    def kernel_name(self) -> str:
        source, member, _ = split_name(self.spec_name)
        require(
            self.kernel or member == SPEC_CLASS, f"--spec {self.spec} needs a --kernel to check"
        )
        return with_member(self.kernel or source, KERNEL_CLASS if member == SPEC_CLASS else member)

    @property
    def sources(self) -> tuple[str, str]:
        """The module or the file of the spec, and that of the kernel."""
        return split_name(self.spec_name)[0], split_name(self.kernel_name)[0]

    @property
    def is_one_file(self) -> bool:
        spec, kernel = self.sources
        return Path(spec).resolve() == Path(kernel).resolve()

    @property
    def mentions_torch(self) -> bool:
        """A guess, from names and text alone."""
        with contextlib.suppress(OSError, UsageError):
            return any("torch" in each or b"torch" in _text_of(each) for each in self.sources)
        return False

    @property
    def loading_seconds(self) -> float:
        """For the kernel's import, and again for its construction. Either may compile it."""
        return _LOADING_IN_CALLS * self.options["timeout"]

    @property
    def own_seconds(self) -> float:
        """For each stretch in which jaxval or the spec works, and the kernel does not."""
        return max(self.loading_seconds, _LEAST_OWN_SECONDS)


def _text_of(source: str) -> bytes:
    file = Path(source if source.endswith(".py") else f"{source.replace('.', '/')}.py")
    return file.read_bytes() if file.is_file() else b""

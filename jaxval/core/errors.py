"""The errors of users and of kernels, and the wording of "did you mean"."""

import difflib
from collections.abc import Iterable

KERNEL_ERRORS = (Exception, SystemExit)
"""What a kernel may raise without ending the run."""


class UsageError(ValueError):
    """A bad argument, configuration or file. The message names the cause."""


class TranslationError(RuntimeError):
    """jaxval has misread a spec. It is jaxval's own fault, and says nothing of the kernel."""


def unknown(argument: str, value: object, valid: Iterable[str], meant: str = "") -> UsageError:
    """The error for a name outside `valid`, with the nearest one where it looks like a typo."""
    names = {name.lower(): name for name in valid}
    near = difflib.get_close_matches(str(value).lower(), names, n=1, cutoff=0.5)
    meant = meant or (names[near[0]] if near else "")
    hint = f" Did you mean {meant!r}?" if meant else ""
    listing = ", ".join(names.values()) or "none"
    return UsageError(f"unknown {argument} {value!r}.{hint} Valid: {listing}")


def choose(argument: str, value: object, valid: Iterable[str]) -> str:
    """`value`, if it is one of the `valid` names."""
    names = list(valid)
    if not isinstance(value, str) or value not in names:
        raise unknown(argument, value, names)
    return value


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


class Violation(Exception):
    """A kernel broke its contract in some way other than wrong values."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

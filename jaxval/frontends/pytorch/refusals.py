"""What a PyTorch spec may not do, and the line that does it."""

import traceback
from pathlib import Path

import torch

from jaxval.core.errors import UsageError

RANDOM = ", which draws random numbers (`.eval()` turns a module's dropout off)"
VALUES_DECIDE = ", which lets the values of an input decide a shape or a branch"
LEAVES_PYTORCH = ", which takes the values of an input out of PyTorch"

_TORCH = str(Path(torch.__file__).parent)
_OURS = str(Path(__file__).parents[1])
_FRONT = str(Path(__file__).with_name("front.py"))


class Unsupported(UsageError):
    def __init__(self, operator: str, why: str) -> None:
        super().__init__(f"jaxval has no error model for {operator}{why}, from {spec_line()}")


def spec_line() -> str:
    """The innermost line of the user's that is running, or else of one of PyTorch's modules."""
    found = ""
    for frame, line in traceback.walk_stack(None):
        file, function = frame.f_code.co_filename, frame.f_code.co_qualname
        if file == _FRONT:
            break
        if function == "_engine_run_backward":
            return found or "the backward pass"
        if file.startswith((_TORCH, _OURS)) or frame.f_globals.get("__name__") == "contextlib":
            is_telling = function.endswith(".forward") and not found
            found = f"{file}:{line} ({function})" if is_telling else found
        else:
            return f"{file}:{line} ({function})"
    return found or "the spec itself"

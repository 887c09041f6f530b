"""What a PyTorch spec may not do, and the line that does it."""

import itertools
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from jaxval.core.errors import UsageError

RANDOM = ", which draws random numbers (`.eval()` turns a module's dropout off)"
VALUES_DECIDE = ", which lets the values of an input decide a shape or a branch"
LEAVES_PYTORCH = ", which takes the values of an input out of PyTorch"

_TORCH = str(Path(torch.__file__).parent)
_OURS = str(Path(__file__).parents[1])
# The files from which a user's function is called.
_CALLERS = [str(Path(__file__).parent / name) for name in ("front.py", "stepping/whole.py")]


class Unsupported(UsageError):
    def __init__(self, operator: str, why: str) -> None:
        super().__init__(f"jaxval has no error model for {operator}{why}, from {spec_line()}")
        self.operator, self.why = operator, why


def running_frames() -> Iterator[FrameType]:
    """Those within the user's function, the innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return itertools.takewhile(lambda frame: frame.f_code.co_filename not in _CALLERS, frames)


def spec_line(otherwise: str = "the spec itself") -> str:
    """The innermost line of the user's that is running, or else of one of PyTorch's modules."""
    found = ""
    for frame in running_frames():
        file, line, function = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname
        if function == "_engine_run_backward":
            return found or "the backward pass"
        if file.startswith((_TORCH, _OURS)) or frame.f_globals.get("__name__") == "contextlib":
            is_telling = function.endswith(".forward") and not found
            found = f"{file}:{line} ({function})" if is_telling else found
        else:
            return f"{file}:{line} ({function})"
    return found or otherwise

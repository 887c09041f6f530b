"""Arrays and text as Python source."""

import base64
import textwrap
import zlib
from typing import Any

import numpy as np

_MOST_READABLE = 256
_WIDTH = 92
_NOT_LITERAL = {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf"}


def dtype_source(dtype: np.dtype[Any]) -> str:
    package = dtype.type.__module__.partition(".")[0]
    return f"{'np' if package == 'numpy' else package}.{dtype.type.__name__}"


@np.errstate(all="ignore")
def array_source(array: np.ndarray) -> str:
    """As decimals if it is small and they give back every bit, and otherwise packed."""
    dtype = dtype_source(array.dtype)
    if array.size <= _MOST_READABLE and array.dtype.kind != "c":
        numbers = list(map(_shortest, array.reshape(-1)))
        if np.array(numbers, array.dtype).tobytes() == array.tobytes():
            text = ", ".join(map(number_source, numbers))
            reshape = f".reshape({array.shape})" * (array.ndim != 1)
            return f"np.array([{_folded(text)}], {dtype}){reshape}"
    return f"unpacked({packed(array.tobytes())}, {dtype}, {array.shape})"


def number_source(number: Any) -> str:
    return _NOT_LITERAL.get(repr(number), repr(number))


def packed(data: bytes) -> str:
    text = base64.b64encode(zlib.compress(data)).decode()
    lines = (f'    "{text[i : i + _WIDTH]}"\n' for i in range(0, len(text), _WIDTH))
    return f"\n{''.join(lines)}".rstrip()


def comment(text: str) -> str:
    """Whatever `text` holds, none of it can end the comment."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _shortest(number: Any) -> Any:
    if number != number:
        return np.nan  # the one NaN that can be spelled
    is_long = isinstance(number, np.float32 | np.float16)
    return float(str(number)) if is_long else number.item()


def _folded(text: str) -> str:
    if len(text) <= _WIDTH // 2:
        return text
    lines = textwrap.wrap(text, _WIDTH, break_on_hyphens=False)
    return "".join(f"\n    {line}" for line in lines) + "\n"

"""Arrays and text as Python source."""

import base64
import textwrap
import zlib

import numpy as np

from jaxval.core.quantized import QArray, QuantInfo
from jaxval.reproducer.syntax import Unwritable

_MOST_READABLE = 256
_WIDTH = 92
_NUMERIC_KINDS = "biufcV"  # the floats of ml_dtypes are of the kind V
_NOT_LITERAL = {"nan": "np.nan", "inf": "np.inf", "-inf": "-np.inf"}


def value_source(value: object) -> str:
    """A tensor or an attribute of a case."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC_KINDS:
        source = array_source(np.asarray(value))
        return f"{source}[()]" if isinstance(value, np.generic) else source
    if isinstance(value, QArray | QuantInfo):
        fields = (f"{name}={value_source(each)}" for name, each in vars(value).items())
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple | list):
        items = ", ".join(map(value_source, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if value is None or isinstance(value, int | float | str):
        return _NOT_LITERAL.get(repr(value), repr(value))
    raise Unwritable(f"a {type(value).__name__} has no literal")


def dtype_source(dtype: np.dtype) -> str:
    package = dtype.type.__module__.partition(".")[0]
    return f"{'np' if package == 'numpy' else package}.{dtype.type.__name__}"


@np.errstate(all="ignore")
def array_source(array: np.ndarray) -> str:
    """As decimals if it is small and they give back every bit, and otherwise packed."""
    dtype = dtype_source(array.dtype)
    if array.size <= _MOST_READABLE and array.dtype.kind != "c":
        numbers = list(map(_shortest, array.reshape(-1)))
        if np.array(numbers, array.dtype).tobytes() == array.tobytes():
            text = ", ".join(map(value_source, numbers))
            reshape = "" if array.ndim == 1 else f".reshape({array.shape})"
            return f"np.array([{_folded(text)}], {dtype}){reshape}"
    text = base64.b64encode(zlib.compress(array.tobytes())).decode()
    lines = "".join(f'\n    "{text[i : i + _WIDTH]}"' for i in range(0, len(text), _WIDTH))
    return f"unpacked({lines}, {dtype}, {array.shape})"


def quoted(text: str) -> str:
    """A string that reads as the lines of `text` do, if any can."""
    is_readable = text.replace("\n", "").replace("\t", "").isprintable()
    quotes = [quote for quote in ("'''", '"""') if quote not in text and is_readable]
    return f"r{quotes[0]}\n{text}\n{quotes[0]}" if quotes else repr(text)


def comment(text: str) -> str:
    """Whatever `text` holds, none of it can end the comment."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _shortest(number: np.generic) -> object:
    """The Python number with the fewest digits that rounds back to `number`."""
    if number != number:
        return np.nan  # the one NaN that can be spelled
    is_long = isinstance(number, np.float32 | np.float16)
    return float(str(number)) if is_long else number.item()


def _folded(text: str) -> str:
    if len(text) <= _WIDTH // 2:
        return text
    lines = textwrap.wrap(text, _WIDTH, break_on_hyphens=False)
    return "".join(f"\n    {line}" for line in lines) + "\n"

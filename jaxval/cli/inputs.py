"""Reads the values of `--input`."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxval.api.grading.task import Arguments
from jaxval.cases.inputs import Input
from jaxval.cli.arrays import loaded
from jaxval.cli.options import literal
from jaxval.core.errors import UsageError, choose, require

_KEYWORD = re.compile(r"\s*(\w+)\s*=(.*)", re.DOTALL)
_DESCRIPTION = re.compile(r"(?:torch\.|jnp\.|np\.)?(\w+)\s*\[([^][]*)\]\s*(?::(.*))?")
_FLAGS, _LIMITS = ("positive", "mutable"), ("within", "below")
_FORMS = "it is no description such as float32[rows,128], no Python literal and no .npy file"


def parse_inputs(words: Iterable[str]) -> Arguments:
    positional, keywords = [], {}
    for word in words:
        try:
            if (found := _KEYWORD.fullmatch(word)) and found[1].isidentifier():
                require(found[1] not in keywords, f"{found[1]} is given twice")
                keywords[found[1]] = _value(found[2].strip(), may_be_word=True)
            else:
                positional.append(_value(word.strip(), may_be_word=False))
        except UsageError as error:
            raise UsageError(f"--input {word}: {error}") from None
    return Arguments(tuple(positional), keywords)


def _value(text: str, may_be_word: bool) -> object:
    if text.lower().endswith(".npy"):
        return loaded(Path(text))
    if found := _DESCRIPTION.fullmatch(text):
        dtype, sizes, conditions = found.groups()
        shape = (
            list(map(_size, sizes.strip().removesuffix(",").split(","))) if sizes.strip() else []
        )
        return Input(
            shape, dtype, **dict(map(_condition, conditions.split(":") if conditions else ()))
        )
    for read in (literal, float):  # inf and nan are no literals
        with contextlib.suppress(ValueError):
            return read(text)
    require(may_be_word and text.isidentifier(), _FORMS)
    return text


def _size(text: str) -> int | str:
    return int(text) if text.strip().isdecimal() else text.strip()


def _condition(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if choose("condition", name, (*_FLAGS, *_LIMITS)) in _FLAGS:
        require(not equals, f"{name} takes no value")
        return name, True
    if name == "below":
        return name, _size(value)
    try:
        ends = [end.strip().lower() for end in value.strip("()").split(",")]
        low, high = (None if end in ("", "none") else float(end) for end in ends)
    except ValueError:
        raise UsageError("within takes LOW,HIGH, and either may be left out") from None
    return name, (low, high)

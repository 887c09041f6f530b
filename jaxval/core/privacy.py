"""Keeps this machine's paths and environment out of the files that people pass on."""

import os
import re
from pathlib import Path, PurePosixPath

# A shorter value, such as `1` or `bfloat16`, is no secret and may stand in a text by chance.
_SHORTEST_SECRET = 9
_PATH = re.compile(
    r"""(?<=["'])/[^"'\n/]+/[^"'\n]*(?=["'])"""  # within quotes, a path may hold spaces
    r"""|(?:(?<=file://)|(?<![\w.)\]/<*?~}]))/[\w.~@+-]+(?:/[\w.~@+-]+)+"""
)
_LIBRARY_FOLDER = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")


def public(text: str) -> str:
    """`text` with `$NAME` for each value of the environment, and with no absolute path."""
    values = {value: name for name, value in os.environ.items() if len(value) >= _SHORTEST_SECRET}
    secrets = sorted((v for v in values if v in text and not _is_place(v)), key=len, reverse=True)
    for secret in secrets:
        text = text.replace(secret, f"${values[secret]}")
    return without_paths(text)


def without_paths(text: str) -> str:
    return _PATH.sub(lambda found: short_path(found[0]), text)


def short_path(path: str | os.PathLike[str]) -> str:
    """From its package or the working directory if it lies in one, and otherwise just its name."""
    text, here = os.fspath(path), Path.cwd()
    if library := _LIBRARY_FOLDER.match(text):
        return text[library.end() :]
    whole = PurePosixPath(text)
    if not whole.is_absolute() and ".." not in whole.parts:
        return text
    is_inside = whole.is_relative_to(here) and here != here.parent
    return str(whole.relative_to(here)) if is_inside else f".../{whole.name}"


def _is_place(value: str) -> bool:
    """A folder reads better shortened, as any path is, than as `$PWD`."""
    return value.startswith("/") and value.count("/") > 1 and os.path.exists(value)

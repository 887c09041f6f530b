"""Keeps this machine's paths and environment out of the files that people pass on."""

import os
import re
from pathlib import Path, PurePosixPath

# A shorter value, such as `1` or `bfloat16`, is no secret and may stand in a text by chance.
SHORTEST_SECRET = 9
# A variable whose name says that it is a secret is hidden even if it is shorter.
_NAME_OF_A_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL")
_SHORTEST_NAMED_SECRET = 5
_PATH = re.compile(
    r"""(?<=["'])(/[^"'\n/]+/[^"'\n]*)(?=["'])"""  # within quotes, a path may hold spaces
    # Otherwise it starts a word, or follows a compiler's flag such as -I.
    r"""|(?:(?<=file://)|(?<![\w.)\]/<*?~}]))(?:-[A-Za-z]+)?(/[\w.~@+-]+(?:/[\w.~@+-]+)+)"""
)
_LIBRARY_FOLDER = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")


def public(text: str) -> str:
    """`text` with `$NAME` for each value of the environment, and with no absolute path."""
    secrets = {}
    for name, value in os.environ.items():
        shortest = _SHORTEST_NAMED_SECRET if _NAME_OF_A_SECRET.search(name) else SHORTEST_SECRET
        if len(value) >= shortest:
            # A message may hold the value itself, or the inside of its repr as text or as bytes.
            for spelling in (value, repr(value)[1:-1], repr(os.fsencode(value))[2:-1]):
                if spelling in text and not _is_place(value):
                    secrets[spelling] = name
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, f"${secrets[secret]}")
    return without_paths(text)


def without_paths(text: str) -> str:
    def shortened(found: re.Match[str]) -> str:
        path = found[1] or found[2]
        return found[0].removesuffix(path) + short_path(path)

    return _PATH.sub(shortened, text)


def short_path(path: str | os.PathLike[str]) -> str:
    """A path relative to its installed package or the working directory, or else just its name."""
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

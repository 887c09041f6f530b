"""Reads the lists that people write by hand."""

from collections.abc import Iterator
from pathlib import Path

from jaxval.core.errors import UsageError, require


def numbered_lines(path: Path, what: str, most_mebibytes: int) -> Iterator[tuple[int, str]]:
    """Each line, stripped, after its number. `what` says what the file lists."""
    limit = most_mebibytes * 2**20
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
        require(len(content) <= limit, f"{path} is over {most_mebibytes} MiB, the most for {what}")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the {what} in {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (byte {error.start}): save it so") from None
    return enumerate(map(str.strip, text.splitlines()), 1)

"""Reads the .npy files that `--input` names."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxval.core import npy
from jaxval.core.errors import UsageError, Violation, require


def named_arrays(words: Iterable[str]) -> dict[int | str, np.ndarray]:
    """From NAME=FILE. A file that is given alone goes by its position."""
    arrays: dict[int | str, np.ndarray] = {}
    for position, word in enumerate(words):
        name, equals, file = (part.strip() for part in word.partition("="))
        is_named = equals and not Path(word).is_file()
        try:
            require(not (is_named and name in arrays), f"{name} is given twice")
            arrays[name if is_named else position] = loaded(Path(file if is_named else word))
        except UsageError as error:
            raise UsageError(f"--input {word}: {error}") from None
    return arrays


def loaded(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            header = npy.read_header(file, os.fstat(file.fileno()).st_size)
            require(header.dtype.kind != "V", "the file does not name its dtype")
            return npy.read_values(file, header)
    except OSError as error:
        raise UsageError(f"cannot read the file: {error.strerror}") from None
    except Violation as violation:
        raise UsageError(f"the file {violation.detail}") from None

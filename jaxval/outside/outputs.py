"""Reads an output that a program left as a file."""

from pathlib import Path, PurePosixPath

import numpy as np

from jaxval.cases.saved import portable
from jaxval.core import npy
from jaxval.core.call import OutputSpec
from jaxval.core.errors import Violation
from jaxval.outside.manifest import inside

MISSING = "missing output"


def read_output(folder: Path, name: str, spec: OutputSpec) -> np.ndarray:
    """The array in the .npy file `name`, or in the raw .bin file beside it.

    Raises a Violation that names the file, or NotImplementedError if there is an .unsupported one.
    """
    names = [str(PurePosixPath(name).with_suffix(s)) for s in (".npy", ".bin", ".unsupported")]
    found = [each for each in names if inside(folder, each).is_file()]
    if not found:
        raise Violation(MISSING, f"{names[0]} is missing, and so is {names[1]}")
    if len(found) > 1:
        raise Violation("ambiguous output", f"{' and '.join(found)} both exist: keep one")
    if found[0] == names[2]:
        raise NotImplementedError(f"marked as unsupported\nby {found[0]}")
    try:
        return _read(folder / found[0], spec)
    except Violation as violation:
        reason = violation.reason
        reason = reason if reason.startswith("wrong") else f"{reason} output"
        raise Violation(reason, f"{found[0]} {violation.detail}") from None
    except OSError as error:
        raise Violation("unreadable output", f"{found[0]}: {error.strerror}") from None


def _read(path: Path, spec: OutputSpec) -> np.ndarray:
    stored = portable(np.empty(0, spec.storage)).dtype
    with path.open("rb") as file:
        if path.suffix == ".npy":
            header = npy.read_header(file, path.stat().st_size)
            _check_header(header, spec, stored)
        else:
            header = npy.Header(spec.shape, False, stored.newbyteorder("<"))
            npy.require_size(path.stat().st_size, spec.shape, spec.storage)
        return npy.read_values(file, header).view(spec.storage)


def _check_header(header: npy.Header, spec: OutputSpec, stored: np.dtype) -> None:
    if header.shape != spec.shape:
        raise Violation("wrong shape", f"has shape {header.shape}, expected {spec.shape}")
    # .npy has no name for bfloat16, so its bits come as integers or, from ml_dtypes, as void.
    kinds = stored.kind if stored == spec.storage else "uiV"
    if header.dtype.kind not in kinds or header.dtype.itemsize != stored.itemsize:
        raise Violation("wrong dtype", f"has dtype {header.dtype}, expected {stored}")

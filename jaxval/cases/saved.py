"""A failing case with its literal inputs, and its file: an .npz that holds no pickle."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxval.bounds.model import Model
from jaxval.core import encoding, npy
from jaxval.core.call import Attachment, Call
from jaxval.core.dtypes import element_type
from jaxval.core.encoding import Json, JsonObject, to_json
from jaxval.core.errors import UsageError, Violation, require
from jaxval.core.privacy import public
from jaxval.core.quantized import HostTensor, QArray, dtype_of, values_of
from jaxval.core.result import Result

FORMAT = 5
_NEW_IN_FORMAT_2 = {"address": None, "configuration": (), "input_names": (), "description": ""}
_ATTACHED = "attached_"
LARGEST_FILE = 2**32
_LARGEST_HEADER = 2**24
# We store files uncompressed. One that somebody has zipped again may grow, but only so far.
_LARGEST_GROWTH = 2**26
_USER_DEFINED = 2  # what `isbuiltin` is for a dtype of ml_dtypes
_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RuntimeError, SyntaxError, TypeError),
    ValueError,
)


@dataclass(frozen=True)
class SavedCase:
    result: Result
    """The verdict on `call`. Its `case` is the one that `call` was shrunk from."""
    call: Call
    outputs: tuple[HostTensor, ...]
    """What the kernel returned, if that was arrays."""
    model: Model
    kernel: str | None
    """The name of the kernel, for people to read. None is the operator's own implementation."""
    arrays: str
    reproducer: str = field(default="", repr=False, compare=False)
    """The text of a script that shows the failure. It is not saved: the file holds no code."""
    attachment: Attachment | None = field(default=None, repr=False, compare=False)
    address: str | None = None
    """What `--kernel` takes to get this very kernel, if anything does."""
    configuration: Mapping[str, Json] = field(default_factory=dict)
    """The switches of JAX and PyTorch that were not at their defaults."""
    input_names: tuple[str, ...] = ()
    description: str = ""
    """The sizes of `call`, by name where they have any, and the attributes that are set."""
    spec_address: str | None = None
    """What `--spec` takes, if the kernel is a class that is built as that spec is."""

    def save(self, path: Path) -> None:
        tensors = {f"input{i}": tensor for i, tensor in enumerate(self.call.inputs)}
        tensors |= {f"output{i}": tensor for i, tensor in enumerate(self.outputs)}
        tensors = {name: t for name, t in tensors.items() if not values_of(t).dtype.hasobject}
        # An address with its private parts taken out would lead to another kernel.
        is_public = all(public(each) == each for each in (self.address, self.spec_address) if each)
        header = {
            "format": FORMAT,
            "result": self.result.to_json(),
            "attrs": to_json(self.call.attrs),
            "tensors": {name: describe_tensor(tensor) for name, tensor in tensors.items()},
            "model": self.model.declared(),
            "kernel": self.kernel and public(self.kernel),
            "address": self.address if is_public else None,
            "spec_address": self.spec_address if is_public else None,
            "configuration": dict(self.configuration),
            "input_names": self.input_names,
            "description": self.description,
            "arrays": self.arrays,
        }
        stored: dict[str, Any] = {name: portable(tensor) for name, tensor in tensors.items()}
        if self.attachment:
            about, arrays = self.attachment
            header["attachment"] = {"header": about, "arrays": list(arrays)}
            stored |= {_ATTACHED + name: array for name, array in arrays.items()}
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        with path.open("wb") as file:
            np.savez(file, header=text, **stored)

    @classmethod
    def load(cls, path: Path) -> "SavedCase":
        with reading(f"{path} as a saved case"), _opened(path) as archive:
            header = json.loads(_member(archive, "header", _LARGEST_HEADER).tobytes())
            encoding.check_format(header["format"], FORMAT, "it")
            header = _NEW_IN_FORMAT_2 | header if header["format"] == 1 else header
            tensors = {n: restored(_member(archive, n), t) for n, t in header["tensors"].items()}
            inputs, outputs = (
                tuple(tensor for name, tensor in tensors.items() if name.startswith(prefix))
                for prefix in ("input", "output")
            )
            call = Call(inputs, encoding.attributes_from_json(header["attrs"]))
            result, model = Result.from_json(header["result"]), Model(**header["model"])
            texts = [result.id, result.op, result.dtype, result.status, result.detail, result.cause]
            kernel, library, address = header["kernel"], header["arrays"], header["address"]
            spec_address = header.get("spec_address")
            texts += [*result.notes, library, kernel or "", address or "", spec_address or ""]
            require(all(isinstance(text, str) for text in texts), "a name in it is not text")
            if attachment := header.get("attachment"):
                arrays = {name: _member(archive, _ATTACHED + name) for name in attachment["arrays"]}
                attachment = Attachment(attachment["header"], arrays)
            return cls(
                result,
                call,
                outputs,
                model,
                kernel,
                library,
                attachment=attachment,
                address=address,
                configuration=dict(header["configuration"]),
                input_names=tuple(map(str, header["input_names"])),
                description=str(header["description"]),
                spec_address=spec_address,
            )


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns whatever a damaged file makes its reader raise into a UsageError."""
    try:
        yield
    except (UsageError, OSError) as error:
        raise UsageError(f"cannot read {what}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"cannot read {what}: it is truncated or damaged ({error})") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {what}: its JSON is truncated or bad ({error})") from None
    except KeyError as error:
        raise UsageError(f"cannot read {what}: an entry is missing: {error.args[0]}") from None
    except _MALFORMED as error:
        raise UsageError(f"cannot read {what}: an entry is malformed ({error})") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    require(path.is_file(), "there is no such file")
    size = path.stat().st_size
    require(size <= LARGEST_FILE, f"it is oversized: {size:,} bytes, of {LARGEST_FILE:,} at most")
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        unpacked = sum(member.file_size for member in members)
        require(
            unpacked <= size + _LARGEST_GROWTH,
            f"it is oversized: its {size:,} bytes would unpack to {unpacked:,}",
        )
        # zipfile unpacks the other methods with no regard for the size that is declared.
        methods = {member.compress_type for member in members}
        require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "its compression is unknown")
        yield archive


def _member(archive: zipfile.ZipFile, name: str, limit: int = LARGEST_FILE) -> np.ndarray:
    member = archive.getinfo(f"{name}.npy")
    require(member.file_size <= limit, f"its {name} is oversized: {member.file_size:,} bytes")
    try:
        with archive.open(member) as file:
            return npy.read_values(file, npy.read_header(file, member.file_size))
    except Violation as violation:
        raise UsageError(f"its {name} {violation.detail}") from None


def describe_tensor(tensor: HostTensor) -> JsonObject:
    qinfo = {"qinfo": to_json(tensor.qinfo)} if isinstance(tensor, QArray) else {}
    return {"dtype": dtype_of(tensor), "shape": list(tensor.shape), **qinfo}


def portable(tensor: HostTensor) -> np.ndarray:
    """The values, with the float types that .npy has no name for as unsigned bit patterns."""
    values = np.asarray(values_of(tensor))
    return values if values.dtype.isbuiltin != _USER_DEFINED else values.view(f"u{values.itemsize}")


def restored(values: np.ndarray, about: JsonObject) -> HostTensor:
    """The tensor that `portable` and `describe_tensor` were given."""
    storage = element_type(about["dtype"]).storage
    require(
        list(values.shape) == about["shape"]
        and values.dtype == portable(np.empty(0, storage)).dtype,
        f"an array is {values.dtype} {values.shape}, not {about['dtype']} {about['shape']}",
    )
    values = values.view(storage)
    return (
        QArray(values, encoding.attribute_from_json(about["qinfo"])) if "qinfo" in about else values
    )

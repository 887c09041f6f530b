"""A failing case with its literal inputs, and its file: an .npz that holds no pickle."""

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxval.bounds.model import Model
from jaxval.core.call import Call, storage_of
from jaxval.core.encoding import attribute_from_json, attributes_from_json, check_format, to_json
from jaxval.core.errors import UsageError
from jaxval.core.quantized import QArray, dtype_of, values_of
from jaxval.core.result import Result

FORMAT = 1
_UNREADABLE = (
    OSError,
    EOFError,
    LookupError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class SavedCase:
    result: Result
    """The verdict on `call`. Its `case` is the one that `call` was shrunk from."""
    call: Call
    outputs: tuple[Any, ...]
    """What the kernel returned, if that was arrays."""
    model: Model
    kernel: str | None
    """For people to read. None is the operator's own implementation."""
    arrays: str

    def save(self, path: Path) -> None:
        tensors = {f"input{i}": tensor for i, tensor in enumerate(self.call.inputs)}
        tensors |= {f"output{i}": tensor for i, tensor in enumerate(self.outputs)}
        header = {
            "format": FORMAT,
            "result": self.result.to_json(),
            "attrs": to_json(self.call.attrs),
            "tensors": {name: describe_tensor(tensor) for name, tensor in tensors.items()},
            "model": asdict(self.model),
            "kernel": self.kernel,
            "arrays": self.arrays,
        }
        stored: dict[str, Any] = {name: portable(tensor) for name, tensor in tensors.items()}
        with path.open("wb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **stored)

    @classmethod
    def load(cls, path: Path) -> "SavedCase":
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                header = json.loads(stored["header"].tobytes())
                check_format(header["format"], FORMAT, path)
                tensors = {n: restored(stored[n], about) for n, about in header["tensors"].items()}
            inputs, outputs = (
                tuple(tensor for name, tensor in tensors.items() if name.startswith(prefix))
                for prefix in ("input", "output")
            )
            call = Call(inputs, attributes_from_json(header["attrs"]))
            result, model = Result.from_json(header["result"]), Model(**header["model"])
            return cls(result, call, outputs, model, header["kernel"], header["arrays"])
        except UsageError:
            raise
        except _UNREADABLE as error:
            raise UsageError(f"cannot read {path} as a saved case: {error!r}") from None


def describe_tensor(tensor: Any) -> dict[str, Any]:
    qinfo = {"qinfo": to_json(tensor.qinfo)} if isinstance(tensor, QArray) else {}
    return {"dtype": dtype_of(tensor), "shape": list(tensor.shape), **qinfo}


def portable(tensor: Any) -> np.ndarray:
    """The values, with the float types that .npy has no name for as unsigned bit patterns."""
    values = np.asarray(values_of(tensor))
    return values if values.dtype.isbuiltin == 1 else values.view(f"u{values.itemsize}")


def restored(values: np.ndarray, about: dict[str, Any]) -> Any:
    """The tensor that `portable` and `describe_tensor` were given."""
    values = values.view(storage_of(about["dtype"]))
    return QArray(values, attribute_from_json(about["qinfo"])) if "qinfo" in about else values

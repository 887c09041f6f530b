"""The exported folder's `manifest.json`, and `cases.txt`, which says the same without JSON."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np

from jaxval import catalog
from jaxval.cases.saved import describe_tensor, portable, reading, restored
from jaxval.catalog import Operator
from jaxval.catalog.record.contract import NARROWING
from jaxval.core import npy
from jaxval.core.attributes import Attrs
from jaxval.core.call import Call
from jaxval.core.case import Case
from jaxval.core.encoding import Json, JsonObject, attributes_from_json, check_format, to_json
from jaxval.core.errors import UsageError, Violation, require
from jaxval.core.quantized import HostTensor
from jaxval.outside.calls import with_groups

FORMAT = 1
MANIFEST, CASE_LIST, INPUTS, OUTPUTS = "manifest.json", "cases.txt", "inputs", "outputs"
LARGEST_MANIFEST = 2**28
GUARD, POISON = 4096, 0xFF
"""The bytes on each side of a guarded tensor, and the value of each."""
NAMED = ("named_ops", "dtypes", "layouts")
"""The settings that say what the user asked for by name."""


@dataclass(frozen=True)
class Entry:
    """One case of a manifest, with its paths checked."""

    case: Case
    operator: Operator
    attrs: Attrs
    inputs: tuple[JsonObject, ...]
    outputs: tuple[str, ...]
    checksum: str


@dataclass(frozen=True)
class Manifest:
    path: Path
    settings: JsonObject
    entries: dict[str, Entry]
    left_out: list[str]

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        """`path` is the manifest or its folder."""
        path = inside(path, MANIFEST) if path.is_dir() else path
        with reading(str(path)):
            require(path.is_file(), "there is no such file: `jaxval export` writes one")
            size = path.stat().st_size
            require(size <= LARGEST_MANIFEST, f"it is oversized, at {size:,} bytes")
            data = json.loads(path.read_text("utf-8-sig"))
            check_format(data["format"], FORMAT, "it")
            entries = {e.case.id: e for e in (_entry(path.parent, each) for each in data["cases"])}
            require(
                len(entries) == len(data["cases"]) == data["count"] > 0,
                f"it lists {len(entries)} different cases, and {data['count']} were exported",
            )
            settings: JsonObject = {"suite": str(data["suite"]), "seed": int(data["seed"])}
            settings["ops"] = list(dict.fromkeys(e.operator.name for e in entries.values()))
            asked = {name: list(map(str, each)) for name, each in data.get("asked", {}).items()}
            settings |= {name: asked.get(name, []) for name in NAMED}
            return cls(path, settings, entries, asked.get("left_out", []))

    def call(self, entry: Entry) -> Call:
        """The case with the inputs in its files, which must be as they were exported."""
        with reading(f"case {entry.case.id} of {self.path}"):
            call = entry.operator.bind(tuple(map(self._input, entry.inputs)), entry.attrs)
            count = len(entry.operator.output_specs(call))
            require(count == len(entry.outputs), f"it must list {count} outputs")
            program = entry.case.program
            is_alike = (call.shapes, call.dtype) == (program.shapes, program.dtype)
            require(is_alike, "its inputs are not those of its id")
            require(checksum(call) == entry.checksum, "its inputs or attributes have been changed")
            return call

    def _input(self, about: JsonObject) -> HostTensor:
        path = inside(self.path.parent, about["file"])
        require(path.is_file(), f"{about['file']} is missing")
        try:
            with path.open("rb") as file:
                header = npy.read_header(file, path.stat().st_size)
                require(list(header.shape) == about["shape"], f"{about['file']} has another shape")
                return restored(npy.read_values(file, header), about)
        except Violation as violation:
            raise UsageError(f"{about['file']} {violation.detail}") from None


def _entry(folder: Path, data: JsonObject) -> Entry:
    case = Case.from_json(data["case"])
    hash(case)  # refuses a list or an object where a name belongs
    require(case.id == data["id"], f"case {data['id']} has been changed")
    for tensor in (*data["inputs"], *data["outputs"]):
        inside(folder, tensor["file"])
    outputs = tuple(tensor["file"] for tensor in data["outputs"])
    operator, attrs = catalog.lookup_stored(case.program.op), attributes_from_json(data["attrs"])
    return Entry(case, operator, attrs, tuple(data["inputs"]), outputs, data["checksum"])


def inside(folder: Path, name: str) -> Path:
    """`folder / name`, if that stays in `folder` once every link is followed."""
    is_plain = not PureWindowsPath(name).anchor and ".." not in PurePosixPath(name).parts
    stays = is_plain and folder.resolve() in (folder / name).resolve().parents
    require(stays, f"the path {name!r} leads outside {folder}")
    return folder / name


def checksum(call: Call) -> str:
    """Of everything that a verdict rests on, so that no edit or stray write goes unnoticed."""
    # An export from before these attributes must keep its checksum.
    attrs = {n: v for n, v in call.attrs.items() if (n, v) not in NARROWING.items()}
    described = [sorted(to_json(attrs).items()), list(map(describe_tensor, call.inputs))]
    crc = zlib.crc32(json.dumps(described).encode())
    for tensor in call.inputs:
        crc = zlib.crc32(little_endian(tensor).tobytes(), crc)
    return f"{crc:08x}"


def little_endian(tensor: HostTensor) -> np.ndarray:
    values = portable(tensor)
    return values.astype(values.dtype.newbyteorder("<"), order="C", copy=False)


def case_line(entry: JsonObject) -> str:
    """A manifest's case as `key=value` words, for a program with no JSON parser."""
    tensors = {tensor["name"]: tensor for tensor in (*entry["inputs"], *entry["outputs"])}
    fields = {"op": entry["op"], "dtype": entry["dtype"], "guard": GUARD, "poison": POISON}
    fields |= with_groups(entry["attrs"], entry["inputs"][0]["shape"]) | tensors
    # The line starts with the `format` of the file itself.
    fields = {"block_format" if key == "format" else key: each for key, each in fields.items()}
    # An id holds `name=value` too. As the last word it cannot mislead a search for a key.
    return " ".join([*_words(fields), f"id={entry['id']}"])


def _words(fields: JsonObject, prefix: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _words(value, prefix if key == "qinfo" else f"{prefix}{key}.")
        elif value is not None and not (prefix and key == "name"):
            yield f"{prefix}{key}={_flat(value)}"


def _flat(value: Json) -> str:
    if isinstance(value, list):
        return ",".join(map(_flat, value))
    return str(int(value) if isinstance(value, bool) else value)

"""Reads an .onnx file and its external data, or refuses it."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import external_data_helper, inliner

from jaxval.cases.saved import reading
from jaxval.core.errors import UsageError, require
from jaxval.frontends.models.network import LARGEST_MODEL


def loaded(path: Path) -> onnx.ModelProto:
    """With its external data in it, and its own functions inlined."""
    with reading(f"{path} as an ONNX model"):
        try:
            model = onnx.load_model_from_string(path.read_bytes())
        except DecodeError:
            raise UsageError("it is truncated, or in another format") from None
        require(model.graph.node and model.opset_import, "it is truncated, or has no graph")
        external = list(filter(external_data_helper.uses_external_data, _tensors(model)))
        places = [_place_of(tensor, path) for tensor in external]
        size = path.stat().st_size + sum(length for _, _, length in places)
        require(
            size <= LARGEST_MODEL, f"it has {size:,} bytes of data, of {LARGEST_MODEL:,} at most"
        )
        for tensor, (file, offset, length) in zip(external, places):
            with file.open("rb") as data:
                data.seek(offset)
                tensor.raw_data = data.read(length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        return inliner.inline_local_functions(model) if model.functions else model


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """At any depth, so that the runtime is left no file to open."""
    for field, value in message.ListFields():
        for each in (
            ([value] if isinstance(value, Message) else value) if field.message_type else ()
        ):
            yield from [each] if isinstance(each, onnx.TensorProto) else _tensors(each)


def _place_of(tensor: onnx.TensorProto, model: Path) -> tuple[Path, int, int]:
    """The file, the offset and the length of its data."""
    info = external_data_helper.ExternalDataInfo(tensor)
    file, what = (model.parent / info.location).resolve(), f"its external data {info.location!r}"
    # In Hugging Face's cache, the model and its data are links to files that lie side by side.
    folders = model.parent.resolve(), model.resolve().parent
    require(any(map(file.is_relative_to, folders)), f"{what} lies outside the model's folder")
    require(file.is_file(), f"{what} is missing")
    offset, size = info.offset or 0, file.stat().st_size
    length = size - offset if info.length is None else info.length
    require(min(offset, length) >= 0 and offset + length <= size, f"{what} is truncated")
    return file, offset, length

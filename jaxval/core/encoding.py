"""Plain values to and from strict JSON, and as short text."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from jaxval.core.attributes import Attrs, AttrValue
from jaxval.core.dtypes import element_type
from jaxval.core.errors import UsageError
from jaxval.core.quantized import BlockInfo, QuantInfo

type Json = Any
"""Whatever `json.loads` may return. Only the reader of a file knows what to expect where."""
JsonObject = dict[str, Json]


def to_json(value: object) -> Json:
    """Tuples become lists, a QuantInfo an object, and NaN or infinity a string."""
    if isinstance(value, BlockInfo):
        arrays = {name: _packed(getattr(value, name)) for name in ("scale", "zero_point")}
        outer = None if value.tensor_scale is None else float(value.tensor_scale)
        return arrays | {"block": list(value.block), "tensor_scale": outer}
    if isinstance(value, QuantInfo):
        scale, zero_point = np.asarray(value.scale), np.asarray(value.zero_point)
        return {"scale": scale.tolist(), "zero_point": zero_point.tolist()}
    if isinstance(value, dict):
        return {name: to_json(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def attribute_from_json(value: Json) -> AttrValue:
    """The hashable attribute that `to_json` was given."""
    if isinstance(value, dict) and "block" in value:
        arrays = _unpacked(value["scale"]), _unpacked(value["zero_point"])
        return BlockInfo(*arrays, block=value["block"], tensor_scale=value["tensor_scale"])
    if isinstance(value, dict):
        return QuantInfo(value["scale"], value["zero_point"])
    if value in ("inf", "-inf"):
        return float(value)
    return tuple(map(attribute_from_json, value)) if isinstance(value, list) else value


def _packed(part: object) -> JsonObject:
    """The scales of blocks are many, and keep their dtype and their NaNs."""
    array = np.asarray(part)
    bits = array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}")
    text = base64.b64encode(bits.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "base64": text}


def _unpacked(about: JsonObject) -> np.ndarray:
    storage = element_type(about["dtype"]).storage
    bits = np.frombuffer(base64.b64decode(about["base64"]), f"<u{storage.itemsize}")
    return bits.astype(f"u{storage.itemsize}").view(storage).reshape(about["shape"])


def attributes_from_json(values: JsonObject) -> Attrs:
    return {name: attribute_from_json(value) for name, value in values.items()}


def check_format(found: object, newest: int, source: object) -> None:
    """Refuses a stored file that this release cannot be sure to read whole."""
    if type(found) is not int or found < 1:
        raise UsageError(f"{source} has no valid format version")
    if found > newest:
        raise UsageError(
            f"{source} has format version {found}, and this jaxval reads up to {newest}: upgrade it"
        )


def compact(value: object) -> str:
    """A value as it appears in a case id: `2x3`, or `0x1_2x2` for nested tuples."""
    if isinstance(value, BlockInfo):
        return f"blocks_{compact(value.block)}_{zlib.crc32(str(to_json(value)).encode()):08x}"
    if isinstance(value, QuantInfo):
        pairs = np.broadcast(value.scale, value.zero_point)
        return "_".join(f"{scale:.9g}@{zero_point}" for scale, zero_point in pairs)
    if isinstance(value, tuple):
        separator = "x" if all(type(item) is int for item in value) else "_"
        return separator.join(map(compact, value)) or "scalar"
    return str(value)

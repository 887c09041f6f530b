"""Reads a .tflite file, or refuses it."""

import math
import struct
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jaxval.cases.saved import reading
from jaxval.core.dtypes import numpy_dtype
from jaxval.core.errors import UsageError, require
from jaxval.frontends.models.network import LARGEST_MODEL
from jaxval.targets.litert import FILE_IDENTIFIER

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()
}
_NO_NUMBERS = ("string", "resource", "variant", "complex64", "complex128")


def loaded(path: Path) -> schema.ModelT:
    with reading(f"{path} as a LiteRT model"):
        data = path.read_bytes()
        require(data[4:8] == FILE_IDENTIFIER, "it is in another format")
        try:
            model = schema.ModelT.InitFromPackedBuf(data, 0)
        except (struct.error, ValueError, TypeError, IndexError):
            raise UsageError("it is truncated or damaged") from None
        require(model.subgraphs and model.subgraphs[0].operators, "it has no operators")
        require(not model.externalBuffers, "it keeps its weights in other files")
        for buffer in model.buffers:
            if buffer.offset > 1:  # its data follows the flatbuffer
                require(buffer.offset + buffer.size <= len(data), "it is truncated")
                buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        return model


def dtype_of(tensor: schema.TensorT) -> np.dtype | None:
    name = _TYPE_NAMES[tensor.type]
    return None if name in _NO_NUMBERS else numpy_dtype(name)


def shape_of(tensor: schema.TensorT) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def stored(tensor: schema.TensorT, model: schema.ModelT) -> np.ndarray | None:
    """Its values, if it is a constant: unpacked to a byte at least, and dense."""
    data, dtype, shape = model.buffers[tensor.buffer].data, dtype_of(tensor), shape_of(tensor)
    if dtype is None or data is None or not len(data):
        return np.empty(shape, dtype) if dtype is not None and 0 in shape else None
    require(math.prod(shape) <= LARGEST_MODEL, f"a tensor is too large: {shape}")
    if dtype.name in ("int4", "int2"):
        bits = int(dtype.name[-1])
        fields = np.asarray(data, np.uint8)[:, None] << np.arange(
            8 - bits, -1, -bits, dtype=np.uint8
        )
        return (fields.view(np.int8) >> 8 - bits).ravel()[: math.prod(shape)].reshape(shape)
    values = np.frombuffer(data, dtype)
    return _dense(values, shape, tensor.sparsity) if tensor.sparsity else values.reshape(shape)


def _dense(
    values: np.ndarray, shape: tuple[int, ...], sparsity: schema.SparsityParametersT
) -> np.ndarray:
    """Each level of the format lists one axis, or the cells of a block: all of them, or some."""
    places: list[np.ndarray] = []
    count = 1
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            repeats, cells = level.denseSize, np.tile(np.arange(level.denseSize), count)
        else:
            repeats = np.diff(np.asarray(level.arraySegments.values, int))
            cells = np.asarray(level.arrayIndices.values, int)
        places, count = [*(np.repeat(each, repeats) for each in places), cells], len(cells)
        require(count <= math.prod(shape), "a sparse tensor has too many elements")
    levels = np.argsort(sparsity.traversalOrder)
    index = [places[level] for level in levels[: len(shape)]]
    for axis, level in zip(
        () if sparsity.blockMap is None else sparsity.blockMap, levels[len(shape) :]
    ):
        index[axis] = index[axis] * sparsity.dimMetadata[level].denseSize + places[level]
    dense = np.zeros(shape, values.dtype)
    dense[*index] = values
    return dense

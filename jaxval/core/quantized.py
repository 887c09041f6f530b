"""Quantized tensors: codes, and the scale and zero point that give them a meaning."""

import functools
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Union, overload

import numpy as np
from numpy.typing import ArrayLike

from jaxval.core.block_formats import Block, extents, parse_tensor_scale, scale_shape
from jaxval.core.dtypes import (
    BLOCK_CODES,
    BLOCKED,
    CODE_TYPES,
    FLOAT32,
    ElementType,
    element_type,
    is_float,
    numpy_dtype,
)
from jaxval.core.errors import UsageError, require

if TYPE_CHECKING:
    import jax

_NAME_BY_STORAGE = {storage: name for name, storage in CODE_TYPES.items()}
# Keeps `code - zero_point` exact in float32.
_ZERO_POINT_LIMIT = 2**23
_REGISTERING = threading.Lock()


class Array(Protocol):
    """An array of any library: NumPy, JAX or PyTorch."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


class Affine(NamedTuple):
    """A scale and a zero point that broadcast against a tensor."""

    scale: Any
    zero_point: Any


@dataclass(frozen=True, eq=False)
class QuantInfo:
    """real = scale * (code - zero_point).

    `scale` is rounded to float32. It reads back as a float, or as a 1-D array if it is given
    per channel. `zero_point` may then be such an array too. Inside a traced function both fields
    are tracers.
    """

    scale: Any
    zero_point: Any = 0

    def __post_init__(self) -> None:
        register_with_jax()
        if not is_traced(self.scale):
            object.__setattr__(self, "scale", _checked_scale(self.scale))
        if not is_traced(self.zero_point):
            zero_point = _checked_zero_point(self.zero_point, np.shape(self.scale))
            object.__setattr__(self, "zero_point", zero_point)

    @property
    def per_channel(self) -> bool:
        """Whether there is a scale for each channel."""
        return np.ndim(self.scale) == 1

    @property
    def is_traced(self) -> bool:
        """Whether the scale or the zero point is a JAX tracer."""
        return is_traced(self.scale) or is_traced(self.zero_point)

    def along(self, axis: int, ndim: int) -> Affine:
        """The scale and the zero point, shaped to broadcast along one of `ndim` axes."""
        shape = [-1 if i == axis % ndim else 1 for i in range(ndim)]
        both = self.scale, self.zero_point
        return Affine(*(x.reshape(shape) if np.ndim(x) else x for x in both))

    def _key(self) -> tuple[object, ...]:
        return tuple(tuple(np.ravel(x).tolist()) for x in (self.scale, self.zero_point))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantInfo) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True, eq=False)
class BlockInfo(QuantInfo):
    """real = scale * (code - zero_point), with a scale and a zero point for each block of codes.

    `block` has a block's extent along each of the last axes, and 1 is meant for the others. An
    integer is for the last axis. `scale` has an entry for each block, and broadcasts along the
    axes where the extent is 1. It keeps its float dtype, and may hold any value. `zero_point` is
    one number, or has the shape of `scale`. With a `tensor_scale`, a block's scale is
    float32(scale * tensor_scale).
    """

    block: Block = field(default=(), kw_only=True)
    tensor_scale: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        register_with_jax()
        block = self.block if isinstance(self.block, tuple | list) else (self.block,)
        is_valid = all(isinstance(extent, int | np.integer) and extent > 0 for extent in block)
        require(is_valid, f"block must be positive integers, got {self.block!r}")
        scale, zero_point = _numbers("scale", self.scale), _numbers("zero_point", self.zero_point)
        if not (is_traced(scale) or is_float(scale.dtype)):
            # Bytes may be the bits of an E8M0 scale, or its value.
            is_plain = not hasattr(self.scale, "dtype")
            require(is_plain, f"scale must be floats, got {scale.dtype}: view or cast it")
            scale = scale.astype(np.float32)
        require(
            zero_point.shape in ((), scale.shape),
            f"zero_point must be one number or have shape {scale.shape}, got {zero_point.shape}",
        )
        self.__dict__.update(scale=scale, zero_point=zero_point, block=tuple(map(int, block)))
        if not (self.tensor_scale is None or is_traced(self.tensor_scale)):
            self.__dict__["tensor_scale"] = parse_tensor_scale("tensor_scale", self.tensor_scale)

    @property
    def per_channel(self) -> bool:
        """False: the scales do not depend on any `axis` that an operator is told."""
        return False

    def along(self, axis: int, ndim: int) -> Affine:
        """No scaling at all. The blocks broadcast along no axis, so their readers apply them."""
        return Affine(1.0, 0)

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuses a tensor whose blocks these scales are not for."""
        require(len(self.block) <= len(shape), f"block {self.block} has more axes than {shape}")
        found, wanted = np.shape(self.scale), scale_shape(shape, self.block)
        # The constructor has seen to this, but JAX's transformations bypass it.
        require(
            not np.ndim(self.tensor_scale) and np.shape(self.zero_point) in ((), found),
            "tensor_scale or zero_point has gained an axis: use the QArray inside the vmap",
        )
        triples = zip(extents(found, len(shape)), wanted, extents(self.block, len(shape)))
        require(
            len(found) <= len(shape)
            and all(n == m or n == extent == 1 for n, m, extent in triples),
            f"the scale has shape {found}, but shape {shape} has {wanted} blocks of {self.block}",
        )

    def _key(self) -> tuple[object, ...]:
        arrays = (np.asarray(x).astype(np.float64) for x in (self.scale, self.zero_point))
        outer = self.tensor_scale is not None and float(self.tensor_scale)
        return self.block, outer, *((x.shape, x.tobytes()) for x in arrays)


@dataclass(frozen=True, eq=False)
class QArray[ArrayT: Array]:
    """8-bit or 16-bit integer `values`, from any array library, with their `qinfo`.

    Under a `BlockInfo` they may also be integers of 2 or 4 bits, float8 or float4.
    """

    values: ArrayT
    qinfo: QuantInfo

    def __post_init__(self) -> None:
        storage = _storage_name(self.values)
        if isinstance(self.qinfo, BlockInfo):
            wanted = ", ".join(BLOCK_CODES)
            require(storage in BLOCK_CODES, f"values must be one of {wanted}, got {storage}")
            self.qinfo.check(self.shape)
        elif storage not in _NAME_BY_STORAGE:
            wanted = " or ".join(_NAME_BY_STORAGE)
            hint = ". Those codes need a BlockInfo" if storage in BLOCK_CODES else ""
            raise UsageError(f"values must be a {wanted} array, got {storage}{hint}")
        if not isinstance(self.qinfo, QuantInfo):
            raise UsageError(f"qinfo must be a QuantInfo, got {self.qinfo!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        """The rank of `values`."""
        return len(self.shape)

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise TypeError("a QArray is not a plain array: read its .values and .qinfo")


Tensor = Array | QArray
"""What a kernel or a user may hand over. `on_host` makes it a HostTensor."""
HostTensor = np.ndarray | QArray[np.ndarray]
DeviceTensor = Union["jax.Array", "QArray[jax.Array]"]


def values_of[ArrayT: Array](tensor: ArrayT | QArray[ArrayT]) -> ArrayT:
    """The array itself, or the codes of a QArray."""
    return tensor.values if isinstance(tensor, QArray) else tensor


def with_values[ArrayT: Array](tensor: Tensor, values: ArrayT) -> ArrayT | QArray[ArrayT]:
    """`values`, under the quantization of `tensor` if it has any."""
    return QArray(values, tensor.qinfo) if isinstance(tensor, QArray) else values


@overload
def on_host(tensor: QArray) -> QArray[np.ndarray]: ...
@overload
def on_host(tensor: Array) -> np.ndarray: ...
def on_host(tensor: Tensor) -> HostTensor:
    """A NumPy, JAX or PyTorch tensor, or a QArray of one, in NumPy. It may share memory."""
    if not isinstance(tensor, QArray):
        return _in_numpy(tensor)
    # A QuantInfo that JAX has rebuilt holds device arrays.
    scale, zero_point = tensor.qinfo.scale, tensor.qinfo.zero_point
    if isinstance(tensor.qinfo, BlockInfo):
        blocks = replace(tensor.qinfo, scale=np.asarray(scale), zero_point=np.asarray(zero_point))
        return QArray(_in_numpy(tensor.values), blocks)
    is_plain = type(zero_point) is int and isinstance(scale, float | np.ndarray)
    qinfo = tensor.qinfo if is_plain else QuantInfo(scale, zero_point)
    return QArray(_in_numpy(tensor.values), qinfo)


def has_blocks(tensor: object) -> bool:
    return isinstance(tensor, QArray) and isinstance(tensor.qinfo, BlockInfo)


def dtype_of(tensor: object) -> str:
    """A tensor's dtype name, such as `float32`, or `qasymm8` for a QArray of uint8."""
    if isinstance(tensor, QArray):
        storage = _storage_name(tensor.values)
        return BLOCKED + storage if has_blocks(tensor) else _NAME_BY_STORAGE[storage]
    return _storage_name(tensor)


def type_of(tensor: Tensor) -> ElementType:
    return element_type(dtype_of(tensor))


def has_64_bit_sums(x: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a runtime adds the products of these codes in int64. An int32 bias says otherwise."""
    return type_of(x).bits > 8 and dtype_of(bias) != "int32"


def require_8_bits(what: str, tensors: Iterable[Tensor]) -> None:
    """Refuses codes of another width, for an algorithm that holds only for 8 bits."""
    for codes in (type_of(x) for x in tensors if isinstance(x, QArray)):
        require(codes.bits == 8, f"{what} is only for 8-bit codes, not {codes.name}")


def register_with_jax() -> None:
    """Makes QArray and QuantInfo pytrees, so that one compiled program serves every scale.

    It does nothing until the program has loaded JAX, since one that needs no JAX must not pay.
    """
    if sys.modules.get("jax"):
        with _REGISTERING:
            _register_once(QuantInfo, ("scale", "zero_point"))
            _register_blocks_once()
            _register_once(QArray, ("values", "qinfo"))


@functools.cache
def _register_once(cls: type, fields: tuple[str, ...]) -> None:
    import jax

    def flatten(node: object) -> tuple[list[object], None]:
        return [getattr(node, name) for name in fields], None

    def unflatten(_: None, leaves: Iterable[object]) -> object:
        return _unchecked(cls, **dict(zip(fields, leaves)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


@functools.cache
def _register_blocks_once() -> None:
    """The default zero point is no leaf, since a vmap could not map it with the scales."""
    import jax

    def flatten(node: BlockInfo) -> tuple[list[object], tuple[Block, bool]]:
        zero = node.zero_point
        is_default = type(zero) is np.ndarray and zero.dtype == np.int32 and not (zero.ndim or zero)
        leaves = [node.scale, None if is_default else zero, node.tensor_scale]
        return leaves, (node.block, is_default)

    def unflatten(static: tuple[Block, bool], leaves: Iterable[object]) -> BlockInfo:
        (block, is_default), (scale, zero, outer) = static, leaves
        zero = np.zeros((), np.int32) if is_default else zero
        return _unchecked(BlockInfo, scale=scale, zero_point=zero, block=block, tensor_scale=outer)

    jax.tree_util.register_pytree_node(BlockInfo, flatten, unflatten)


def _unchecked[T](cls: type[T], **fields: object) -> T:
    """JAX rebuilds trees around placeholders, which the constructor would refuse."""
    node = object.__new__(cls)
    node.__dict__.update(fields)
    return node


def _in_numpy(array: Array) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return np.asarray(array)
    # NumPy has no bfloat16 or float8 that PyTorch knows of, so the bits travel as integers.
    bits = array.detach().view(getattr(torch, f"int{8 * array.element_size()}"))
    return bits.cpu().numpy().view(numpy_dtype(_storage_name(array)))


def _storage_name(array: object) -> str:
    """The name of an array's dtype in any library. For a message, anything else gives its class."""
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.type.__name__  # dtype.name is slow enough to show in profiles
    return type(array).__name__ if dtype is None else str(dtype).removeprefix("torch.")


def _numbers(argument: str, value: Any) -> Any:
    """An array of JAX as it is, and anything else in NumPy, with at most 32 bits."""
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        return value
    try:
        array = _in_numpy(value)
        narrower = np.float32 if element_type(array.dtype).is_float else np.int32
    except (TypeError, ValueError):
        raise UsageError(f"{argument} must be numbers, got {value!r}") from None
    return array.astype(narrower) if array.itemsize > 4 else array


def _checked_scale(scale: ArrayLike) -> float | np.ndarray:
    try:
        with np.errstate(over="ignore"):
            rounded = np.array(scale, np.float32)
    except (TypeError, ValueError):
        raise UsageError(f"scale must be a number or a 1-D array, got {scale!r}") from None
    if rounded.ndim > 1 or rounded.size == 0:
        raise UsageError(f"scale must be a number or a 1-D array, got shape {rounded.shape}")
    if not ((rounded >= FLOAT32.tiny) & (rounded <= FLOAT32.max)).all():
        raise UsageError(f"scale must be a positive, finite, normal float32, got {scale!r}")
    return rounded if rounded.ndim else float(rounded)


def _checked_zero_point(zero_point: ArrayLike, scales: tuple[int, ...]) -> int | np.ndarray:
    """Zero points that are all the same read back as one integer."""
    array = np.asarray(zero_point)
    items = array.ravel().tolist()
    is_real = array.shape in ((), scales) and array.dtype.kind in "iuf"
    if not is_real or not all(float(item).is_integer() for item in items):
        raise UsageError(
            f"zero_point must be one integer, or one for each scale, got {zero_point!r}"
        )
    if max(map(abs, items)) > _ZERO_POINT_LIMIT:
        raise UsageError(f"zero_point must lie within ±{_ZERO_POINT_LIMIT}, got {zero_point!r}")
    return int(items[0]) if min(items) == max(items) else array.astype(np.int32)


def is_traced(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)

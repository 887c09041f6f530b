"""Quantized tensors: 8-bit codes, and the scale and zero point that give them a meaning."""

import sys
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, Union

import numpy as np

from jaxval.core.dtypes import FLOAT32, QUANTIZED, STORAGE, numpy_dtype
from jaxval.core.errors import UsageError, require

if TYPE_CHECKING:
    import jax

_QUANTIZED_NAMES = {STORAGE[name].name: name for name in QUANTIZED}
# Keeps `code - zero_point` exact in float32.
_ZERO_POINT_LIMIT = 2**23


class Array(Protocol):
    """An array of any library: NumPy, JAX or PyTorch."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


ArrayT = TypeVar("ArrayT", bound=Array, covariant=True)


class Affine(NamedTuple):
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
        _register_with_jax()
        if not _is_traced(self.scale):
            object.__setattr__(self, "scale", _checked_scale(self.scale))
        if not _is_traced(self.zero_point):
            zero_point = _checked_zero_point(self.zero_point, np.shape(self.scale))
            object.__setattr__(self, "zero_point", zero_point)

    @property
    def per_channel(self) -> bool:
        return np.ndim(self.scale) == 1

    @property
    def is_traced(self) -> bool:
        return _is_traced(self.scale) or _is_traced(self.zero_point)

    def along(self, axis: int, ndim: int) -> "Affine":
        """The scale and the zero point, shaped to broadcast along one of `ndim` axes."""
        shape = [-1 if i == axis % ndim else 1 for i in range(ndim)]
        return Affine(
            *(x.reshape(shape) if np.ndim(x) else x for x in (self.scale, self.zero_point))
        )

    def _key(self) -> tuple[Any, ...]:
        return tuple(tuple(np.ravel(x).tolist()) for x in (self.scale, self.zero_point))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantInfo) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True, eq=False)
class QArray(Generic[ArrayT]):
    """uint8 or int8 `values`, from any array library, with their `qinfo`."""

    values: ArrayT
    qinfo: QuantInfo

    def __post_init__(self) -> None:
        require(
            _storage_name(self.values) in _QUANTIZED_NAMES,
            f"values must be a uint8 or int8 array, got {_storage_name(self.values)}",
        )
        if not isinstance(self.qinfo, QuantInfo):
            raise UsageError(f"qinfo must be a QuantInfo, got {self.qinfo!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("a QArray is not a plain array: read its .values and .qinfo")


Tensor: TypeAlias = Array | QArray
"""What a kernel or a user may hand over. `on_host` makes it a HostTensor."""
HostTensor: TypeAlias = np.ndarray | QArray[np.ndarray]
DeviceTensor: TypeAlias = Union["jax.Array", "QArray[jax.Array]"]


def values_of(tensor: Any) -> Any:
    """The array itself, or the codes of a QArray."""
    return tensor.values if isinstance(tensor, QArray) else tensor


def with_values(tensor: Any, values: Any) -> Any:
    """`values`, under the quantization of `tensor` if it has any."""
    return QArray(values, tensor.qinfo) if isinstance(tensor, QArray) else values


def on_host(tensor: Any) -> Any:
    """A NumPy, JAX or PyTorch tensor, or a QArray of one, in NumPy. It may share memory."""
    if isinstance(tensor, QArray):
        # A QuantInfo that JAX has rebuilt holds device arrays.
        scale, zero_point = tensor.qinfo.scale, tensor.qinfo.zero_point
        is_plain = type(zero_point) is int and isinstance(scale, float | np.ndarray)
        return QArray(
            on_host(tensor.values), tensor.qinfo if is_plain else QuantInfo(scale, zero_point)
        )
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return np.asarray(tensor)
    # NumPy has no bfloat16 or float8 that PyTorch knows of, so the bits travel as integers.
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.cpu().numpy().view(numpy_dtype(_storage_name(tensor)))


def dtype_of(tensor: Any) -> str:
    """A tensor's dtype name: `qasymm8` or `qasymm8_signed` for a QArray."""
    name = _storage_name(values_of(tensor))
    return _QUANTIZED_NAMES[name] if isinstance(tensor, QArray) else name


def _storage_name(array: Any) -> str:
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype):
        return dtype.type.__name__  # dtype.name is slow enough to show in profiles
    return type(array).__name__ if dtype is None else str(dtype).removeprefix("torch.")


def _checked_scale(scale: Any) -> Any:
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


def _checked_zero_point(zero_point: Any, scales: tuple[int, ...]) -> Any:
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


def _is_traced(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def _register_with_jax() -> None:
    # Programs that have loaded JAX expect a pytree; the others must not be made to load it.
    if sys.modules.get("jax") and "jaxval.quant.pytree" not in sys.modules:
        import_module("jaxval.quant.pytree")

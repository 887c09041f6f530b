"""An array on a device that answers NumPy's functions, so the rules run on it unchanged."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from jaxval.core.call import Shape

Native = Any
"""An array of the library's own."""


class Library(Protocol):
    """What computes on the device. Operands come in the dtype that NumPy would compute in."""

    def put(self, array: np.ndarray) -> Native: ...
    def fetch(self, x: Native) -> np.ndarray: ...
    def dtype(self, x: Native) -> np.dtype: ...
    def function(self, name: str) -> Callable[..., Native] | None:
        """NumPy's function of that name, or `getitem`, `setitem`, `astype` or `view`."""


class Resident(NDArrayOperatorsMixin):
    """What the library cannot do is done on the host, and a scalar result goes there too."""

    def __init__(self, native: Native, library: Library) -> None:
        self.native, self.library = native, library
        self.shape: Shape = tuple(native.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.dtype = library.dtype(native)
        self.itemsize = self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.library.fetch(self.native), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        # `a += b` then binds a new array, which is all that the rules count on.
        options.pop("out", None)
        if method == "reduce" and ufunc in _REDUCTIONS:
            return _reduced(_REDUCTIONS[ufunc], *operands, **{"axis": 0, **options})
        if method == "at":
            result = np.array(operands[0])
            ufunc.at(result, *map(fetched, operands[1:]))
            operands[0][...] = result
            return None
        with contextlib.suppress(NotImplementedError):
            if method == "accumulate" and ufunc is np.add and self.dtype.kind == "f":
                return self._called("cumsum", *operands, options.get("axis", 0))
            if method == "__call__" and not options:
                dtypes = ufunc.resolve_dtypes((*map(_type_of, operands), *[None] * ufunc.nout))
                return self._called(ufunc.__name__, *map(self._as, operands, dtypes))
        return _on_host(getattr(ufunc, method), operands, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, options: Any
    ) -> Any:
        name = function.__name__
        with contextlib.suppress(NotImplementedError):
            if name in _REDUCTIONS.values():
                return _reduced(name, *arguments, **options)
            if name in _COMPOSED:
                return _COMPOSED[name](self, *arguments, **options)
            return self._called(name, *arguments, **options)
        return _on_host(function, arguments, options)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(name)
        return functools.partial(getattr(np, name), self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        return self._called("getitem", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.native = self._called("setitem", self, index, self._as(value, self.dtype)).native

    @property
    def flat(self) -> "Resident":
        return self.reshape(-1)

    @property
    def T(self) -> "Resident":
        return self.transpose()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Resident":
        return self if self.dtype == dtype else self._called("astype", self, np.dtype(dtype))

    def view(self, dtype: DTypeLike) -> "Resident":
        return self._called("view", self, np.dtype(dtype))

    def reshape(self, *shape: Any) -> "Resident":
        return self._called("reshape", self, _as_shape(shape))

    def transpose(self, *axes: Any) -> "Resident":
        return self._called("transpose", self, _as_shape(axes) or (*range(self.ndim),)[::-1])

    def _as(self, x: Any, dtype: np.dtype) -> Any:
        if isinstance(x, Resident):
            return x.astype(dtype)
        return (
            put(np.asarray(x), self.library).astype(dtype) if np.ndim(x) else np.asarray(x, dtype)
        )

    def _called(self, name: str, *arguments: Any, **options: Any) -> Any:
        if not (function := self.library.function(name)):
            raise NotImplementedError(name)
        result = Resident(function(*_natives(arguments, self.library), **options), self.library)
        return result if result.ndim else np.asarray(result)[()]


def put(array: np.ndarray, library: Library) -> Resident:
    """A broadcast array travels without its repeats."""
    compact = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    x = Resident(library.put(compact), library)
    return x if x.shape == array.shape else np.broadcast_to(x, array.shape)  # type: ignore[return-value]


def _natives(x: Any, library: Library) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(_natives(each, library) for each in x)
    x = put(x, library) if isinstance(x, np.ndarray) else x
    return x.native if isinstance(x, Resident) else x


def fetched(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Resident) else x


def _on_host(function: Callable[..., Any], arguments: Sequence[Any], options: Any) -> Any:
    def each(x: Any) -> Any:
        return type(x)(map(each, x)) if isinstance(x, list | tuple) else fetched(x)

    return function(*map(each, arguments), **{name: each(x) for name, x in options.items()})


def _type_of(x: Any) -> Any:
    """Python's numbers take on the type of the other operand."""
    return type(x) if type(x) in (int, float) else getattr(x, "dtype", np.dtype(bool))


def _as_shape(given: tuple[Any, ...]) -> Shape:
    return tuple(map(int, given[0] if len(given) == 1 and np.iterable(given[0]) else given))


def _reduced(
    name: str,
    x: Any,
    axis: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
    dtype: None = None,
) -> Any:
    x = x if where is True else np.where(where, x, 0 if initial is None else initial)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if not axes and x.dtype.kind == "f" and name == "sum":
        return x
    if not (axes and x.size):
        more = {} if initial is None else {"initial": initial}
        return getattr(np, name)(np.asarray(x), axes, keepdims=keepdims, **more)
    x = x.astype(np.float64) if name == "mean" else x
    result = x._called(name, x, axes, keepdims=keepdims)
    if initial is None:
        return result
    return {"max": np.maximum, "min": np.minimum}[name](result, np.asarray(initial, x.dtype))


def _where(like: Resident, condition: Any, a: Any, b: Any) -> Any:
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in (a, b)))
    condition = like._as(condition, np.dtype(bool))
    return like._called("where", condition, like._as(a, dtype), like._as(b, dtype))


def _joining(name: str) -> Callable[..., Any]:
    def joined(like: Resident, arrays: Sequence[Any], axis: int = 0) -> Any:
        dtype = np.result_type(*(x.dtype for x in arrays))
        return like._called(name, [like._as(x, dtype) for x in arrays], axis)

    return joined


def _filled(like: Resident, shape: Any, value: Any, dtype: DTypeLike | None) -> Any:
    return np.copy(
        np.broadcast_to(put(np.asarray(value, np.dtype(dtype)), like.library), _as_shape((shape,)))
    )


def _without_specials(x: Any, nan: float = 0.0, posinf: float = np.finfo(float).max) -> Any:
    if x.dtype.kind != "f":
        return x
    return np.maximum(
        np.where(np.isnan(x), nan, np.where(x == np.inf, posinf, x)), np.finfo(float).min
    )


def _median(x: Any) -> Any:
    middle = np.sort(x.reshape(-1))[(x.size - 1) // 2 : x.size // 2 + 1]
    return np.mean(np.asarray(middle))


def _windows(x: Resident, extents: Shape) -> Any:
    counts = [size - extent + 1 for size, extent in zip(x.shape, extents)]
    places = np.indices([*counts, *extents], sparse=True)
    return x[*(start + tap for start, tap in zip(places[: x.ndim], places[x.ndim :]))]


def _template(x: Resident) -> np.ndarray:
    """Of the same shape, and with no memory, for NumPy to work out a shape on."""
    return np.broadcast_to(False, x.shape)


def _reshaping(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    return lambda _, x, *rest, **options: x.reshape(function(_template(x), *rest, **options).shape)


_REDUCTIONS: dict[Any, str] = {
    np.add: "sum",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
    None: "mean",
}
_METHODS = {*_REDUCTIONS.values(), "argmax", "copy", "ravel", "swapaxes", "take"}
_COMPOSED: dict[str, Callable[..., Any]] = {
    "shape": lambda _, x: x.shape,
    "ndim": lambda _, x: x.ndim,
    "size": lambda _, x: x.size,
    "where": _where,
    "stack": _joining("stack"),
    "concatenate": _joining("concatenate"),
    "squeeze": _reshaping(np.squeeze),
    "expand_dims": _reshaping(np.expand_dims),
    "ravel": lambda _, x: x.reshape(-1),
    "copy": lambda like, x, order="C": like._called("copy", x),
    "array": lambda like, x: np.copy(like._as(x, x.dtype)),
    "asarray": lambda like, x: like._as(x, x.dtype),
    "take": lambda like, x, at, mode="": like._as(x, x.dtype).reshape(-1)[at],
    "empty": lambda like, shape, dtype=None, **_: _filled(like, shape, 0, dtype),
    "zeros": lambda like, shape, dtype=None, **_: _filled(like, shape, 0, dtype),
    "ones": lambda like, shape, dtype=None, **_: _filled(like, shape, 1, dtype),
    "arange": lambda like, size: like._called("arange", like, size),
    "full_like": lambda _, x, fill, shape, order: _filled(x, shape, fill, x.dtype),
    "clip": lambda _, x, low, high: np.minimum(np.maximum(x, low), high),
    "nan_to_num": lambda _, x, **options: _without_specials(x, **options),
    "count_nonzero": lambda _, x, axis=None, keepdims=False: np.sum(
        x.astype(bool), axis, keepdims=keepdims
    ),
    "array_equal": lambda _, a, b: np.shape(a) == np.shape(b) and bool(np.all(a == b)),
    "polyval": lambda _, terms, x: functools.reduce(lambda y, term: y * x + term, terms),
    "sliding_window_view": lambda _, x, extents: _windows(x, extents),
    "median": lambda _, x: _median(x),
}

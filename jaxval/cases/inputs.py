"""What a user says about each input: its shape, its dtype and the values that it may take."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxval.core.attributes import parse_flag
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type, is_float, numpy_dtype
from jaxval.core.errors import UsageError, require
from jaxval.core.quantized import on_host

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Input:
    """An input that jaxval fills.

    Args:
        shape: sizes, or names for the sizes that jaxval is to vary.
        dtype: a bool input is a mask, with something kept in each row.
        positive: every value is above zero.
        within: the lowest and the highest value. Either may be None.
        below: for indices: every value is from zero to below this size, or this named size.
        mutable: the kernel updates it in place. The spec returns its new value, after its outputs.
        draw: makes its values, from a NumPy Generator and its shape.
    """

    shape: Sequence[int | str]
    dtype: Any = "float32"
    positive: bool = False
    within: tuple[float | None, float | None] | None = None
    below: int | str | None = None
    mutable: bool = False
    draw: Callable[[np.random.Generator, Shape], ArrayLike] | None = None
    _has_torch_dtype: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require(isinstance(self.shape, tuple | list), f"shape must be a tuple, got {self.shape!r}")
        object.__setattr__(self, "shape", tuple(map(_dimension, self.shape)))
        object.__setattr__(self, "_has_torch_dtype", str(self.dtype).startswith("torch."))
        object.__setattr__(self, "dtype", _dtype(self.dtype))
        is_confined = self.positive or self.within is not None or self.below is not None
        parse_flag("mutable", self.mutable)
        require(
            self.draw is None or callable(self.draw), "draw must be a function of rng and shape"
        )
        require(not (is_confined and self.dtype == bool), "a mask cannot be confined any further")
        if self.below is not None:
            require(self.dtype.kind in "iu", f"below is for integer inputs, not {self.dtype}")
            object.__setattr__(self, "below", _dimension(self.below))
        if self.within is not None:
            is_pair = isinstance(self.within, tuple | list) and len(self.within) == 2
            require(is_pair, f"within must be (lowest, highest), got {self.within!r}")
        if is_confined:
            # The named sizes are not known yet, so they are taken to leave room for any index.
            low, high = self.limits(dict.fromkeys(self.names, 2**31))
            require(low <= high, f"no {self.dtype} value fits {self}")

    @property
    def names(self) -> list[str]:
        """The named sizes that it mentions."""
        return [size for size in (*self.shape, self.below) if isinstance(size, str)]

    @property
    def is_confined(self) -> bool:
        """Whether anything is said of its values."""
        return bool(self.positive or self.within or self.below is not None or self.draw)

    def drawn(self, name: str, rng: np.random.Generator, sizes: Sizes) -> np.ndarray:
        """What `draw` gives, in the dtype, if it fits. Floats are rounded, and nothing else is."""
        assert self.draw
        shape, whose = self.shape_at(sizes), f"the draw of {name}"
        try:
            values = on_host(self.draw(rng, shape))  # type: ignore[call-overload]
        except Exception as error:
            raise UsageError(f"{whose} raised on shape {shape}: {error!r}") from error
        require(values.shape == shape, f"{whose} gave shape {values.shape}, not {shape}")
        kind = "f" if is_float(values.dtype) else values.dtype.kind
        kinds = "fiu" if is_float(self.dtype) else "b" if self.dtype == bool else "iu"
        require(kind in kinds, f"{whose} gave {values.dtype}, not {self.dtype}")
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype)
        is_kept = np.isfinite(stored) == np.isfinite(values) if "f" in kinds else stored == values
        require(np.all(is_kept), f"{whose} gave values that {self.dtype} cannot hold")
        low, high = self.limits(sizes)
        wide = stored.astype(np.float64)
        is_within = not np.any((wide < low) | (wide > high))
        require(is_within, f"{whose} gave values outside its limits, {low:g} to {high:g}")
        return stored

    def shape_at(self, sizes: Sizes) -> Shape:
        """Its shape, given the size of each name."""
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def limits(self, sizes: Sizes) -> tuple[float, float]:
        """The ends of what is allowed, as values of the dtype. An open end is infinite."""
        low, high = self.within or (None, None)
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        type = element_type(self.dtype)
        if type.format:
            low = max(low, type.format.tiny) if self.positive else low
            return _inward(low, math.inf, self.dtype), _inward(high, -math.inf, self.dtype)
        if self.below is not None:
            count = sizes[self.below] if isinstance(self.below, str) else self.below
            low, high = max(low, 0), min(high, count - 1)
        low = max(low, 1) if self.positive else low
        return (
            low if low == -math.inf else max(math.ceil(low), type.lowest),
            high if high == math.inf else min(math.floor(high), type.highest),
        )


def named_sizes(inputs: Sequence[Input], shapes: Sequence[Shape]) -> dict[str, int]:
    """The size that `shapes` give each name, if they are shapes of these inputs."""
    sizes: dict[str, int] = {}
    for described, shape in zip(inputs, shapes):
        require(len(shape) == len(described.shape), f"shape {shape} does not fit {described.shape}")
        for wanted, size in zip(described.shape, shape):
            expected = sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted
            require(size == expected, f"shape {shape} does not fit {described.shape}")
    return sizes


def _dimension(size: object) -> int | str:
    """A symbolic dimension of `jax.export` counts as its name."""
    if isinstance(size, Integral) and int(size) >= 0:
        return int(size)
    require(str(size).isidentifier(), f"a dimension must be a size or a name, got {size!r}")
    return str(size)


def _dtype(dtype: DTypeLike) -> np.dtype:
    is_torch = str(dtype).startswith("torch.")
    try:
        found = numpy_dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
    except TypeError:
        raise UsageError(f"{dtype!r} is not a dtype") from None
    require(is_float(found) or found.kind in "biu", f"inputs of dtype {found} are not supported")
    return found


def _inward(end: float, toward: float, dtype: np.dtype) -> float:
    """The value of `dtype` that is nearest to `end`, on the side of `toward`."""
    if math.isinf(end):
        return end
    largest = element_type(dtype).highest
    stored = np.asarray(np.clip(end, -largest, largest), dtype)
    if (float(stored) - end) * math.copysign(1, toward) < 0:
        return float(np.nextafter(stored, np.asarray(math.copysign(largest, toward), dtype)))
    return float(stored)

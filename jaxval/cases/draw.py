"""What a fill is asked for: one tensor, all the inputs of a call, or an output's quantization."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxval.core.attributes import Attrs
from jaxval.core.boxes import Box, whole
from jaxval.core.call import Shape, Shapes
from jaxval.core.dtypes import ElementType, FloatFormat, element_type
from jaxval.core.quantized import QuantInfo

# Far inside float32's normal range, so that a kernel can take the ratio of two scales.
_SCALE_LIMITS = (2.0**-100, 2.0**100)
_SAMPLE_SIZE = 256
_ROOM = 1.1


@dataclass(frozen=True)
class Draw:
    """A tensor to be filled, and what the fill may need to know about its operator."""

    rng: np.random.Generator
    shape: Shape
    dtype: str
    terms: int = 1
    """How many elements go into one output."""
    factors: int = 1
    """How many of them are multiplied in one term."""
    axes: tuple[int, ...] = ()
    """The axes that are reduced whole."""
    span: tuple[float, float] = (-8.0, 8.0)
    """The values over which the operator does something of interest."""
    epsilon_level: float = 0.0
    """The size of the values for which a norm's epsilon matters."""
    converted_to: str = "float32"
    """The dtype that a conversion gives."""
    is_for_spec: bool = False
    """A spec does not tell which elements it sums, so a fill must guess."""
    phase: int = 0
    """How many times the same fill has been drawn for this program."""
    part_of: tuple[Shape, Box] | None = None
    """A large tensor is drawn a few rows at a time: its shape, and where these rows lie."""

    @property
    def whole_shape(self) -> Shape:
        return self.part_of[0] if self.part_of else self.shape

    @property
    def box(self) -> Box:
        return self.part_of[1] if self.part_of else whole(self.shape)

    @property
    def ends(self) -> list[int]:
        """The flat positions of the whole tensor's first and last elements, if they lie here."""
        is_first = all(line.start == 0 for line in self.box)
        is_last = all(line.stop == size for line, size in zip(self.box, self.whole_shape))
        return [0] * is_first + [-1] * is_last

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> ElementType:
        return element_type(self.dtype)

    @property
    def format(self) -> FloatFormat:
        assert self.type.format
        return self.type.format

    def normal(self) -> np.ndarray:
        return self.rng.standard_normal(self.shape)

    def uniform(self, low: float, high: float) -> np.ndarray:
        return self.rng.uniform(low, high, self.shape)

    def signs(self) -> np.ndarray:
        return self.rng.integers(0, 2, self.shape, np.int8) * 2.0 - 1.0

    def binades(self, low: float, high: float) -> np.ndarray:
        """Values of both signs, whose exponents are uniform from `low` to `high`."""
        return self.signs() * np.exp2(self.uniform(low, high))

    def scattered(self, per_output: float) -> np.ndarray:
        """Flat positions, about `per_output` among each output's terms, and at least one."""
        count = min(per_output / self.terms, 0.5) * self.size
        return self.rng.integers(0, self.size, max(round(count), 1))

    def planted(self, base: np.ndarray, values: Sequence[float], per_output: float) -> np.ndarray:
        """`base` with `values` strewn in, each at least once if there is room."""
        at = self.scattered(per_output)
        base.flat[at] = np.resize(self.rng.permutation(values), len(at))
        return base

    def anchored(self, values: np.ndarray) -> np.ndarray:
        """`values`, but for an ordinary one at the end, if that leaves other outputs as they are.

        Where all else underflows or overflows, an output that is nothing but that still fails.
        """
        if self.size > 2 * self.terms:
            values.flat[-1] = self.rng.uniform(1, 2)
        return values

    def strewn(self, per_line: float, background: float = 0.0) -> np.ndarray:
        """About so many normal values along the longest axis, and at most half of any."""
        mask = self.rng.random(self.shape) < min(per_line / max(self.whole_shape), 0.5)
        mask.flat[self.ends] = True
        return np.where(mask, self.normal(), background)

    def balanced(self, values: np.ndarray, remainder: int) -> np.ndarray:
        """Integers like `values`, whose sums over `axes` cancel to within ±`remainder`."""
        last = range(-len(self.axes), 0)
        moved = np.moveaxis(values, self.axes, last)
        rows = moved.reshape(-1, self.terms).copy()
        half = self.terms // 2
        rows[:, half : 2 * half] = -rows[:, :half]
        rows[:, 2 * half :] = 0
        extra = self.rng.integers(1, remainder + 1, (len(rows), 1))
        rows += self.rng.choice([-1, 1], (len(rows), 1)) * (np.arange(self.terms) < extra)
        return np.moveaxis(self.rng.permuted(rows, axis=1).reshape(moved.shape), last, self.axes)


@dataclass(frozen=True)
class Request:
    """What an operator's record is asked for: inputs of `shapes`, filled as `fill` says."""

    fill: str
    shapes: Shapes
    attrs: Attrs
    per_channel: bool
    draw: Draw
    """For the first input. `dataclasses.replace` adapts it to the others."""
    variants: tuple[str, ...] = ()
    """Those of the program's classes."""

    @property
    def draws(self) -> list[Draw]:
        """`draw`, with the shape of each input in turn."""
        return [replace(self.draw, shape=shape) for shape in self.shapes]


@dataclass(frozen=True)
class Fit:
    """The request for an output's quantization, under which the results span the codes."""

    results: np.ndarray
    """The finite results, as real values. Not all of them are zero."""
    given: QuantInfo
    """The quantization of the input."""
    draw: Draw
    """It has the dtype of the output."""

    def scale(self, stretch: float | None = None) -> float:
        """The scale under which the codes cover `stretch` times the range of the results.

        By default they cover all of it, with up to 40% to spare.
        """
        (bottom, top), (low, high) = self._range, self.draw.type.integer_range
        stretch = stretch or 2 ** self.draw.rng.uniform(0.05, 0.5)
        return float(np.clip((top - bottom) * stretch / (high - low), *_SCALE_LIMITS))

    def centered(self, scale: float) -> QuantInfo:
        """`scale`, with a zero point that puts the results within 3 of the middle of the codes."""
        (bottom, top), (low, high) = self._range, self.draw.type.integer_range
        zero = round((low + high) / 2 - (top + bottom) / 2 / scale + self.draw.rng.uniform(-3, 3))
        return QuantInfo(scale, min(max(zero, low), high))

    def saturating(self, stretch: float) -> QuantInfo:
        """Under which many results pass the ends of the codes, but of several results not all."""
        (low, high), scale = self.draw.type.integer_range, self.scale(stretch)
        least = np.abs(self.results).min() / (high - low) * _ROOM if self.results.size > 1 else 0
        return self.centered(float(np.clip(least, scale, _SCALE_LIMITS[1])))

    def spanning(self) -> QuantInfo:
        return self.centered(self.scale())

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        # A few huge results must not squeeze all the others into one code, so the range ends
        # at 8 times the 90th percentile.
        sample = np.sort(np.abs(self.results[:: self.results.size // _SAMPLE_SIZE + 1]))
        reach = 8 * sample[len(sample) * 9 // 10] or np.inf
        ends = max(min(self.results.min(), 0), -reach), min(max(self.results.max(), 0), reach)
        furthest = max(map(abs, ends))
        return (-furthest, furthest) if self.draw.type.is_symmetric else ends

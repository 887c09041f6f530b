"""Writes a graph as an expression on symbols, for the catalogue's operators of several steps."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from jaxval.core.call import Shape
from jaxval.graph.analysis import Prepared, prepare
from jaxval.graph.building import Builder
from jaxval.graph.program import Slot, Step
from jaxval.graph.vocabulary import Precision, reduced_shape

_FORMULAS_KEPT = 256


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor of a graph that is being built. Numbers and shapes mix as in NumPy."""

    builder: Builder
    slot: Slot

    @property
    def shape(self) -> Shape:
        return self.slot.shape

    @property
    def dtype(self) -> np.dtype:
        return self.slot.dtype

    def step(
        self,
        name: str,
        *others: "Symbol",
        shape: Shape,
        dtype: np.dtype | None = None,
        **params: Hashable,
    ) -> "Symbol":
        """Any step of the vocabulary, with this as its first operand."""
        output = self.builder.slot(shape, self.dtype if dtype is None else dtype)
        self.builder.add(Step(name, tuple(x.slot for x in (self, *others)), (output,), params))
        return Symbol(self.builder, output)

    def apply(
        self, name: str, *others: "Operand", dtype: np.dtype | None = None, **params: Hashable
    ) -> "Symbol":
        """An elementwise step."""
        operands = [self, *(self.like(x) for x in others)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        first, *rest = (
            x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape) if x.shape else x
            for x in operands
        )
        return first.step(name, *rest, shape=shape, dtype=dtype, **params)

    def like(self, x: "Operand") -> "Symbol":
        """A number becomes a constant of this dtype, which a kernel may also hold in float32."""
        if isinstance(x, Symbol):
            return x
        constant = self.builder.constant(np.array(x, np.float32))
        return Symbol(self.builder, constant).astype(self.dtype)

    def astype(self, dtype: np.dtype) -> "Symbol":
        return self if dtype == self.dtype else self.step("cast", shape=self.shape, dtype=dtype)

    def rounded_to(self, dtype: np.dtype) -> "Symbol":
        """A kernel may keep this value in `dtype`."""
        return self.astype(dtype).astype(self.dtype)

    def reshape(self, shape: Shape) -> "Symbol":
        return self if shape == self.shape else self.step("reshape", shape=shape, order=None)

    def reduce(self, name: str, axes: Shape) -> "Symbol":
        """A `sum`, a `max` and so on. The reduced axes stay, with a size of 1."""
        axes = tuple(axis % len(self.shape) for axis in axes)
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        reduced = self.step(f"reduce_{name}", shape=shape, axes=axes)
        return reduced.reshape(reduced_shape(self.shape, axes))

    def mean(self, axes: Shape) -> "Symbol":
        return self.reduce("sum", axes) / math.prod(self.shape[axis] for axis in axes)

    def dot(self, other: "Symbol", axis: int, batch: int = 0) -> "Symbol":
        """Sums over the last axis of this and `axis` of `other`. The first `batch` axes pair."""
        last, axis, batched = len(self.shape) - 1, axis % len(other.shape), tuple(range(batch))
        free = (size for i, size in enumerate(other.shape) if i >= batch and i != axis)
        return self.step(
            "dot",
            other,
            shape=(*self.shape[:last], *free),
            contracted=((last,), (axis,)),
            batched=(batched, batched),
            precision=Precision(accumulator=self.dtype),
        )

    def where(self, if_true: "Operand", if_false: "Symbol") -> "Symbol":
        """For a symbol of truth values."""
        return self.apply("select", if_false, if_false.like(if_true), dtype=if_false.dtype)

    def __add__(self, other: "Operand") -> "Symbol":
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "Symbol":
        return self.apply("sub", other)

    def __mul__(self, other: "Operand") -> "Symbol":
        return self if other == 1 else self.apply("mul", other, precision=Precision())

    def __truediv__(self, other: "Operand") -> "Symbol":
        return self.apply("div", other)

    def __gt__(self, other: "Operand") -> "Symbol":
        return self.apply("gt", other, dtype=np.dtype(bool))


Operand = Symbol | float


@functools.lru_cache(_FORMULAS_KEPT)
def prepared_formula(
    formula: Callable[..., Symbol],
    inputs: tuple[tuple[Shape, np.dtype], ...],
    allow: tuple[str, ...] = (),
    **attrs: Hashable,
) -> Prepared:
    """`formula(*symbols, **attrs)`, for symbols of these shapes and dtypes."""
    builder = Builder()
    slots = [builder.slot(shape, dtype) for shape, dtype in inputs]
    result = formula(*(Symbol(builder, slot) for slot in slots), **attrs)
    return prepare(builder.finish(slots, [result.slot]), allow)

"""The steps that a front end may emit, and the parameters of each. They mean what XLA's do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxval.core.call import Shape
from jaxval.graph.program import Step


class Window(NamedTuple):
    """How a window slides, with an entry for each axis that it slides along."""

    sizes: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    dilation: Shape


class Indexing(NamedTuple):
    """How a gather or a scatter lays out its operand, its indices and its slices."""

    window_axes: Shape
    """The axes of the result, or of the updates, that run within a slice."""
    dropped: Shape
    """The operand's axes that have no window axis."""
    indexed: Shape
    """The operand's axis for each entry of an index."""
    batched: tuple[tuple[int, int], ...]
    """Pairs of an axis of the operand and one of the indices, which run together."""


class Precision(NamedTuple):
    """How a product is computed. None leaves the choice to the usual rule."""

    operands: tuple[np.dtype, np.dtype] | None = None
    """What the operands are converted to first."""
    accumulator: np.dtype | None = None
    is_tf32: bool = False


def _each(names: str, *parameters: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), parameters)


MOVES = {
    "identity": (),
    "reshape": ("order",),  # the axes are first transposed to it, unless it is None
    "broadcast": ("axes",),  # where each axis of the operand lies in the result
    "transpose": ("permutation",),
    "reverse": ("axes",),
    "slice": ("starts", "stops", "strides"),
    "tile": ("repeats",),
    "pad": ("padding",),  # before, after and between, for each axis
    **_each("concatenate stack split", "axis"),
    "iota": ("axis",),  # a part of one also has a `start`
    "empty": (),
    "constant_index": ("index",),
}
"""They put elements in places that are known beforehand, and compute nothing."""

ELEMENTWISE = {
    **_each("add sub div rem neg abs max min clamp square polynomial one_minus_square fma"),
    "mul": ("precision",),
    "integer_pow": ("exponent",),
    **_each("and or xor not eq ne lt le gt ge lt_to le_to eq_to is_finite select"),
    **_each("exp exp2 expm1 exp2m1 log log2 log1p log2p1 sqrt rsqrt cbrt pow logistic erf erfc"),
    **_each("sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"),
    **_each("floor ceil sign cast"),
    "round": ("ties_to_even",),
}
"""Their operands are scalars, or have the result's rank and broadcast to it."""

SCATTERS = _each(
    "scatter scatter_add scatter_sub scatter_mul scatter_max scatter_min", "indexing", "clips"
)
PRODUCTS = {
    "dot": ("contracted", "batched", "precision"),  # the first two have the axes of each operand
    # A third operand has the sizes of the groups along the left's axis `ragged`. `grouped` has
    # the right's axis with a matrix for each group, if it has one.
    "ragged_dot": ("contracted", "batched", "precision", "ragged", "grouped"),
    # `orders` transposes the input, the weights and the result to NC..., OI... and NC....
    "conv": ("orders", "window", "feature_groups", "batch_groups"),
}
PARAMETERS = {
    **MOVES,
    **ELEMENTWISE,
    **SCATTERS,
    **PRODUCTS,
    **_each("shift_left shift_right_logical shift_right_arithmetic population_count clz"),
    **_each("bitcast nextafter dynamic_slice dynamic_update_slice cond"),
    "reduce_precision": ("exponent_bits", "mantissa_bits"),
    **_each("reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor", "axes"),
    **_each("argmax argmin reduce", "axes"),
    **_each("cumsum cumprod cummax cummin cumlogsumexp", "axis", "reverse"),
    **_each("reduce_window reduce_window_sum reduce_window_max reduce_window_min", "window"),
    **_each("select_and_gather_add select_and_scatter_add", "window", "sign"),
    "sort": ("axis", "is_stable", "keys"),
    "top_k": ("axis", "is_stable", "k"),
    "gather": ("indexing", "fill"),  # with a `fill` of None, an index out of range is clipped
    "scan": ("counts", "length", "reverse"),  # `counts` of the constants and of the carry
    "while": ("counts",),  # of the test's constants and of the body's
    "opaque": ("why",),  # has no rule, and stands for what a front end could not translate
}
ADDITIONS = ("add", "sub")
PASSING_ON = {
    *MOVES,
    *("cast", "select", "gather", "scatter", "dynamic_slice", "dynamic_update_slice"),
}
"""Each element of their result is one of an operand's, at most in another type."""


def summed_terms(step: Step) -> int:
    """How many terms go into each output of a sum, a product of matrices or a convolution."""
    if step.name == "reduce_sum":
        return math.prod(step.inputs[0].shape[axis] for axis in step.params["axes"])
    if step.name in ("dot", "ragged_dot"):
        return math.prod(step.inputs[0].shape[axis] for axis in step.params["contracted"][0])
    if step.name == "conv":
        return math.prod(step.inputs[1].shape[axis] for axis in step.params["orders"][1][1:])
    return 1


def longest_sum(step: Step) -> int:
    """As `summed_terms`, for running sums and the sums of windows too."""
    if step.name == "cumsum":
        return step.shape[step.params["axis"]]
    if step.name == "reduce_window_sum":
        return math.prod(step.params["window"].sizes)
    return summed_terms(step)


def loop_parts[T](step: Step, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The operands of a `scan` or a `while`, in the groups that its `counts` mark off."""
    first, second = step.params["counts"]
    rest = list(operands[first:])
    return list(operands[:first]), rest[:second], rest[second:]


def reduced_shape(shape: Shape, axes: Shape) -> Shape:
    """`shape` with a size of 1 along `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))

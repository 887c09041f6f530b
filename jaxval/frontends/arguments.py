"""From the inputs that a user gives to a description of each array."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxval.cases.inputs import Input
from jaxval.core.call import Shape
from jaxval.core.dtypes import element_type
from jaxval.core.errors import require
from jaxval.core.quantized import Array, QArray, on_host

Leaf = Input | Array
"""An input of the user's: a description, a `jax.ShapeDtypeStruct` or an array."""


def is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def is_int64(leaf: Leaf) -> bool:
    return str(leaf.dtype).removeprefix("torch.") == "int64"


def is_tensor(leaf: Leaf) -> bool:
    return str(leaf.dtype).startswith("torch.") and hasattr(leaf, "device")


def has_torch_dtype(leaf: Leaf) -> bool:
    return is_tensor(leaf) or getattr(leaf, "_has_torch_dtype", False)


def array_leaves(inputs: object) -> list[Leaf]:
    leaves = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, QArray))
    has_codes = any(isinstance(x, QArray) for x in leaves)
    require(not has_codes, "check_function takes the codes of a QArray, as a plain array")
    return list(filter(is_array, leaves))


def described(leaves: list[Leaf], narrows: bool) -> tuple[list[Input], dict[int, np.ndarray]]:
    """Each array as the spec takes it, and by position the values of those that have any.

    If it `narrows`, 64-bit types fare as they do in JAX.
    """
    inputs, given = [], {}
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Input | jax.ShapeDtypeStruct):
            array = np.array(on_host(leaf), order="C")
            leaf = given[i] = _narrowed(array) if narrows else array
        each = leaf if isinstance(leaf, Input) else Input(leaf.shape, leaf.dtype)
        inputs.append(_narrowed_input(each) if narrows else each)
    require(inputs, "give at least one input: a jax.ShapeDtypeStruct, an Input or an array")
    sized = {size for each in inputs for size in each.shape}
    for name in (name for each in inputs for name in each.names):
        require(name in sized, f"below names {name!r}, which is in no input's shape")
    return inputs, given


def strides_of(array: Any, library: str) -> Shape | None:
    """In elements, if it is a view that the kernel's `library` can take and is not contiguous."""
    if isinstance(array, np.ndarray):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        is_possible = not any(stride % array.itemsize for stride in array.strides)
        is_possible &= library == "numpy" or min(strides, default=0) >= 0
        return strides if is_possible and not array.flags.c_contiguous else None
    return array.stride() if hasattr(array, "stride") and not array.is_contiguous() else None


def _narrowed(array: np.ndarray) -> np.ndarray:
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and array.size and narrow.dtype != array.dtype:
        _require_fit([array.min(), array.max()], narrow.dtype)
    return narrow


def _narrowed_input(each: Input) -> Input:
    if is_int64(each):
        each = replace(each, dtype=jax.dtypes.canonicalize_dtype(each.dtype))
        _require_fit([end for end in each.within or () if end and math.isfinite(end)], each.dtype)
    is_usable = jax.dtypes.canonicalize_dtype(each.dtype) == each.dtype
    require(is_usable, f"an input has dtype {each.dtype}, which needs jax_enable_x64")
    return each


def _require_fit(values: list[float], dtype: np.dtype) -> None:
    element = element_type(dtype)
    fits = all(element.lowest <= value <= element.highest for value in values)
    require(fits, f"an input has values past {dtype}, which need jax_enable_x64")

"""The parameters that the rule of each primitive understands. Any other that is set is refused."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxval.core.dtypes import is_float
from jaxval.graph.program import Step

# These say where a result lies, or repeat its shape or dtype.
_HARMLESS = "sharding out_sharding weak_type shape dtype new_dtype new_sizes index_dtype"
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_INDEXED = "dimension_numbers mode indices_are_sorted unique_indices"
_UNDERSTOOD = {
    "argmax argmin reduce_sum reduce_prod reduce_max reduce_min": "axes",
    "reduce_and reduce_or reduce_xor": "axes",
    "cumsum cumprod cummax cummin cumlogsumexp": "axis reverse",
    "reduce": "computation jaxpr dimensions",
    "reduce_window": f"jaxpr {_WINDOW}",
    "reduce_window_sum reduce_window_max reduce_window_min": _WINDOW,
    "select_and_gather_add select_and_scatter_add": f"select_prim {_WINDOW}",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "conv_general_dilated": "dimension_numbers precision preferred_element_type window_strides "
    "padding lhs_dilation rhs_dilation feature_group_count batch_group_count",
    "mul": "out_dtype",
    "integer_pow": "y",
    "polynomial": "unroll",
    "round": "rounding_method",
    "reduce_precision": "exponent_bits mantissa_bits",
    "sort": "dimension is_stable num_keys",
    "top_k": "k axis is_stable",
    "gather": f"slice_sizes fill_value {_INDEXED}",
    # A plain scatter has an `update_jaxpr` only for `x.at[i].apply(f)`.
    "scatter": _INDEXED,
    "scatter-add scatter-sub scatter-mul scatter-max scatter-min": f"update_jaxpr {_INDEXED}",
    "dynamic_slice": "slice_sizes",
    "broadcast_in_dim": "broadcast_dimensions",
    "reshape squeeze rev": "dimensions",
    "transpose": "permutation",
    "slice": "start_indices limit_indices strides",
    "tile": "reps",
    "pad": "padding_config",
    "concatenate iota": "dimension",
    "stack unstack": "axis",
    "split": "axis sizes",
    "platform_index": "platforms",
    "cond": "branches branches_platforms",
    "while": "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out linear _split_transpose",
    "name": "name",
    "device_put": "devices srcs copy_semantics",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "reshard": "dst_sharding concrete_mesh",
    "layout_constraint": "layout",
    "empty empty2": "memory_space",
}
_BY_PRIMITIVE = {
    primitive: frozenset(f"{names} {_HARMLESS}".split())
    for primitives, names in _UNDERSTOOD.items()
    for primitive in primitives.split()
}


class Algorithm(NamedTuple):
    """How a product is to be computed, where its `precision` is one of JAX's dot algorithms."""

    operands: tuple[np.dtype[Any], np.dtype[Any]]
    accumulator: np.dtype[Any]
    is_tf32: bool


def refused(step: Step) -> Iterator[str]:
    """The names of the parameters that would be ignored."""
    understood = _BY_PRIMITIVE.get(step.name, _HARMLESS.split())
    for name, value in step.params.items():
        if name not in understood and not _asks_for_nothing(name, value):
            yield name
    if step.name == "dot_general" and _names_an_algorithm(step) and algorithm_of(step) is None:
        yield f"precision={step.params['precision']}"
    has_result_type = step.params.get("preferred_element_type") is not None
    if has_result_type and not step.is_float and any(is_float(x.dtype) for x in step.inputs):
        yield f"preferred_element_type={step.dtype} on floats"


def algorithm_of(step: Step) -> Algorithm | None:
    """None too for one of several passes, or one that leaves its accumulation open."""
    if not _names_an_algorithm(step):
        return None
    given = step.params["precision"]
    if name := getattr(given, "name", ""):  # a preset, which lists its narrowest type first
        if given.accumulation_type is None or "_X" in name or "FAST_ACCUM" in name:
            return None
        left, right = given.supported_lhs_types, given.supported_rhs_types
        if not (left and right):  # any float8 type is taken as it is
            left, right = ([x.dtype] for x in step.inputs)
        operands = np.dtype(left[0]), np.dtype(right[0])
    elif given.num_primitive_operations == 1 and not given.allow_imprecise_accumulation:
        operands = np.dtype(given.lhs_precision_type), np.dtype(given.rhs_precision_type)
    else:
        return None
    return Algorithm(operands, np.dtype(given.accumulation_type), name.startswith("TF32"))


def operand_dtypes(step: Step) -> tuple[np.dtype[Any], ...] | None:
    """What the operands are converted to first, for the steps that JAX lowers with conversions."""
    if step.name == "mul" and step.params.get("out_dtype") is not None:
        return step.dtype, step.dtype
    if step.name != "dot_general":
        return None
    if algorithm := algorithm_of(step):
        return algorithm.operands
    left, right = (x.dtype for x in step.inputs)
    are_float8 = all(is_float(each) and each.itemsize == 1 for each in (left, right))
    is_mixed = left != right and not are_float8
    return (step.dtype, step.dtype) if is_mixed or is_float(left) != step.is_float else None


def _names_an_algorithm(step: Step) -> bool:
    given = step.params.get("precision")
    return hasattr(given, "accumulation_type") and getattr(given, "name", "") != "DEFAULT"


def _asks_for_nothing(name: str, value: Any) -> bool:
    if name == "accuracy" and getattr(value, "name", "") in ("DEFAULT", "HIGHEST"):
        return True  # neither loosens a function's budget, as a tolerance might
    return value is None or (isinstance(value, tuple) and not value)

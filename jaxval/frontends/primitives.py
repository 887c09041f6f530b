"""From each of JAX's primitives to a step of the vocabulary. No parameter is ignored unseen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxval.core.dtypes import element_type, is_float
from jaxval.graph.program import Params, Slot
from jaxval.graph.vocabulary import PARAMETERS, SCATTERS, Indexing, Precision, Window


class Untranslatable(Exception):
    """The message goes after the primitive's name: `with update_jaxpr`."""


@dataclass
class _Equation:
    """A use of a primitive. Each parameter is taken out as it is understood."""

    params: dict[str, Any]
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]

    def take(self, name: str, default: Any = None) -> Any:
        value = self.params.pop(name, None)
        return default if value is None else value


_RENAMED = {
    **dict.fromkeys(("copy", "copy_p", "device_put", "name", "real", "stop_gradient"), "identity"),
    **dict.fromkeys(("layout_constraint", "sharding_constraint"), "identity"),
    **dict.fromkeys(("optimization_barrier", "reshard"), "identity"),
    **{name.replace("_", "-"): name for name in SCATTERS},
    "add_any": "add",
    "bitcast_convert_type": "bitcast",
    "broadcast_in_dim": "broadcast",
    "conv_general_dilated": "conv",
    "convert_element_type": "cast",
    "dot_general": "dot",
    "empty2": "empty",
    "fmuladd": "fma",
    "platform_index": "constant_index",
    "ragged_dot_general": "ragged_dot",
    "rev": "reverse",
    "select_n": "select",
    "squeeze": "reshape",
    "unstack": "split",
}
# The parameters that only have another name in JAX.
_SPELLED = {
    "broadcast_in_dim": {"axes": "broadcast_dimensions"},
    "concatenate": {"axis": "dimension"},
    "integer_pow": {"exponent": "y"},
    "iota": {"axis": "dimension"},
    "pad": {"padding": "padding_config"},
    "reduce": {"axes": "dimensions"},
    "reshape": {"order": "dimensions"},
    "rev": {"axes": "dimensions"},
    "sort": {"axis": "dimension", "keys": "num_keys"},
    "tile": {"repeats": "reps"},
}
# The parameters that do not change a result's values: they say where it lies, or how to compile it.
_HARMLESS = {
    "": "sharding out_sharding weak_type shape dtype new_dtype new_sizes index_dtype memory_space",
    "cond": "branches_platforms",
    "device_put": "devices srcs copy_semantics",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
    "layout_constraint": "layout",
    "name": "name",
    "polynomial": "unroll",
    "reduce": "computation",
    "reshard": "dst_sharding concrete_mesh",
    "scan": "unroll ft_out linear _split_transpose",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "split": "sizes",
    "squeeze": "dimensions",
    # Their jaxpr only repeats their name. That of a plain scatter is the f of `x.at[i].apply(f)`.
    **{name.replace("_", "-"): "update_jaxpr" for name in SCATTERS if name != "scatter"},
}


def step_name(primitive: str) -> str:
    return _RENAMED.get(primitive, primitive)


def translated(
    primitive: str, params: Params, inputs: Sequence[Slot], outputs: Sequence[Slot]
) -> tuple[str, Params]:
    """The name and the parameters of the step. `params` holds no jaxpr that became a body."""
    name = step_name(primitive)
    if name not in PARAMETERS:
        raise Untranslatable("")
    for slot in (*inputs, *outputs):
        if not isinstance(slot.dtype, np.dtype) or slot.dtype.kind in "cO":
            raise Untranslatable(f" on {slot.dtype}")
    harmless = f"{_HARMLESS['']} {_HARMLESS.get(primitive, '')}".split()
    equation = _Equation({k: v for k, v in params.items() if k not in harmless}, inputs, outputs)
    if name in _TRANSLATIONS:
        normalized = _TRANSLATIONS[name](equation)
    else:
        spelled = _SPELLED.get(primitive, {})
        normalized = {each: equation.take(spelled.get(each, each)) for each in PARAMETERS[name]}
    if left := [key for key, value in equation.params.items() if _asks_for_something(key, value)]:
        raise Untranslatable(f" with {' and '.join(left)}")
    return name, {key: _plain(value) for key, value in normalized.items()}


def _asks_for_something(name: str, value: Any) -> bool:
    if name == "accuracy" and getattr(value, "name", "") in ("DEFAULT", "HIGHEST"):
        return False  # neither loosens a function's budget, as a tolerance might
    return value is not None and not (isinstance(value, tuple) and not value)


def _plain(value: Any) -> Any:
    if isinstance(value, Window | Indexing):
        return type(value)._make(map(_plain, value))
    if isinstance(value, tuple | list) and not isinstance(value, Precision):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _slice(equation: _Equation) -> Params:
    starts, stops = equation.take("start_indices"), equation.take("limit_indices")
    return {"starts": starts, "stops": stops, "strides": equation.take("strides", [1] * len(stops))}


def _top_k(equation: _Equation) -> Params:
    axis, is_stable = equation.take("axis", -1), equation.take("is_stable", True)
    return {"axis": axis, "is_stable": is_stable, "k": equation.take("k")}


def _default_platform(equation: _Equation) -> Params:
    """The branches of `platform_dependent` all compute the same, so the plainest will do."""
    platforms = equation.take("platforms")
    plain = (i for i, names in enumerate(platforms) if names is None or "cpu" in names)
    return {"index": next(plain, 0)}


def _scan(equation: _Equation) -> Params:
    counts = equation.take("num_consts"), equation.take("num_carry")
    if (groups := equation.take("ft_in")) is not None:  # in place of those, from JAX 0.11 on
        constants, carry, _ = groups.unpack()
        counts = len(constants), len(carry)
    return {"counts": counts} | {name: equation.take(name) for name in ("length", "reverse")}


def _window(equation: _Equation) -> Params:
    sizes = equation.take("window_dimensions")
    strides, padding = equation.take("window_strides"), equation.take("padding")
    gaps = (equation.take(name, [1] * len(sizes)) for name in ("base_dilation", "window_dilation"))
    window = {"window": Window(sizes, strides, padding, *gaps)}
    selection = equation.take("select_prim")  # only the derivatives of a pooling have one
    return {**window, "sign": 1 if selection.name == "ge" else -1} if selection else window


def _indexing(equation: _Equation) -> Indexing:
    """The dimension numbers of a gather and of a scatter have other names, but the same order."""
    equation.take("indices_are_sorted")  # this and the next are promises, and change no result
    equation.take("unique_indices")
    window, dropped, indexed, batched, index_batched = equation.take("dimension_numbers")
    return Indexing(window, (*dropped, *batched), indexed, tuple(zip(batched, index_batched)))


def _gather(equation: _Equation) -> Params:
    fill, is_filled = equation.take("fill_value"), equation.take("mode").name == "FILL_OR_DROP"
    return {"indexing": _indexing(equation), "fill": fill if is_filled else None}


def _scatter(equation: _Equation) -> Params:
    return {"indexing": _indexing(equation), "clips": equation.take("mode").name == "CLIP"}


def _mul(equation: _Equation) -> Params:
    dtype = equation.outputs[0].dtype
    return {"precision": Precision(None if equation.take("out_dtype") is None else (dtype, dtype))}


def _take_result_type(equation: _Equation) -> None:
    dtype = equation.outputs[0].dtype
    is_given = equation.take("preferred_element_type") is not None
    if is_given and not is_float(dtype) and any(is_float(x.dtype) for x in equation.inputs):
        raise Untranslatable(f" with preferred_element_type={dtype} on floats")


def _conv(equation: _Equation) -> Params:
    _take_result_type(equation)
    if _is_algorithm(given := equation.take("precision")):
        raise Untranslatable(f" with precision={given}")
    orders = tuple(equation.take("dimension_numbers"))
    taps = tuple(equation.inputs[1].shape[axis] for axis in orders[1][2:])
    geometry = map(equation.take, ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
    return {
        "orders": orders,
        "window": Window(taps, *geometry),
        "feature_groups": equation.take("feature_group_count"),
        "batch_groups": equation.take("batch_group_count"),
    }


def _dot(equation: _Equation) -> Params:
    return _matrix_product(equation, *equation.take("dimension_numbers"))


def _ragged_dot(equation: _Equation) -> Params:
    numbers = equation.take("ragged_dot_dimension_numbers")
    (ragged,) = numbers.lhs_ragged_dimensions
    groups = {"ragged": ragged, "grouped": numbers.rhs_group_dimensions}
    return {**_matrix_product(equation, *numbers.dot_dimension_numbers), **groups}


def _matrix_product(equation: _Equation, contracted: object, batched: object) -> Params:
    _take_result_type(equation)
    given, dtype = equation.take("precision"), equation.outputs[0].dtype
    left, right = (element_type(x.dtype) for x in equation.inputs[:2])
    if _is_algorithm(given):
        precision = _algorithm(given, left.storage, right.storage)
    else:
        # JAX converts the operands to the result's type, unless they agree or are both float8.
        are_float8 = all(each.is_float and each.bits <= 8 for each in (left, right))
        is_converted = (left != right and not are_float8) or left.is_float != is_float(dtype)
        precision = Precision((dtype, dtype) if is_converted else None)
    return {"contracted": contracted, "batched": batched, "precision": precision}


def _is_algorithm(precision: object) -> bool:
    return hasattr(precision, "accumulation_type") and getattr(precision, "name", "") != "DEFAULT"


def _algorithm(given: Any, left: np.dtype, right: np.dtype) -> Precision:
    """One of JAX's dot algorithms, if it has one pass and says how it accumulates."""
    if preset := getattr(given, "name", ""):
        is_plain = given.accumulation_type and "_X" not in preset and "FAST_ACCUM" not in preset
        # A preset lists its narrowest type first, and takes any float8 type as it is.
        lefts, rights = given.supported_lhs_types, given.supported_rhs_types
        left, right = (lefts[0], rights[0]) if lefts and rights else (left, right)
    else:
        is_plain = given.num_primitive_operations == 1 and not given.allow_imprecise_accumulation
        left, right = given.lhs_precision_type, given.rhs_precision_type
    if not is_plain:
        raise Untranslatable(f" with precision={given}")
    operands = np.dtype(left), np.dtype(right)
    return Precision(operands, np.dtype(given.accumulation_type), preset.startswith("TF32"))


_TRANSLATIONS: dict[str, Callable[[_Equation], Params]] = {
    **dict.fromkeys(SCATTERS, _scatter),
    **{name: _window for name in PARAMETERS if name.startswith("reduce_window")},
    **dict.fromkeys(("select_and_gather_add", "select_and_scatter_add"), _window),
    "constant_index": _default_platform,
    "conv": _conv,
    "dot": _dot,
    "gather": _gather,
    "mul": _mul,
    "ragged_dot": _ragged_dot,
    "round": lambda equation: {
        "ties_to_even": equation.take("rounding_method").name == "TO_NEAREST_EVEN"
    },
    "scan": _scan,
    "slice": _slice,
    "top_k": _top_k,
    "while": lambda equation: {
        "counts": (equation.take("cond_nconsts"), equation.take("body_nconsts"))
    },
}

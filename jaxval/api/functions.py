"""`check_function`"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxval.api.checking import run_to_report
from jaxval.bounds.model import Model
from jaxval.cases.inputs import Input
from jaxval.core.call import Shape
from jaxval.core.case import FINITE, JIT
from jaxval.core.dtypes import element_type
from jaxval.core.errors import choose, require
from jaxval.core.handovers import CONTIGUOUS
from jaxval.core.quantized import Array, QArray, on_host
from jaxval.frontends.calling import ROOT, Convention, FlatKernel
from jaxval.frontends.spec import Spec
from jaxval.report.report import Report
from jaxval.runner.known import KnownSource
from jaxval.runner.settings import (
    DEFAULT_TIMEOUT,
    Settings,
    listed,
    parse_shapes,
    settings_from_arguments,
)
from jaxval.targets.libraries import library_used_by
from jaxval.targets.naming import Kernel, kernel_address

Leaf = Input | Array
"""An input of the user's: a description, a `jax.ShapeDtypeStruct` or an array."""
_OPT_INS = ("nonfinite", "overflow", JIT)


def check_function(
    kernel: Kernel,
    spec: Callable[..., object],
    *inputs: object,
    kwargs: Mapping[str, object] | None = None,
    gradients: bool = False,
    arrays: str | None = None,
    seed: int = 0,
    suite: str = "quick",
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    allow: Iterable[str] | str = (),
    device: str | None = None,
    opt_in: Iterable[str] | str = (),
    assume: Iterable[str] | str = (),
    shapes: Sequence[Sequence[object]] | None = None,
    known: KnownSource = None,
    cache: bool = True,
    isolate: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    workers: int | None = None,
) -> Report:
    """Judges `kernel` against `spec`, a plain JAX function whose dtypes say what may be rounded.

    Args:
        inputs: pytrees of `jax.ShapeDtypeStruct`s or `jaxval.Input`s, which jaxval fills, and of
            arrays and plain Python values, which are used as they are.
        kwargs: more inputs, which the kernel and the spec get by keyword.
        gradients: also judges the kernel's VJP for every float input.
        opt_in: "nonfinite" adds inputs with NaN and infinities, "overflow" adds inputs near
            overflow, and "jit" compiles the kernel.
        shapes: the sizes to try for named dimensions, each with a shape for each array.

    The other options are those of `jaxval.check`.
    """
    require(callable(kernel), f"kernel must be callable, got {type(kernel).__name__}")
    return run_to_report(function_settings(kernel, spec, inputs, locals()), isolate)


def function_settings(
    kernel: Kernel | str,
    spec: Callable[..., object],
    inputs: Sequence[object],
    options: Mapping[str, Any],
    refilled: Collection[int] = (),
) -> Settings:
    """What `check_function` runs. A kernel that is given by name needs `arrays`.

    Args:
        options: all the keywords of `check_function`.
        refilled: the positions, among the arrays, of given ones that get every fill as well.
    """
    require(callable(spec), f"spec must be callable, got {type(spec).__name__}")
    arrays, gradients, assume = options["arrays"], options["gradients"], options["assume"]
    suite = choose("suite", options["suite"], ("quick", "full"))
    opted = [choose("opt_in", name, _OPT_INS) for name in listed(options["opt_in"])]
    keywords = options["kwargs"] or {}
    inputs = (*inputs, *keywords.values())
    leaves = _array_leaves(inputs)
    is_torch = any(str(leaf.dtype).startswith("torch.") for leaf in leaves)
    arrays = arrays or library_used_by(kernel, "torch" if is_torch else None)
    require(not gradients or arrays != "numpy", "gradients need a JAX or a PyTorch kernel")
    described, given = _described(leaves)
    mutable = tuple(i for i, each in enumerate(described) if each.mutable)
    require(not (mutable and gradients), "gradients cannot be judged with mutable inputs")
    convention = Convention.of(inputs, _is_array, gradients)
    convention = replace(convention, mutable=mutable, keywords=tuple(keywords))
    is_finite = FINITE in listed(assume)
    require(
        not (is_finite and "nonfinite" in opted), "assume='finite' rules out opt_in='nonfinite'"
    )
    for entry in parse_shapes(options["shapes"]):
        require(
            len(entry) == len(leaves), f"shapes has {entry}, but there are {len(leaves)} arrays"
        )
    keeps_views = arrays != "jax" and CONTIGUOUS not in listed(assume)
    strides = {i: s for i in given if keeps_views and (s := _strides(leaves[i], arrays))}
    extras = [name for name in opted if name != JIT]
    if options["subnormals"] == "keep":
        extras.append("subnormal")
    model = Model.of(options)
    narrowed = [i for i, x in enumerate(leaves) if _is_int64(x) and not _is_int64(described[i])]
    examples = {i: given.pop(i) for i in refilled}
    traced = Spec(
        spec, convention, described, given, model, suite, extras, narrowed, (), strides, examples
    )
    # The spec has taken the other opt-ins, which are fills.
    arguments = {**options, "arrays": arrays, "opt_in": [JIT] if JIT in opted else []}
    address, omitted = kernel_address(kernel), tuple(_left_out(leaves, traced))
    return settings_from_arguments(
        [traced.record()], _adapted(kernel, traced), arguments, address=address, left_out=omitted
    )


def _left_out(leaves: list[Leaf], spec: Spec) -> Iterator[str]:
    pairs = zip(leaves, spec.inputs)
    if any(str(x.dtype).endswith("float64") and y.dtype != np.float64 for x, y in pairs):
        yield "float64, as such arrays are narrowed to float32 unless jax_enable_x64 is on"


def _strides(array: Any, library: str) -> Shape | None:
    """In elements, if it is a view that the kernel's `library` can take and is not contiguous."""
    if isinstance(array, np.ndarray):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        is_possible = not any(stride % array.itemsize for stride in array.strides)
        is_possible &= library == "numpy" or min(strides, default=0) >= 0
        return strides if is_possible and not array.flags.c_contiguous else None
    return array.stride() if hasattr(array, "stride") and not array.is_contiguous() else None


def _adapted(kernel: Kernel | str, spec: Spec) -> Kernel | str:
    """A kernel from arrays to one array needs no adapter, so a reproducer can copy its source."""
    convention = spec.kernel_convention
    if convention.is_flat and convention.outputs == (ROOT,) and not convention.mutable:
        return kernel
    return FlatKernel(kernel, convention, len(spec.first.outputs))


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _is_int64(leaf: Leaf) -> bool:
    return str(leaf.dtype).removeprefix("torch.") == "int64"


def _array_leaves(inputs: object) -> list[Leaf]:
    leaves = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, QArray))
    has_codes = any(isinstance(x, QArray) for x in leaves)
    require(not has_codes, "check_function takes the codes of a QArray, as a plain array")
    return list(filter(_is_array, leaves))


def _narrowed(array: np.ndarray) -> np.ndarray:
    """As JAX itself does, unless 64-bit types are switched on."""
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and array.size and narrow.dtype != array.dtype:
        _require_fit([array.min(), array.max()], narrow.dtype)
    return narrow


def _require_fit(values: list[float], dtype: np.dtype) -> None:
    element = element_type(dtype)
    fits = all(element.lowest <= value <= element.highest for value in values)
    require(fits, f"an input has values past {dtype}, which need jax_enable_x64")


def _described(leaves: list[Leaf]) -> tuple[list[Input], dict[int, np.ndarray]]:
    """Each array as the spec takes it, and by position the values of those that have any."""
    described, given = [], {}
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Input | jax.ShapeDtypeStruct):
            leaf = given[i] = _narrowed(np.array(on_host(leaf), order="C"))
        each = leaf if isinstance(leaf, Input) else Input(leaf.shape, leaf.dtype)
        if _is_int64(each):
            each = replace(each, dtype=jax.dtypes.canonicalize_dtype(each.dtype))
            ends = [end for end in each.within or () if end and math.isfinite(end)]
            _require_fit(ends, each.dtype)
        is_usable = jax.dtypes.canonicalize_dtype(each.dtype) == each.dtype
        require(is_usable, f"an input has dtype {each.dtype}, which needs jax_enable_x64")
        described.append(each)
    require(described, "give at least one input: a jax.ShapeDtypeStruct, an Input or an array")
    sized = {size for each in described for size in each.shape}
    for name in (name for each in described for name in each.names):
        require(name in sized, f"below names {name!r}, which is in no input's shape")
    return described, given

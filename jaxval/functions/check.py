"""`check_function`"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxval.api import run_to_report
from jaxval.bounds.model import Model
from jaxval.core.case import JIT
from jaxval.core.errors import choose, require
from jaxval.core.quantized import QArray, on_host
from jaxval.functions.calling import Convention, FlatKernel
from jaxval.functions.inputs import Input
from jaxval.functions.spec import Spec
from jaxval.report.report import Report
from jaxval.runner.known import KnownSource
from jaxval.runner.settings import DEFAULT_TIMEOUT, settings_from_keywords
from jaxval.targets.libraries import library_used_by
from jaxval.targets.naming import Kernel

_OPT_INS = ("nonfinite", "overflow", JIT)


def check_function(
    kernel: Kernel,
    spec: Callable[..., Any],
    *inputs: Any,
    gradients: bool = False,
    arrays: str | None = None,
    seed: int = 0,
    suite: str = "quick",
    subnormals: str = "any",
    operands: str | None = None,
    algorithm: str | None = None,
    device: str | None = None,
    opt_in: Iterable[str] | str = (),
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
        gradients: also judges the kernel's VJP for every float input.
        opt_in: "nonfinite" adds inputs with NaN and infinities, "overflow" adds inputs near
            overflow, and "jit" compiles the kernel.

    The other options are those of `jaxval.check`.
    """
    for name, function in (("kernel", kernel), ("spec", spec)):
        require(callable(function), f"{name} must be callable, got {type(function).__name__}")
    choose("suite", suite, ("quick", "full"))
    opted = [
        choose("opt_in", n, _OPT_INS) for n in ([opt_in] if isinstance(opt_in, str) else opt_in)
    ]
    arrays = arrays or library_used_by(kernel)
    require(not gradients or arrays != "numpy", "gradients need a JAX or a PyTorch kernel")
    described, given = _described(inputs)
    convention = Convention.of(inputs, _is_array, gradients)
    extras = [name for name in opted if name != JIT] + ["subnormal"] * (subnormals == "keep")
    model = Model(subnormals, operands, algorithm)
    traced = Spec(spec, convention, described, given, model, suite, extras)
    keywords = vars(model) | {
        "arrays": arrays,
        "seed": seed,
        "suite": suite,
        "device": device,
        "opt_in": [JIT] * (JIT in opted),
        "known": known,
        "cache": cache,
        "timeout": timeout,
        "workers": workers,
    }
    return run_to_report(
        settings_from_keywords([traced.record()], _adapted(kernel, traced), keywords), isolate
    )


def _adapted(kernel: Kernel, spec: Spec) -> Kernel:
    """A kernel from arrays to one array needs no adapter, so a reproducer can copy its source."""
    program = spec.program(spec.sketches[0].sizes)
    if spec.convention.is_flat:
        structs = (jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in program.inputs)
        if _is_array(jax.eval_shape(spec.function, *structs)):
            return kernel
    return FlatKernel(kernel, spec.convention, len(program.outputs))


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _described(inputs: Any) -> tuple[list[Input], dict[int, np.ndarray]]:
    """Every array among the inputs, and by position the values of those that have any."""
    leaves = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, QArray))
    require(
        not any(isinstance(x, QArray) for x in leaves),
        "check_function takes the codes of a QArray, as a plain array",
    )
    described, given = [], {}
    for i, leaf in enumerate(filter(_is_array, leaves)):
        if not isinstance(leaf, Input | jax.ShapeDtypeStruct):
            array = on_host(leaf)
            # As JAX itself does, unless 64-bit types are switched on.
            leaf = given[i] = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        each = leaf if isinstance(leaf, Input) else Input(leaf.shape, leaf.dtype)
        is_usable = jax.dtypes.canonicalize_dtype(each.dtype) == each.dtype
        require(is_usable, f"an input has dtype {each.dtype}, which needs jax_enable_x64")
        described.append(each)
    require(described, "give at least one input: a jax.ShapeDtypeStruct, an Input or an array")
    sized = {size for each in described for size in each.shape}
    for name in (name for each in described for name in each.names):
        require(name in sized, f"below names {name!r}, which is in no input's shape")
    return described, given

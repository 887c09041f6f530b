"""A JAX kernel as the StableHLO that it traces to, which holds for this one shape."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

import numpy as np

from jaxval import catalog
from jaxval.cases.saved import SavedCase
from jaxval.core.case import IN_PLACE
from jaxval.core.privacy import public
from jaxval.reproducer import literals
from jaxval.reproducer.kernels import KernelSource
from jaxval.reproducer.syntax import Unwritable
from jaxval.targets import configuration
from jaxval.targets.direct import Target

_LONGEST_LISTING = 60
# A location is a traceback of no frames, so it names no file.
_NO_FILES = {
    "jax_include_full_tracebacks_in_locations": True,
    "jax_traceback_in_locations_limit": 0,
}
# A constant with more than one distinct number in it.
_ARRAY_CONSTANT = re.compile(r'constant dense(?:_resource|<[\["])')


def exported(target: Target, saved: SavedCase) -> KernelSource:
    if target.device.library != "jax" or saved.result.case is None:
        raise Unwritable("it is not a JAX kernel")
    import jax

    from jaxval.targets.compiled import arguments_of, traceable

    program, call = saved.result.case.program, saved.call
    arguments = arguments_of(target, program, call)
    leaves, tree = jax.tree.flatten(arguments)
    platform = "cuda" if target.device.platform == "gpu" else target.device.platform
    with configuration.adopted(saved.configuration), _options(jax, _NO_FILES):
        # Exports are cached by kernel, and the run's own has file names in it. A partial is new.
        function = traceable(
            replace(target, kernel=functools.partial(target.kernel)), program, call
        )

        @jax.jit
        def kernel(*flat: jax.Array) -> list[object]:
            output = function(*jax.tree.unflatten(tree, flat))
            outputs = output if type(output) is tuple else [output]
            return [getattr(y, "values", y) for y in outputs]

        leaves = [np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x))) for x in leaves]
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        export = jax.export.export(kernel, platforms=[platform])(*specs)
        listing = kernel.trace(*specs).lower(lowering_platforms=(platform,)).as_text()
    located = export.mlir_module()
    is_ours = target.interface.own and catalog.is_builtin(target.operator)
    if not is_ours and _ARRAY_CONSTANT.search(located):
        raise Unwritable("it holds an array, which may be weights")
    serialized = np.frombuffer(export.serialize(), np.uint8)
    extra = literals.value_source(leaves[len(jax.tree.leaves(arguments[0])) :])
    donation = ", donate_argnums=0" if program.mode == IN_PLACE else ""
    shown = literals.comment(listing) + "\n" if listing.count("\n") <= _LONGEST_LISTING else ""
    statements = [
        f"{shown}EXPORTED = {literals.array_source(serialized)}",
        "def run(*inputs):\n"
        f"    arguments = [*jax.tree.leaves(inputs), *{extra}]\n"
        "    kernel = jax.export.deserialize(bytearray(EXPORTED)).call\n"
        f"    outputs = jax.jit(kernel{donation})(*arguments)\n"
        "    return tuple(outputs) if len(outputs) > 1 else outputs[0]",
    ]
    origin = "The kernel is StableHLO, serialized by jax.export."
    return KernelSource(
        origin, "jax", call.inputs, statements, is_public=public(located) == located
    )


@contextlib.contextmanager
def _options(jax: ModuleType, options: dict[str, int]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in options.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield

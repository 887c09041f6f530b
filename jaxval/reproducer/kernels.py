"""The ways in which a script can come by its kernel. Each defines `run(*inputs)`."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.core.case import CALL, IN_PLACE, RUNTIME
from jaxval.reproducer import literals
from jaxval.reproducer.embed import Embedding
from jaxval.reproducer.syntax import NotEmbeddable
from jaxval.targets.direct import Target
from jaxval.targets.naming import kernel_name

_RESERVED = ("run", "main", "INPUTS", "OUTPUTS", "RECORDED", "EXPORTED", "codes", "kernel")
_RESERVED_BY_RUNTIME = ("unpacked", "imported", "to_torch", "from_torch", "address", "is_right")
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_matmul_precision": None,
    "jax_numpy_rank_promotion": "allow",
}
_LONGEST_STABLEHLO = 60


@dataclass
class KernelSource:
    origin: str
    """What the reader should know of where the kernel comes from."""
    library: str
    embedding: Embedding = field(
        default_factory=lambda: Embedding((*_RESERVED, *_RESERVED_BY_RUNTIME))
    )


def embedded(target: Target, saved: SavedCase) -> KernelSource:
    if target.interface.own and target.operator.implementation is None:
        raise NotEmbeddable("it is one of jaxval's operators")
    source = KernelSource(
        "The kernel's source is copied below. To try another, give MODULE:FUNCTION.",
        target.device.library,
    )
    copy = source.embedding.expression(target.kernel)
    source.embedding.statements.append(
        f"kernel = imported(sys.argv[1]) if sys.argv[1:] else {copy}"
    )
    return _calling(source, target, saved)


def by_name(target: Target, saved: SavedCase) -> KernelSource:
    name = saved.kernel or kernel_name(target.operator.kernel())
    if saved.kernel is None and target.operator.implementation is None:
        name = f"jaxval.ops:{target.operator.name}"
    if "<" in name or name.startswith("__main__:") or hasattr(target.kernel, "convention"):
        raise NotEmbeddable("it cannot be imported")
    source = KernelSource(
        "The kernel is imported by name: run this where its module is found.", target.device.library
    )
    source.embedding.statements += [
        f"kernel = imported(sys.argv[1] if sys.argv[1:] else {name!r})",
        'if real := sys.modules.get("jaxval"):  # the kernel knows the real types\n'
        "    QArray, QuantInfo = real.QArray, real.QuantInfo",
    ]
    return _calling(source, target, saved)


def exported(target: Target, saved: SavedCase) -> KernelSource:
    """The StableHLO that the kernel traces to, which holds for this one shape."""
    if target.device.library != "jax" or saved.result.case is None:
        raise NotEmbeddable("it is not a JAX kernel")
    import jax

    from jaxval.targets.compiled import arguments_of, traceable

    program = saved.result.case.program
    function = traceable(target, program, saved.call)
    arguments = arguments_of(target, program, saved.call)
    leaves, tree = jax.tree.flatten(arguments)
    leaves = [np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x))) for x in leaves]

    @jax.jit
    def kernel(*flat: Any) -> list[Any]:
        output = function(*jax.tree.unflatten(tree, flat))
        return [getattr(y, "values", y) for y in (output if type(output) is tuple else [output])]

    platforms = ["cuda" if target.device.platform == "gpu" else target.device.platform]
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    serialized = jax.export.export(kernel, platforms=platforms)(*specs).serialize()
    listing = kernel.trace(*specs).lower(lowering_platforms=tuple(platforms)).as_text()
    source = KernelSource("The kernel is StableHLO, serialized by jax.export.", "jax")
    code, extra = source.embedding, leaves[len(jax.tree.leaves(arguments[0])) :]
    code.name_for(jax, "jax")
    donation = ", donate_argnums=0" * (program.mode == IN_PLACE)
    code.statements += [
        (literals.comment(listing) + "\n") * (listing.count("\n") <= _LONGEST_STABLEHLO)
        + f"EXPORTED = {literals.array_source(np.frombuffer(serialized, np.uint8))}",
        "def run(*inputs):\n"
        f"    arguments = [*jax.tree.leaves(inputs), *{code.expression(extra)}]\n"
        "    kernel = jax.export.deserialize(bytearray(EXPORTED)).call\n"
        f"    outputs = jax.jit(kernel{donation})(*arguments)\n"
        "    return tuple(outputs) if len(outputs) > 1 else outputs[0]",
    ]
    return source


def recorded(saved: SavedCase) -> KernelSource:
    if not saved.outputs:
        raise NotEmbeddable("it gave no output")
    source = KernelSource(
        "The kernel is out of reach: `run` returns what it gave. Call it there instead.", "numpy"
    )
    output = saved.outputs if len(saved.outputs) > 1 else saved.outputs[0]
    source.embedding.statements += [
        f"RECORDED = {source.embedding.expression(output)}",
        "def run(*inputs):\n    return RECORDED",
    ]
    return source


def _calling(source: KernelSource, target: Target, saved: SavedCase) -> KernelSource:
    """Adds a `run` that calls `kernel` just as the harness did."""
    code, call = source.embedding, saved.call
    mode = saved.result.case.program.mode if saved.result.case else CALL

    def spell(value: Any, name: str = "") -> str:
        for position, tensor in enumerate(call.inputs):
            if value is tensor:
                return f"inputs[{position}]"
        is_tensor = mode == RUNTIME and name in target.operator.runtime
        return code.expression(np.array(value, np.int32) if is_tensor else value)

    def spelled(*args: Any, **kwargs: Any) -> str:
        named = [f"{name}={spell(value, name)}" for name, value in kwargs.items()]
        return f"kernel({', '.join([*map(spell, args), *named])})"

    text = target.interface.invoke(spelled, target.operator, call)
    lines = f"def run(*inputs):\n    return {text}"
    if source.library == "jax":
        code.imports.append("import jax")
        config = getattr(sys.modules.get("jax"), "config", None)
        for flag, default in _JAX_DEFAULTS.items():
            if (value := getattr(config, flag, default)) != default:
                code.statements.insert(0, f"jax.config.update({flag!r}, {value!r})")
        donation = "(donate_argnums=0)" * (mode == IN_PLACE)
        lines = f"@jax.jit{donation}\n" * (mode != CALL) + lines
    code.statements.append(lines)
    return source

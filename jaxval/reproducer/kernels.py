"""The ways in which a script can come by its kernel. Each defines `run(*inputs)`."""

import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxval.cases.saved import SavedCase
from jaxval.catalog import is_builtin, is_chain
from jaxval.core.case import CALL, IN_PLACE, RUNTIME
from jaxval.core.privacy import public
from jaxval.core.quantized import BlockInfo, HostTensor, QArray, QuantInfo, values_of
from jaxval.reproducer import copying
from jaxval.reproducer.literals import array_source, comment, value_source
from jaxval.reproducer.syntax import Unwritable, is_public
from jaxval.targets import configuration
from jaxval.targets.direct import Target
from jaxval.targets.naming import split_name
from jaxval.verdict.contract import as_returned

_REAL_TYPES = """
if real := sys.modules.get("jaxval"):  # the kernel knows the real types
    QArray, QuantInfo = real.QArray, real.QuantInfo"""
_LONGEST_LISTING = 60
# A location is a traceback of no frames, so it names no file.
_NO_FILES = {
    "jax_include_full_tracebacks_in_locations": True,
    "jax_traceback_in_locations_limit": 0,
}
# A constant with more than one distinct number in it.
_ARRAY_CONSTANT = re.compile(r'constant dense(?:_resource|<[\["])')


@dataclass(frozen=True)
class KernelSource:
    origin: str
    """What the reader should know of where the kernel comes from."""
    library: str
    inputs: tuple[HostTensor, ...]
    """As the kernel is handed them."""
    statements: list[str]
    copy: str = ""
    """The user's own source, which goes before the statements."""
    is_public: bool = True
    is_doubtful: bool = False
    """Whether it may be another kernel than the one that failed."""
    is_bare: bool = False
    """Whether it needs nothing but NumPy and its library. See `in_numpys_types`."""


def copied(target: Target, saved: SavedCase) -> KernelSource:
    if target.interface.own:
        raise Unwritable("jaxval made it")
    kernel = getattr(target.kernel, "adapted", target.kernel)
    copy, expression = copying.copy_of(kernel)
    if not copy and saved.address:
        raise Unwritable("it has no source of the user's, and its name says it all")
    bound = kernel.keywords if isinstance(kernel, functools.partial) else {}
    plain = {name: value for name, value in bound.items() if copying.is_plain(value)}
    given = _importing("sys.argv[1]", plain, saved).replace("\n", "\n    ")
    origin = "The kernel's source is copied below. To try another, give MODULE:FUNCTION."
    finding = f"if sys.argv[1:]:\n    {given}\nelse:\n    under_test = {expression}"
    return _calling(target, saved, origin, finding, copy)


def by_name(target: Target, saved: SavedCase) -> KernelSource:
    address = saved.address
    is_in_ops = not (target.operator.implementation or is_chain(target.operator.name))
    if target.interface.own and is_in_ops:
        address = f"jaxval.ops:{target.operator.name}"
    if address is None:
        raise Unwritable("no name leads to it")
    source, path, keywords = split_name(address)
    if source.endswith(".py") and (Path(source).is_absolute() or public(source) != source):
        source = Path(source).name
    bound = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    name = f"{source}:{path}({bound})" if bound else f"{source}:{path}"
    origin = "The kernel is imported by name: run this where its module is found."
    finding = _importing(f"sys.argv[1] if sys.argv[1:] else {name!r}", keywords, saved)
    return _calling(target, saved, origin, finding)


def recorded(saved: SavedCase) -> KernelSource:
    origin = "The kernel is out of reach: `run` returns what it gave. Call it there instead."
    output = f"RECORDED = {value_source(as_returned(saved.outputs))}"
    run = "def run(*inputs):\n    return RECORDED"
    return KernelSource(origin, "numpy", saved.call.inputs, [output, run])


def spelled(target: Target, saved: SavedCase, is_recorded: bool = False) -> KernelSource:
    """One operator of a PyTorch model. If it `is_recorded`, the script calls it only on request."""
    origin = "The kernel is one of PyTorch's operators."
    statements = [target.kernel.spelling.source]  # type: ignore[attr-defined]
    lines = ["def run(*inputs):", "outputs = operator(*inputs)"]
    if is_recorded:
        origin = (
            "PyTorch's own kernel may not have this fault, so `run` returns the recording.\n"
            "Put your kernel, mode or tensor class in place below, and pass --run to call it."
        )
        outputs = tuple(y.astype(in_numpys_types(y.dtype)) for y in map(values_of, saved.outputs))
        statements.append(f"RECORDED = {value_source(as_returned(outputs))}")
        lines.insert(1, 'if "--run" not in sys.argv:\n        return RECORDED')
    for i, spec in enumerate(target.operator.output_specs(saved.call)):
        if in_numpys_types(spec.storage) != spec.storage:
            lines.append(f"assert outputs[{i}].dtype == torch.{spec.dtype}")
            lines.append(f"outputs[{i}] = outputs[{i}].float()")
    lines.append("return outputs if len(outputs) > 1 else outputs[0]")
    inputs = tuple(x.astype(in_numpys_types(x.dtype)) for x in saved.call.inputs)
    return KernelSource(origin, "torch", inputs, [*statements, "\n    ".join(lines)], is_bare=True)


def in_numpys_types(dtype: np.dtype) -> np.dtype:
    """float32 holds the floats that NumPy lacks."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def exported(target: Target, saved: SavedCase) -> KernelSource:
    """A JAX kernel as the StableHLO that it traces to, which holds for this one shape."""
    if target.device.library != "jax" or saved.result.case is None:
        raise Unwritable("it is not a JAX kernel")
    import jax

    from jaxval.targets.compiled import arguments_of, traceable

    program, call = saved.result.case.program, saved.call
    arguments = arguments_of(target, program, call)
    leaves, tree = jax.tree.flatten(arguments)
    platform = "cuda" if target.device.platform == "gpu" else target.device.platform
    with configuration.adopted(saved.configuration), configuration.jax_options(_NO_FILES):
        # Exports are cached by kernel, and the run's own has file names in it. A partial is new.
        fresh = replace(target, kernel=functools.partial(target.kernel))
        function = traceable(fresh, program, call)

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
    is_ours = target.interface.own and is_builtin(target.operator)
    if not is_ours and _ARRAY_CONSTANT.search(located):
        raise Unwritable("it holds an array, which may be weights")
    serialized = np.frombuffer(export.serialize(), np.uint8)
    extra = value_source(leaves[len(jax.tree.leaves(arguments[0])) :])
    donation = ", donate_argnums=0" if program.mode == IN_PLACE else ""
    shown = comment(listing) + "\n" if listing.count("\n") <= _LONGEST_LISTING else ""
    statements = [
        f"{shown}EXPORTED = {array_source(serialized)}",
        "def run(*inputs):\n"
        f"    arguments = [*jax.tree.leaves(inputs), *{extra}]\n"
        "    kernel = jax.export.deserialize(bytearray(EXPORTED)).call\n"
        f"    outputs = jax.jit(kernel{donation})(*arguments)\n"
        "    return tuple(outputs) if len(outputs) > 1 else outputs[0]",
    ]
    origin = "The kernel is StableHLO, serialized by jax.export."
    is_clean = public(located) == located
    return KernelSource(origin, "jax", call.inputs, statements, is_public=is_clean)


def _importing(name: str, bound: dict[str, object], saved: SavedCase) -> str:
    """Statements that import `under_test`. `name` is an expression that gives MODULE:FUNCTION."""
    keywords = "".join(f", {key}={value_source(value)}" for key, value in bound.items())
    values = (*saved.call.inputs, *saved.call.attrs.values())
    is_quantized = any(isinstance(value, QArray | QuantInfo) for value in values)
    real_types = _REAL_TYPES if is_quantized else ""
    if any(isinstance(getattr(value, "qinfo", value), BlockInfo) for value in values):
        real_types += "\n    BlockInfo = real.BlockInfo"
    return f"under_test = imported({name}{keywords}){real_types}"


def _calling(
    target: Target, saved: SavedCase, origin: str, finding: str, copy: str = ""
) -> KernelSource:
    """For a script that calls `under_test`, which the statements of `finding` define."""
    inputs, statements = target.interface.widened(saved.call.inputs), [finding, _run(target, saved)]
    may_be_shown = all(map(is_public, [copy, *statements]))
    return KernelSource(origin, target.device.library, inputs, statements, copy, may_be_shown)


def _run(target: Target, saved: SavedCase) -> str:
    """A `run` that calls the kernel just as the harness did."""
    mode = saved.result.case.program.mode if saved.result.case else CALL

    def spell(value: object, name: str = "") -> str:
        for position, tensor in enumerate(saved.call.inputs):
            if value is tensor:
                return f"inputs[{position}]"
        is_tensor = mode == RUNTIME and name in target.operator.runtime
        return value_source(np.array(value, np.int32) if is_tensor else value)

    def spelled(*args: object, **kwargs: object) -> str:
        named = [f"{name}={spell(value, name)}" for name, value in kwargs.items()]
        return f"under_test({', '.join([*map(spell, args), *named])})"

    # The interface calls `spelled` as it would the kernel, which gives the text of that call.
    if convention := getattr(target.kernel, "convention", None):
        text = _flattened(convention.apply(spelled, saved.call.inputs), convention)
    else:
        text = target.interface.invoke(spelled, target.operator, saved.call)
    definition = f"def run(*inputs):\n    return {text}"
    if target.device.library != "jax" or mode == CALL:
        return definition
    decorator = "@jax.jit(donate_argnums=0)" if mode == IN_PLACE else "@jax.jit"
    return f"{decorator}\n{definition}"


def _flattened(call: str, convention: Any) -> str:
    """From the text of a call by `check_function` to that of its outputs, where that is simple."""
    paths = [place.path for place in convention.outputs or ()]
    is_tuple = len(paths) > 1 and paths == [(str(i),) for i in range(len(paths))]
    is_plain = not (convention.gradients or convention.has_state or convention.mutable)
    # An array within a container would be spelled as a literal, and not as one of the inputs.
    has_all = all(f"inputs[{i}]" in call for i in range(convention.count))
    if not (is_plain and has_all and (is_tuple or paths == [()])):
        raise Unwritable("only jaxval can call it")
    return f"tuple({call})" if is_tuple else call

"""Runs a JAX kernel under `jit`: alone, in a pack, in place, or exported with dynamic shapes."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import export

from jaxval.core.attributes import Attrs
from jaxval.core.call import Call
from jaxval.core.case import DYNAMIC, IN_PLACE, RUNTIME, Program
from jaxval.core.errors import Violation
from jaxval.core.quantized import Tensor, register_with_jax, values_of, with_values
from jaxval.targets.direct import Target, fetch, own_kernel, to_device

register_with_jax()

Arguments = tuple[tuple[Tensor, ...], Attrs]
"""What varies between the fills of a program: the inputs, and attributes that are tensors."""
Traceable = Callable[[tuple[Tensor, ...], Attrs], Any]
"""A kernel as a function of its `Arguments`."""


class Pack:
    """Several programs compiled as one, which costs far less than compiling each."""

    def __init__(self, target: Target, programs: Sequence[Program], examples: Sequence[Call]):
        self._target, self._programs = target, programs
        functions = [traceable(target, *pair) for pair in zip(programs, examples)]

        def pack(arguments: list[Arguments]) -> list[object]:
            return [function(*each) for function, each in zip(functions, arguments)]

        with jax.default_device(target.device.handle):
            self._compiled = jax.jit(pack).lower(self._arguments(examples)).compile()

    def __call__(self, calls: Sequence[Call]) -> list[object]:
        """The outputs for one call of each program."""
        return [fetch(output) for output in jax.device_get(self._compiled(self._arguments(calls)))]

    def _arguments(self, calls: Sequence[Call]) -> list[Arguments]:
        return [arguments_of(self._target, *pair) for pair in zip(self._programs, calls)]


def compile_alone(target: Target, program: Program, example: Call) -> Callable[[Call], object]:
    if program.mode == IN_PLACE:
        return _in_place(target, program, example)
    pack = Pack(target, [program], [example])
    return lambda call: pack([call])[0]


def of_arrays(target: Target, program: Program, call: Call, donates: bool) -> Callable[..., Any]:
    """The kernel under `jit`, as a function of the arrays in the inputs of `call`."""
    function, (_, tensors) = traceable(target, program, call), arguments_of(target, program, call)

    @jax.jit(donate_argnums=0 if donates else ())
    def jitted(arrays: Sequence[jax.Array], tensors: Attrs) -> object:
        return function(tuple(map(with_values, call.inputs, arrays)), tensors)

    def run(*arrays: jax.Array) -> object:
        # On the CPU a transfer may borrow the host's memory, which XLA cannot take over.
        owned = jax.device_put(arrays, may_alias=False) if donates else arrays
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return jitted(owned, tensors)

    return run


def arguments_of(target: Target, program: Program, call: Call) -> Arguments:
    names = target.operator.runtime if program.mode == RUNTIME else ()
    tensors: Attrs = {name: np.array(call.attrs[name], np.int32) for name in names}
    if call.attrs.get("out_qinfo"):
        tensors["out_qinfo"] = call.attrs["out_qinfo"]
    return call.inputs, tensors


def traceable(target: Target, program: Program, example: Call) -> Traceable:
    attrs, extra = example.attrs, {}
    if program.mode == RUNTIME and target.interface.own:
        target = replace(target, kernel=own_kernel(target.operator, "_runtime"))
        extra = {"output_shape": target.operator.output_specs(example)[0].shape}

    def function(inputs: tuple[Tensor, ...], tensors: Attrs) -> object:
        return target.invoke(Call(inputs, attrs | tensors), **extra)

    if program.mode != DYNAMIC:
        return function
    return _exported(_Dynamic(target, replace(program, shapes=()), function, example)).call


@dataclass(frozen=True)
class _Dynamic:
    """A program with symbolic shapes. It is equal at all shapes, so one export serves them all."""

    target: Target
    shapeless: Program
    function: Traceable = field(compare=False)
    example: Call = field(compare=False)


@functools.lru_cache(maxsize=8)
def _exported(dynamic: _Dynamic) -> export.Exported:
    scope = export.SymbolicScope()
    inputs, tensors = arguments_of(dynamic.target, dynamic.shapeless, dynamic.example)
    specs = []
    for tensor, symbolic in zip(inputs, dynamic.shapeless.symbolic):
        shape = export.symbolic_shape(symbolic, scope=scope)
        specs.append(with_values(tensor, jax.ShapeDtypeStruct(shape, values_of(tensor).dtype)))
    platforms = ["cpu"] if dynamic.target.device.platform == "cpu" else None
    return export.export(jax.jit(dynamic.function), platforms=platforms)(tuple(specs), tensors)


def _in_place(target: Target, program: Program, example: Call) -> Callable[[Call], object]:
    function = traceable(target, program, example)

    @jax.jit(donate_argnums=0)
    def donating(buffer: jax.Array, inputs: tuple[Tensor, ...], tensors: Attrs) -> object:
        return function((with_values(inputs[0], buffer), *inputs[1:]), tensors)

    def run(call: Call) -> object:
        inputs, tensors = arguments_of(target, program, call)
        # On the CPU a transfer may borrow the host's memory, which XLA cannot take over.
        first = to_device(np.asarray(values_of(inputs[0])), target.device)
        buffer = jax.device_put(first, may_alias=False)
        address = buffer.unsafe_buffer_pointer()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            output = donating(buffer, inputs, tensors)
        if values_of(output).unsafe_buffer_pointer() != address:
            raise Violation("not in place", "the donated buffer was not reused for the output")
        return fetch(output)

    return run

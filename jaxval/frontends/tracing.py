"""From a JAX function to a program: calls are inlined, and steps that do nothing are dropped."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxval.graph.program import Program, Slot, Step

_CALLS = (
    *("jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"),
    "composite",
)
# JAX 0.12 computes this part of erf's derivative by splitting bits, which no bound can follow.
_PLAIN_FORMS = {"exp_neg_sq": lambda x: jax.lax.exp(-jax.lax.square(x))}
_PRINTS = ("debug_callback", "debug_print")
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
_BODIES = {
    "while": ("cond_jaxpr", "body_jaxpr"),
    "scan": ("jaxpr",),
    "reduce": ("jaxpr",),
    "reduce_window": ("jaxpr",),
}


def trace(function: Callable[..., Any], *inputs: Any, is_spec: bool = False) -> tuple[Program, Any]:
    """The program, and the pytree of shapes that `function` returns.

    Of a spec only the meaning counts, so it gets the plain forms of JAX's own functions.
    """
    traced = jax.jit(function).trace(*inputs)
    # The low-level jaxpr has the expansions of such primitives as searchsorted.
    return _lowered(traced.lojax.jaxpr, "", is_spec), traced.out_info


def _lowered(jaxpr: Any, source: str, is_spec: bool) -> Program:
    builder = _Builder(is_spec)
    program = builder.program
    program.inputs = tuple(builder.slot(var.aval) for var in _opened(jaxpr)[0].invars)
    program.outputs = builder.inline(jaxpr, program.inputs, source)
    needed, kept = set(program.outputs), []
    for step in reversed(program.steps):
        if step.has_effects or needed.intersection(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    program.steps = kept[::-1]
    program.constants = {slot: x for slot, x in program.constants.items() if slot in needed}
    return program


class _Builder:
    def __init__(self, is_spec: bool) -> None:
        self.program, self._is_spec = Program(), is_spec
        self._numbers = itertools.count()
        self._scalars: dict[tuple[Any, bytes], Slot] = {}

    def slot(self, aval: Any) -> Slot:
        return Slot(next(self._numbers), getattr(aval, "shape", ()), getattr(aval, "dtype", _NONE))

    def constant(self, value: Any, aval: Any) -> Slot:
        """Equal scalars share a slot, so that the analysis sees them as one."""
        slot = self.slot(aval)
        is_key = jax.dtypes.issubdtype(slot.dtype, jax.dtypes.extended)
        array = value if is_key else np.asarray(value).astype(slot.dtype, copy=False)
        if not slot.shape and not is_key:
            slot = self._scalars.setdefault((slot.dtype, array.tobytes()), slot)
        self.program.constants[slot] = array
        return slot

    def inline(self, called: Any, inputs: Sequence[Slot], caller: str) -> tuple[Slot, ...]:
        """`caller` is the line of the call, for the steps that have none of their own."""
        jaxpr, constants = _opened(called)
        is_library = _is_library(jaxpr) and caller
        slots = {var: self.constant(x, var.aval) for var, x in zip(jaxpr.constvars, constants)}
        slots.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Slot:
            return self.constant(var.val, var.aval) if isinstance(var, Literal) else slots[var]

        for eqn in jaxpr.eqns:
            source = caller if is_library else source_info_util.summarize(eqn.source_info) or caller
            results = self._add(eqn, tuple(map(read, eqn.invars)), source)
            slots.update(zip(eqn.outvars, results))
        return tuple(map(read, jaxpr.outvars))

    def _add(self, eqn: Any, inputs: tuple[Slot, ...], source: str) -> tuple[Slot, ...]:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:
            called = next(params[key] for key in _CALLED if key in params)
            jaxpr, _ = _opened(called)
            plain = _PLAIN_FORMS.get(jaxpr.debug_info.func_name)
            if plain and self._is_spec and _is_library(jaxpr):
                shapes = (jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in inputs)
                called = jax.make_jaxpr(plain)(*shapes)
            return self.inline(called, inputs, source)
        bodies = params["branches"] if name == "cond" else map(params.get, _BODIES.get(name, ()))
        outputs = tuple(self.slot(var.aval) for var in eqn.outvars)
        if name == "scan" and "ft_in" in params:
            constants, carried, _ = map(len, params["ft_in"].unpack())
            params = params | {"num_consts": constants, "num_carry": carried}
        step = Step(name, inputs, outputs, params, source, eqn.primitive)
        step.bodies = tuple(_lowered(body, source, self._is_spec) for body in bodies)
        inner = (each.has_effects for body in step.bodies for each in body.steps)
        step.has_effects = any(inner) if step.bodies else bool(eqn.effects) and name not in _PRINTS
        self.program.steps.append(step)
        return outputs


_NONE = np.dtype(object)


def _opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _is_library(jaxpr: Any) -> bool:
    """JAX's own functions are traced once, so their steps carry the line of their first caller."""
    filename = jaxpr.debug_info.func_filename or ""
    return filename.startswith(jax.__path__[0])

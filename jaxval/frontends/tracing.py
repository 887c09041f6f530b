"""From a JAX function to a graph: calls are inlined, and steps that lead nowhere are dropped."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxval.frontends.block_scaling import EXPANSIONS
from jaxval.frontends.primitives import Untranslatable, translated
from jaxval.graph.building import Builder
from jaxval.graph.program import Graph, Slot, Step

_CALLS = (
    *("jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"),
    "composite",
)
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
_BODIES = {
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    **dict.fromkeys(("scan", "reduce", "reduce_window"), ("jaxpr",)),
}
# JAX 0.12 computes this part of erf's derivative by splitting bits, which no bound can follow.
_PLAIN_FORMS = {"exp_neg_sq": lambda x: jax.lax.exp(-jax.lax.square(x))}
_PRINTS = ("debug_callback", "debug_print")


class Traced(NamedTuple):
    graph: Graph
    returned: Any
    """The pytree of shapes that the function returns."""
    equations: Mapping[Step, JaxprEqn]
    """What JAX calls each step, and runs for it."""


def trace(function: Callable[..., object], *inputs: object, is_spec: bool = False) -> Traced:
    """Of a spec only the meaning counts, so it gets the plain forms of JAX's own functions."""
    traced = jax.jit(function).trace(*inputs)
    tracer = _Tracer(is_spec)
    # The low-level jaxpr has the expansions of such primitives as searchsorted.
    graph = tracer.graph(Builder(), traced.lojax.jaxpr, "")
    return Traced(graph, traced.out_info, tracer.equations)


class _Tracer:
    def __init__(self, is_spec: bool) -> None:
        self._is_spec = is_spec
        self.equations: dict[Step, JaxprEqn] = {}
        self._with_effects: set[Step] = set()
        """These do more than give results, as a write to a reference does."""
        self._ones: set[Slot] = set()
        """JAX fills in a missing scale by casting ones, which must not count as a rounding."""

    def graph(self, builder: Builder, called: Jaxpr | ClosedJaxpr, source: str) -> Graph:
        inputs = [_slot(builder, var) for var in _opened(called)[0].invars]
        outputs = self._inline(builder, called, inputs, source)
        return builder.finish(inputs, outputs, kept=self._with_effects)

    def _inline(
        self,
        builder: Builder,
        called: Jaxpr | ClosedJaxpr,
        inputs: Sequence[Slot],
        caller: str,
        is_ours: bool = False,
    ) -> tuple[Slot, ...]:
        """`caller` is the line of the call, for the steps that have none of their own."""
        jaxpr, constants = _opened(called)
        is_library = (is_ours or _is_library(jaxpr)) and caller
        slots = {var: _constant(builder, x, var) for var, x in zip(jaxpr.constvars, constants)}
        slots.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Var | Literal) -> Slot:
            return _constant(builder, var.val, var) if isinstance(var, Literal) else slots[var]

        for eqn in jaxpr.eqns:
            source = caller if is_library else source_info_util.summarize(eqn.source_info) or caller
            outputs = self._add(builder, eqn, tuple(map(read, eqn.invars)), source)
            slots.update(zip(eqn.outvars, outputs))
        return tuple(map(read, jaxpr.outvars))

    def _add(
        self, builder: Builder, eqn: JaxprEqn, inputs: tuple[Slot, ...], source: str
    ) -> tuple[Slot, ...]:
        if self._is_spec and (plain := _plain_form(eqn)):
            structs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
            expanded = jax.make_jaxpr(plain)(*structs)
            operands = [
                builder.constant(np.ones(x.shape, x.dtype)) if x in self._ones else x
                for x in inputs
            ]
            return self._inline(builder, expanded, operands, source, is_ours=True)
        if eqn.primitive.name in _CALLS:
            return self._inline(builder, _called(eqn), inputs, source)
        return self._add_step(builder, eqn, inputs, source)

    def _add_step(
        self, builder: Builder, eqn: JaxprEqn, inputs: tuple[Slot, ...], source: str
    ) -> tuple[Slot, ...]:
        primitive, params = eqn.primitive.name, dict(eqn.params)
        called = [params.pop(key) for key in _BODIES.get(primitive, ())]
        called = called[0] if primitive == "cond" else called
        bodies = tuple(self.graph(builder.for_body(), each, source) for each in called)
        outputs = tuple(_slot(builder, var) for var in eqn.outvars)
        try:
            name, normalized = translated(primitive, params, inputs, outputs)
        except Untranslatable as why:
            name, normalized = "opaque", {"why": f"the primitive {primitive!r}{why}"}
        step = Step(name, inputs, outputs, normalized, bodies, source)
        builder.add(step)
        self.equations[step] = eqn
        if name in ("broadcast", "cast") and (inputs[0] in self._ones or _is_one(eqn.invars[0])):
            self._ones.update(outputs)
        inner = (each in self._with_effects for body in bodies for each in body.steps)
        if any(inner) if bodies else eqn.effects and primitive not in _PRINTS:
            self._with_effects.add(step)
        return outputs


def _is_one(var: Var | Literal) -> bool:
    return isinstance(var, Literal) and bool(np.all(np.asarray(var.val) == 1))


def _called(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr:
    return next(eqn.params[key] for key in _CALLED if key in eqn.params)


def _plain_form(eqn: JaxprEqn) -> Callable[..., jax.Array] | None:
    if expansion := EXPANSIONS.get(eqn.primitive.name):
        return functools.partial(expansion, **eqn.params)
    if eqn.primitive.name in _CALLS and _is_library(jaxpr := _opened(_called(eqn))[0]):
        return _PLAIN_FORMS.get(jaxpr.debug_info.func_name)
    return None


def _slot(builder: Builder, var: Var) -> Slot:
    """A token has neither a shape nor a dtype."""
    shape, dtype = getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", np.dtype(object))
    return builder.slot(shape, dtype)


def _constant(builder: Builder, value: Any, var: Any) -> Slot:
    """A random key stays JAX's own. Only an opaque step can read it."""
    is_key = jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended)
    array = value if is_key else np.asarray(value).astype(var.aval.dtype, copy=False)
    return builder.constant(array)


def _opened(called: Any) -> tuple[Jaxpr, Sequence[object]]:
    return getattr(called, "jaxpr", called), getattr(called, "consts", ())


def _is_library(jaxpr: Jaxpr) -> bool:
    """JAX's own functions are traced once, so their steps carry the line of their first caller."""
    filename = jaxpr.debug_info.func_filename or ""
    return filename.startswith(jax.__path__[0])

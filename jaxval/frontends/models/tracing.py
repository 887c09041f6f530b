"""Nodes that are no operator of the catalogue, as JAX functions with the bounds of any spec."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import ops
from jaxval.bounds.model import Model
from jaxval.catalog import Operator
from jaxval.core.call import Call, OutputSpec
from jaxval.core.dtypes import is_float
from jaxval.frontends.flat import flat_record
from jaxval.frontends.models.meaning import Exact, Formula, Meaning, Request, needs
from jaxval.frontends.tracing import trace
from jaxval.graph.analysis import prepare
from jaxval.graph.context import Context
from jaxval.graph.evaluate import require_supported
from jaxval.graph.instance import Instance

# The codes that a kernel adds to a quotient before it rounds, such as a zero point, at most.
_LARGEST_OFFSET = 256


def formula_record(formula: Formula) -> tuple[Operator, Call]:
    traced = [i for i, x in enumerate(formula.inputs) if _holds_floats(x)]
    arrays = tuple(formula.inputs[i] for i in traced)
    needs(not arrays or any(x.dtype == np.float64 for x in arrays), "this dtype")

    def flat(*tracers: jax.Array) -> list[jax.Array]:
        given = dict(enumerate(formula.inputs)) | dict(zip(traced, tracers))
        return jax.tree.leaves(formula.function(*given.values()))

    graph = trace(
        flat, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays), is_spec=True
    ).graph
    require_supported(graph)
    specs = tuple(
        OutputSpec(y.shape, y.dtype.name, may_be_int64=y.dtype == np.int32) for y in graph.outputs
    )
    prepared = functools.cache(functools.partial(prepare, graph))

    def instance(call: Call, model: Model) -> Instance:
        return Instance(prepared(model.allow), call.inputs, Context(model, half_sums=False))

    operator = flat_record(
        "formula",
        [x.dtype for x in arrays],
        lambda call: specs,
        lambda call, model: instance(call, model).enclosures,
    )
    return replace(operator, instance=instance), Call(arrays, {})


def computed(meaning: Meaning) -> Any:
    """A node as one step of a formula."""
    if isinstance(meaning, Request):
        return getattr(ops, meaning.op)(*meaning.inputs, **meaning.attrs)
    if isinstance(meaning, Exact):
        return meaning.outputs
    # NumPy would round a step on constants where no bound sees it.
    return meaning.function(*(jnp.asarray(x) if _holds_floats(x) else x for x in meaning.inputs))


def _holds_floats(x: np.ndarray | None) -> bool:
    return x is not None and is_float(x.dtype)


def quantized_in_blocks(x: jax.Array, block: int) -> jax.Array:
    """With a symmetric scale for each `block` along the last axis."""
    *rows, length = x.shape
    blocks = jnp.pad(x, [(0, 0)] * len(rows) + [(0, -length % block)]).reshape(*rows, -1, block)
    return dynamically_quantized(blocks, (-1,), is_symmetric=True).reshape(*rows, -1)[..., :length]


def dynamically_quantized(x: jax.Array, axes: tuple[int, ...], is_symmetric: bool) -> jax.Array:
    """`x` once it has been rounded to 8 bits, with a scale that spans its values along `axes`."""
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    scale = jnp.maximum(high, -low) / 127 if is_symmetric else (high - low) / 255
    scale = jnp.where(jnp.any(x != 0, axes, keepdims=True), scale, 1)
    return (jnp.round(x / scale + _LARGEST_OFFSET) - _LARGEST_OFFSET) * scale

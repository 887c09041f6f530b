"""A function's VJP, in JAX or in PyTorch."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxval.core.dtypes import is_float
from jaxval.core.errors import Violation
from jaxval.core.quantized import Array
from jaxval.targets.naming import Kernel


def with_gradients(
    flat: Kernel, inputs: Sequence[Any], cotangents: Sequence[Any], parameters: Sequence[Any]
) -> list[Array]:
    """The outputs of `flat`, then the gradient of each float input and of each parameter."""
    if not hasattr(inputs[0], "requires_grad"):
        return _in_jax(flat, inputs, cotangents)
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        # A tensor that was made under inference_mode can take no part in a backward pass.
        inputs = [x.clone() if x.is_inference() else x for x in inputs]
        cotangents = [x.clone() if x.is_inference() else x for x in cotangents]
        floats = [x.requires_grad_() for x in inputs if x.is_floating_point()] + [*parameters]
        outputs = flat(*inputs)
        primals = [y for y in outputs if y.is_floating_point()]
        _require_like(primals, cotangents)
        linked = [(y, cotangent) for y, cotangent in zip(primals, cotangents) if y.requires_grad]
        reached = [x for x in floats if linked and x.requires_grad]
        ys, weights = [y for y, _ in linked], [cotangent for _, cotangent in linked]
        found = torch.autograd.grad(ys, reached, weights, materialize_grads=True) if reached else ()
        by_id = dict(zip(map(id, reached), found))
        return [
            *outputs,
            *(by_id[id(x)] if id(x) in by_id else torch.zeros_like(x) for x in floats),
        ]


def _in_jax(
    flat: Kernel, inputs: Sequence[jax.Array], cotangents: Sequence[jax.Array]
) -> list[Array]:
    floats = [i for i, x in enumerate(inputs) if is_float(np.dtype(x.dtype))]

    def of_floats(*chosen: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        traced = dict(zip(floats, chosen))
        outputs = flat(*(traced.get(i, x) for i, x in enumerate(inputs)))
        return [y for y in outputs if is_float(np.dtype(y.dtype))], outputs

    primals, pullback, outputs = jax.vjp(of_floats, *(inputs[i] for i in floats), has_aux=True)
    _require_like(primals, cotangents)
    return [*outputs, *pullback(list(cotangents))]


def _require_like(primals: Sequence[Array], cotangents: Sequence[Array]) -> None:
    got, expected = ([f"{y.dtype}{list(y.shape)}" for y in ys] for ys in (primals, cotangents))
    if got != expected:
        raise Violation("wrong type", f"the float outputs are {got}, expected {expected}")

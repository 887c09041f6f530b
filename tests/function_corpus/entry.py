"""One labelled kernel, and what the families share."""

import functools
import importlib.util
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jaxval

F32, BF16 = np.float32, ml_dtypes.bfloat16
LOG2E = F32(np.log2(np.e))
BOTH = ("float32", "bfloat16")


@dataclass(frozen=True)
class Entry:
    name: str
    is_right: bool
    kernel: Any
    spec: Any
    shapes: tuple
    dtype: str
    options: dict = field(default_factory=dict)

    @property
    def is_available(self):
        return self.options["arrays"] != "torch" or bool(importlib.util.find_spec("torch"))

    def check(self, seed=0):
        inputs = [jax.ShapeDtypeStruct(shape, jnp.dtype(self.dtype)) for shape in self.shapes]
        return jaxval.check_function(self.kernel, self.spec, *inputs, seed=seed, **self.options)


def entries(family, is_right, name, kernel, specs, shapes, dtypes=BOTH, arrays="numpy", **options):
    """One for each dtype and spec. In float32 the specs are alike, so the first will do."""
    kernel = jax.jit(kernel) if arrays == "jax" else kernel
    return [
        Entry(
            f"{family}/{name}/{dtype}/{label}",
            is_right,
            kernel,
            spec,
            shapes,
            dtype,
            {"arrays": arrays, **options},
        )
        for dtype in dtypes
        for label, spec in list(specs.items())[: 1 if dtype == "float32" else None]
    ]


def upcast(function):
    """`function` in float32, with its result cast back. For kernels and specs alike."""

    @functools.wraps(function)
    def wrapped(*inputs, **options):
        return function(*(x.astype(F32) for x in inputs), **options).astype(inputs[0].dtype)

    return wrapped


def truncating(kernel):
    """A NumPy kernel whose cast to bfloat16 drops the low bits."""
    return lambda *inputs: chopped(kernel(*(x.astype(F32) for x in inputs)), 16).astype(BF16)


def chopped(x, bits):
    return (np.ascontiguousarray(x, F32).view(np.int32) & -(1 << bits)).view(F32)


def tf32(x):
    return chopped((np.ascontiguousarray(x, F32).view(np.int32) + (1 << 12)).view(F32), 13)


def through(x, dtype):
    return x.astype(dtype).astype(F32)


def padded(x, axis, multiple):
    widths = [(0, -size % multiple * (i == axis % x.ndim)) for i, size in enumerate(x.shape)]
    return np.pad(x, widths)


def functional():
    import torch

    return torch.nn.functional

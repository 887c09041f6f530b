"""A tiled Pallas exp, and its check. Without a GPU backend for Pallas it is interpreted."""

import importlib.util

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import jaxval

TILE = 256


def backend_options():
    if jax.default_backend() != "gpu" or not importlib.util.find_spec(
        "jax.experimental.pallas.triton"
    ):
        return {"interpret": True}
    from jax.experimental.pallas import triton

    return {"compiler_params": triton.CompilerParams()}


def exp_tile(source, target):
    target[...] = jnp.exp(source[...].astype(jnp.float32)).astype(target.dtype)


@jax.jit
def exp(x):
    flat = jnp.pad(x.ravel(), (0, -x.size % TILE))
    tiles = pl.BlockSpec((TILE,), lambda i: (i,))
    result = jax.ShapeDtypeStruct(flat.shape, flat.dtype)
    grid = {"grid": (flat.size // TILE,), "in_specs": [tiles], "out_specs": tiles}
    return pl.pallas_call(exp_tile, result, **grid, **backend_options())(flat)[: x.size].reshape(
        x.shape
    )


if __name__ == "__main__":
    report = jaxval.check("exp", exp, dtypes=["float32", "bfloat16"])
    print(report)
    raise SystemExit(not report.ok)

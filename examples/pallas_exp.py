"""A tiled Pallas exp, and its check. Mosaic GPU compiles it if it can, or it is interpreted."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxval

TILE = 256


def has_mosaic_gpu():
    device = jax.devices()[0]
    is_capable = device.platform == "gpu" and float(device.compute_capability) >= 8
    return is_capable and jax.__version_info__ >= (0, 11, 2)


def exp_tile(index, source, target):
    tile = pl.ds(index * TILE, TILE)
    target[tile] = jnp.exp(source[tile].astype(jnp.float32)).astype(target.dtype)


@jax.jit
def exp(x):
    if not x.size:
        return x
    flat = jnp.pad(x.ravel(), (0, -x.size % TILE))
    result, grid = jax.ShapeDtypeStruct(flat.shape, flat.dtype), (flat.size // TILE,)
    if has_mosaic_gpu():
        call = plgpu.kernel(
            lambda *refs: exp_tile(lax.axis_index("tile"), *refs),
            out_type=result,
            grid=grid,
            grid_names=("tile",),
        )
    else:
        call = pl.pallas_call(
            lambda *refs: exp_tile(pl.program_id(0), *refs), result, grid=grid, interpret=True
        )
    return call(flat)[: x.size].reshape(x.shape)


if __name__ == "__main__":
    report = jaxval.check("exp", exp, dtypes=["float32", "bfloat16"])
    print(report)
    raise SystemExit(not report.ok)

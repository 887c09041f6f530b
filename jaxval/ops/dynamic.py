"""Quantization under a scale and a zero point that follow from the tensor itself."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import quant
from jaxval.ops.jitted import jitted


@jitted
def dynamic_quantize(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    y = quant.dynamic_quantize(x)
    return y.values, jnp.asarray(y.qinfo.scale), jnp.asarray(y.qinfo.zero_point, np.uint8)

"""The JAX layers and faults that the models share."""

import jax
import jax.numpy as jnp
import numpy as np

from .entry import F32

DROPPED_CHANNELS = "2% of the channels dropped"


def dense(x, w, variant):
    if not variant.reordered:
        return jnp.matmul(x, w, precision="highest")
    halves = zip(jnp.split(x.astype(F32), 2, -1), jnp.split(w.astype(F32), 2))
    first, second = (jnp.matmul(a, b, precision="highest") for a, b in halves)
    return (second + first).astype(x.dtype)


def layer_norm(x, scale, shift, variant, epsilon=1e-5, inside=F32):
    wide = x.astype(F32 if variant.reordered else inside)
    centred = wide - wide.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    if variant.fault == "unbiased variance":
        variance = variance * (x.shape[-1] / (x.shape[-1] - 1))
    if variant.fault == "backward: variance held constant":
        variance = jax.lax.stop_gradient(variance)
    if variant.reordered:
        return (centred * scale / jnp.sqrt(variance + epsilon) + shift).astype(x.dtype)
    return (centred * jax.lax.rsqrt(variance + epsilon) * scale + shift).astype(x.dtype)


def rope_tables(tokens, size):
    angles = np.outer(np.arange(tokens), 10000.0 ** (-np.arange(0, size, 2) / size))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def activate(function, x, variant):
    swapped = {"relu": jax.nn.relu, "silu": jax.nn.silu}
    if variant.fault.endswith(" as the activation"):
        return swapped[variant.fault.split()[0]](x)
    if variant.fault == "backward: slope of relu":
        return with_gradient_of(function(x), jax.nn.relu(x))
    return function(x)


def lose_channels(x, variant):
    """The last channels are never written, as when a loop leaves out its tail."""
    if variant.fault != DROPPED_CHANNELS:
        return x
    return x.at[..., -round(0.02 * x.shape[-1]) :].set(0)


@jax.custom_vjp
def with_gradient_of(value, surrogate):
    """Exactly `value`, but differentiated as if it were `surrogate`."""
    return value


with_gradient_of.defvjp(lambda value, _: (value, None), lambda _, cotangent: (None, cotangent))

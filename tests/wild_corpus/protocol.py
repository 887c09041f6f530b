"""What a model hands to the harness, and the few helpers that the kernels share."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Built:
    spec: Callable
    inputs: tuple
    right: dict
    faulty: Callable


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable


def widen(tree):
    def widen_leaf(leaf):
        return leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(widen_leaf, tree)


def usual_right_kernels(spec, output_dtype, float32_spec=None):
    """`float32_spec` is for a spec that does not take its dtype from its arguments."""

    def eager(*arguments):
        return spec(*arguments)

    def wider_inside(*arguments):
        return (float32_spec or spec)(*widen(arguments)).astype(output_dtype)

    return {"eager": eager, "jitted": jax.jit(spec), "wider inside": wider_inside}


def drop_channels(x, axis=-1):
    """Zero the last 2% of the channels, and at least one, as a lost tail tile would."""
    channels = x.shape[axis]
    kept = jnp.arange(channels) < channels - max(1, round(0.02 * channels))
    shape = [1] * x.ndim
    shape[axis] = channels
    return jnp.where(kept.reshape(shape), x, 0)

"""float32 steps that XLA cannot rewrite.

XLA turns divisions into reciprocals, fuses multiplies into adds and narrows float64 detours. So a
bit-exact float32 step is done in float64 and rounded with `round32`. For +, -, *, / and sqrt that
equals the IEEE float32 result, since 53 >= 2 * 24 + 2. A quotient of two float32 values is at least
2^-49 (relative) from any rounding boundary, so a float64 reciprocal cannot change it either.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def with_64_bits[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Lets `function` use 64-bit types, whatever the caller's JAX configuration."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return wrapped


def widen(x: ArrayLike) -> jax.Array:
    return lax.convert_element_type(x, np.float64)


def round32(x: jax.Array) -> jax.Array:
    """A float64 array rounded to float32's 24 bits, ties to even, and still float64."""
    return lax.reduce_precision(x, exponent_bits=11, mantissa_bits=23)


def divide64(a: jax.Array, b: jax.Array) -> jax.Array:
    """The IEEE float64 quotient, for the few places where all of its 53 bits count."""
    a, b = lax.optimization_barrier(jnp.broadcast_arrays(a, b))
    return lax.optimization_barrier(lax.div(a, b))

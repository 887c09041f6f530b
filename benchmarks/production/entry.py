"""What the list is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp

import jaxval

SLIGHTLY_MORE = 1.03


@dataclass(frozen=True)
class Entry:
    name: str
    check: Callable[..., jaxval.Report]
    kernel: Callable
    faults: dict[str, Callable]  # the coarse one, then the fine one


def as_operator(operator, dtype, arrays="torch"):
    def check(kernel, **options):
        return jaxval.check(operator, kernel, dtypes=[dtype], arrays=arrays, **options)

    return check


def as_spec(spec, *inputs, gradients=False):
    def check(kernel, **options):
        return jaxval.check_function(
            kernel, spec, *inputs, arrays="torch", gradients=gradients, **options
        )

    return check


def inputs_of(dtype, *shapes):
    return [jaxval.Input(shape, jnp.dtype(dtype)) for shape in shapes]


def in_float32(function):
    """A spec that casts its inputs to float32, and its result to the dtype of the first."""

    def spec(*inputs):
        return function(*(x.astype(jnp.float32) for x in inputs)).astype(inputs[0].dtype)

    return spec


def with_larger_input(kernel):
    return lambda x: kernel(x * SLIGHTLY_MORE)


def with_larger_gradient(kernel, position=0):
    """The kernel with its result intact, and the gradient of one input 3% too large."""

    def faulty(*inputs):
        inputs = list(inputs)
        inputs[position] = inputs[position].clone()
        if inputs[position].requires_grad:
            inputs[position].register_hook(lambda gradient: gradient * SLIGHTLY_MORE)
        return kernel(*inputs)

    return faulty

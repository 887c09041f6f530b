"""Triton's `tl.exp`."""

import math

import jax.numpy as jnp

from benchmarks.production.entry import Entry, as_operator, as_spec, inputs_of, with_larger_input


def exp(x):
    from benchmarks.production import triton_exp

    return triton_exp.exp(x)


FAULTS = {"base 2": lambda x: exp(x * math.log(2)), "input 3% off": with_larger_input(exp)}
KERNELS = [
    Entry("tl.exp float32", as_operator("exp", "float32"), exp, FAULTS),
    Entry("tl.exp float32, spec", as_spec(jnp.exp, *inputs_of("float32", (8, 4099))), exp, FAULTS),
]

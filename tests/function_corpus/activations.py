import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.function_corpus import entry
from tests.function_corpus.entry import BF16, LOG2E, through, truncating, upcast

ROOT = math.sqrt(2 / math.pi)
exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


def specs(function):
    return {"upcast": upcast(function), "plain": function}


def sharp(function):
    return {"upcast": upcast(function)}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def tanh_gelu(cubic=0.044715, tanh=np.tanh):
    return upcast(lambda x: 0.5 * x * (1 + tanh(ROOT * x * (1 + cubic * x * x))))


def tanh_by_exp(x):
    return (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1)


def sigmoid_by_tanh(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def swiglu(a, b):
    return jax.nn.silu(a) * b


def by_torch(name, **options):
    return lambda x: getattr(entry.functional(), name)(x, **options)


ONE = ((16, 128),)
right = functools.partial(entry.entries, "activation", True)
faulty = functools.partial(entry.entries, "activation", False)
by_erf = upcast(lambda x: 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2))))
by_sigmoid = upcast(lambda x: x * sigmoid(2 * ROOT * (x + 0.044715 * x**3)))
silu = upcast(lambda x: x / (1 + np.exp2(-x * LOG2E)))

ENTRIES = [
    *right("gelu_by_erf", by_erf, specs(exact_gelu), ONE, arrays="jax"),
    *right("gelu_by_tanh", tanh_gelu(), specs(jax.nn.gelu), ONE),
    *right("gelu_by_sigmoid", by_sigmoid, specs(jax.nn.gelu), ONE),
    *right("silu_by_exp2", silu, specs(jax.nn.silu), ONE),
    *right("silu_by_tanh", upcast(lambda x: x * sigmoid_by_tanh(x)), specs(jax.nn.silu), ONE),
    *right("swiglu", upcast(lambda a, b: a * b * sigmoid(a)), specs(swiglu), ONE * 2),
    *right("torch_gelu", by_torch("gelu"), specs(exact_gelu), ONE, arrays="torch"),
    *right(
        "torch_tanh_gelu",
        by_torch("gelu", approximate="tanh"),
        specs(jax.nn.gelu),
        ONE,
        arrays="torch",
    ),
    *right("torch_silu", by_torch("silu"), specs(jax.nn.silu), ONE, arrays="torch"),
    *right("torch_softplus", by_torch("softplus"), specs(jax.nn.softplus), ONE, arrays="torch"),
    *right("torch_mish", by_torch("mish"), specs(jax.nn.mish), ONE, arrays="torch"),
    *right("torch_elu", by_torch("elu"), specs(jax.nn.elu), ONE, arrays="torch"),
    *faulty("tanh_for_exact_gelu", tanh_gelu(), specs(exact_gelu), ONE),
    *faulty("quick_gelu", upcast(lambda x: x * sigmoid(1.702 * x)), specs(jax.nn.gelu), ONE),
    *faulty("mistyped_constant", tanh_gelu(0.0447), sharp(jax.nn.gelu), ONE, ["float32"]),
    *faulty("overflowing_tanh", tanh_gelu(tanh=tanh_by_exp), specs(jax.nn.gelu), ONE),
    *faulty("cancelling_sigmoid", upcast(sigmoid_by_tanh), specs(jax.nn.sigmoid), ONE),
    *faulty("cancelling_tanh", upcast(lambda x: 2 * sigmoid(2 * x) - 1), specs(jnp.tanh), ONE),
    *faulty(
        "overflowing_sigmoid",
        upcast(lambda x: np.exp(x) / (1 + np.exp(x))),
        specs(jax.nn.sigmoid),
        ONE,
    ),
    *faulty(
        "overflowing_softplus", upcast(lambda x: np.log1p(np.exp(x))), specs(jax.nn.softplus), ONE
    ),
    *faulty(
        "clamped_silu", upcast(lambda x: x * sigmoid(np.clip(x, -8, 8))), specs(jax.nn.silu), ONE
    ),
    *faulty("half_gate", upcast(lambda x: x * through(sigmoid(x), BF16)), sharp(jax.nn.silu), ONE),
    *faulty("truncating", truncating(tanh_gelu()), sharp(jax.nn.gelu), ONE, ["bfloat16"]),
]

"""Right kernels, for counting false alarms: `check_function(kernel, spec, *inputs, **options)`.

The labels are model-labelled: a model wrote these kernels from the documented contract, without
seeing the judge, and compared them with their specs in float64. No person has reviewed them.
"""

from collections import namedtuple
from functools import partial
from itertools import cycle

import jax
import torch

from . import steps
from .models import MODELS
from .steps import RUNNING_TOTAL, TORCH_LIBRARY, JaxOps, NumpyOps, TorchOps

Pair = namedtuple("Pair", "name spec kernel inputs options")
SINGLE, HALVES, FLOAT8S = ("float32",), ("bfloat16", "float16"), ("float8_e4m3fn", "float8_e5m2")
# Mostly float32, because a last rounding to a half type hides what a kernel did before it.
MIXED = ("float32", "bfloat16", "float32", "float16", "float32")


def bind(model, ops, working_type, output_type):
    def cast(x, dtype):
        return ops.cast(x, dtype) if "float" in str(x.dtype) else x

    return lambda *xs: cast(model.function(ops, *(cast(x, working_type) for x in xs)), output_type)


def family(name, ops, wanted, count, dtypes=MIXED, *, narrow="", eager=False, **options):
    """Pairs for `count` models, spread over those that have one of the `wanted` traits.

    A trait after a minus excludes a model. `narrow` says whether the "spec", the "kernel" or
    both work in the inputs' type, and not in float32.
    """
    wanted = set(wanted.split())
    models = [m for m in MODELS if m.traits & wanted and not {f"-{t}" for t in m.traits} & wanted]
    # The name shifts the choice, so that families differ in their models.
    shift = sum(name.encode())
    for i, dtype in zip(range(count), cycle(dtypes)):
        model = models[(shift + i * max(len(models), count) // count) % len(models)]
        output = "float32" if dtype.startswith("float8") else dtype
        spec = bind(model, JaxOps(), dtype if "spec" in narrow else "float32", output)
        kernel = bind(model, ops, dtype if "kernel" in narrow else "float32", output)
        if ops.arrays == "jax" and not eager:
            kernel = jax.jit(kernel)
        inputs = [jax.ShapeDtypeStruct(x, dtype) if type(x) is tuple else x for x in model.inputs]
        keywords = {"arrays": ops.arrays, **options}
        # An eager VJP in JAX is traced on every call, which is too slow.
        if "grad" in model.traits and ops.arrays != "numpy" and not eager and i % 4 != 3:
            keywords["gradients"] = True
        yield Pair(f"{model.name}-{dtype}-{name}", spec, kernel, tuple(inputs), keywords)


def families():
    yield family("jit", JaxOps(), "any", 18)
    yield family("eager", JaxOps(), "any -scan", 8, eager=True)
    yield family("torch", TorchOps(**TORCH_LIBRARY), "any", 18)
    in_order = NumpyOps(**steps.summed_by(steps.sequential))
    yield family("sequential", in_order, "any -long", 16)
    yield family("sequential", in_order, "long", 5, SINGLE)
    backwards = steps.summed_by(lambda ops, x: steps.sequential(ops, x[..., ::-1]))
    yield family("reversed", NumpyOps(**backwards), "dot sum", 9)
    yield family("pairwise", JaxOps(**steps.summed_by(steps.tree)), "dot sum", 6)
    yield family("split_k", TorchOps(**steps.split_k()), "deep sum", 8)
    yield family("running_total", TorchOps(**RUNNING_TOTAL), "cumsum", 2, SINGLE)
    yield family("welford", NumpyOps(variance=steps.welford), "variance", 2, SINGLE)
    yield family("online", TorchOps(softmax=steps.online_softmax), "softmax", 6)
    yield family(
        "flash", TorchOps(attend=partial(steps.flash, torch.float32)), "attention", 2, SINGLE
    )
    for block in (8, 16):
        yield family(f"tensor_core{block}", NumpyOps(**steps.tensor_core(block)), "dot -long", 11)
    for direction in steps.DIRECTIONS:
        yield family(f"3ulp_{direction}", TorchOps(**steps.three_ulp(direction)), "function", 7)
    biased = NumpyOps(**steps.tensor_core(8), **steps.three_ulp("down"), sum=steps.sequential)
    yield family("all_toward_zero", biased, "function", 8, SINGLE)
    wholly_half = {"dtypes": HALVES, "narrow": "spec kernel"}
    yield family("half_eager", JaxOps(), "any -scan -long", 6, eager=True, **wholly_half)
    yield family("half_jit", JaxOps(), "any -long", 6, **wholly_half)
    yield family("half_rounded_once", TorchOps(**TORCH_LIBRARY), "any", 6, HALVES, narrow="spec")
    # The rest are right only under the option that they declare.
    for operands, bits in (("tf32", 10), ("bfloat16", 7)):
        for mode in ("rounded", "truncated"):
            ops = JaxOps(**steps.narrow_operands(bits, mode == "truncated"))
            yield family(f"{operands}_{mode}", ops, "dot", 7, SINGLE, operands=operands)
    for name in HALVES:
        half, declared = getattr(torch, name), {"dtypes": [name], "allow": [f"{name}-steps"]}
        stepwise = {"narrow": "kernel", **declared}
        yield family(f"{name}_torch", TorchOps(), "any", 11, **stepwise)
        yield family(f"{name}_eager", JaxOps(), "any -scan", 6, eager=True, **stepwise)
        yield family("half_carry", TorchOps(**RUNNING_TOTAL), "cumsum", 2, **stepwise)
        flash = TorchOps(attend=partial(steps.flash, half))
        yield family("half_flash", flash, "attention", 2, **declared)
        for label, total in (("float32", torch.float32), (name, half)):
            ops = TorchOps(**steps.split_k(half, total))
            yield family(f"half_splits_in_{label}", ops, "deep long", 4, **declared)
    hopper = NumpyOps(**steps.tensor_core(32, aligned_bits=13, total_bits=13))
    yield family("hopper", hopper, "float8", 6, FLOAT8S, allow=["float8-sums"])
    for direction in steps.DIRECTIONS:
        ops = TorchOps(**steps.fast_math(direction))
        yield family(f"fast_{direction}", ops, "function -norm", 7, SINGLE, allow=["fast-math"])


PAIRS = [pair for pairs in families() for pair in pairs]

"""Matrix products and running sums of PyTorch and XLA."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from benchmarks.production.entry import Entry, as_operator, as_spec, in_float32, inputs_of

LONG_SUM = 64
SPLIT_K = 4099  # with 8 rows and columns, cuBLAS splits a sum this long
SCALE_A, SCALE_B = 0.5, 0.75


def without_last_terms(x, axis=-1):
    """Short sums stay whole, since three terms would be most of them."""
    x = x.clone()
    if x.shape[axis] >= LONG_SUM:
        x.narrow(axis, -3, 3).zero_()
    return x


def matmul(a, b):
    return torch.matmul(a, b)


def linear(x, w, bias=None):
    return F.linear(x, w, bias)


def cumsum(x, *, axis=-1):
    return torch.cumsum(x, axis)


MATMUL_FAULTS = {
    "terms paired off by one": lambda a, b: matmul(a.roll(1, -1), b),
    "last 3 terms dropped": lambda a, b: matmul(without_last_terms(a), b),
}
LINEAR_FAULTS = {
    "bias ignored": lambda x, w, bias=None: linear(x, w),
    "last 3 terms dropped": lambda x, w, bias=None: linear(without_last_terms(x), w, bias),
}
CUMSUM_FAULTS = {
    "own term left out": lambda x, *, axis=-1: cumsum(x, axis=axis) - x,
    "last 3 terms dropped": lambda x, *, axis=-1: cumsum(without_last_terms(x, axis), axis=axis),
}


def scaled_mm_entry(dtype, fast):
    def spec(a, b):
        return (a.astype(jnp.float32) @ b.astype(jnp.float32) * SCALE_A * SCALE_B).astype(dtype)

    def kernel(a, b, scale_b=SCALE_B):
        if b.shape[0] % 16 or b.shape[1] % 16:
            raise NotImplementedError("cuBLAS takes float8 in multiples of 16")
        column_major = b.t().contiguous().t()
        scales = [torch.tensor(scale, device=a.device) for scale in (SCALE_A, scale_b)]
        return torch._scaled_mm(
            a.contiguous(),
            column_major,
            *scales,
            out_dtype=getattr(torch, dtype),
            use_fast_accum=fast,
        )

    def drops_last_terms(a, b):
        return kernel(without_last_terms(a.view(torch.uint8)).view(a.dtype), b)

    return Entry(
        f"torch._scaled_mm float8 to {dtype}" + (", fast accumulation" if fast else ""),
        as_spec(spec, *inputs_of(jnp.float8_e4m3fn, (64, 1024), (1024, 64))),
        kernel,
        {
            "one scale ignored": partial(kernel, scale_b=1.0),
            "last 3 terms dropped": drops_last_terms,
        },
    )


@jax.jit
def xla_matmul(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


@jax.jit
def xla_matmul_off_by_one(a, b):
    return xla_matmul(jnp.roll(a, 1, -1), b)


@jax.jit
def xla_matmul_without_last_terms(a, b):
    terms = a.shape[-1]
    kept = jnp.arange(terms) < (terms - 3 if terms >= LONG_SUM else terms)
    return xla_matmul(jnp.where(kept, a, jnp.zeros_like(a)), b)


KERNELS = [
    Entry("torch.matmul bfloat16", as_operator("matmul", "bfloat16"), matmul, MATMUL_FAULTS),
    Entry(
        "torch.matmul bfloat16, split K",
        as_spec(in_float32(jnp.matmul), *inputs_of("bfloat16", (8, SPLIT_K), (SPLIT_K, 8))),
        matmul,
        MATMUL_FAULTS,
    ),
    Entry("F.linear bfloat16", as_operator("fully_connected", "bfloat16"), linear, LINEAR_FAULTS),
    Entry(
        "F.linear bfloat16, split K",
        as_spec(
            in_float32(lambda x, w, bias: x @ w.T + bias),
            *inputs_of("bfloat16", (8, SPLIT_K), (8, SPLIT_K), (8,)),
        ),
        linear,
        LINEAR_FAULTS,
    ),
    Entry("torch.cumsum bfloat16", as_operator("cumsum", "bfloat16"), cumsum, CUMSUM_FAULTS),
    Entry(
        "torch.cumsum bfloat16, long rows",
        as_spec(in_float32(partial(jnp.cumsum, axis=-1)), *inputs_of("bfloat16", (8, 4099))),
        cumsum,
        CUMSUM_FAULTS,
    ),
    *(scaled_mm_entry(dtype, fast) for dtype in ("bfloat16", "float32") for fast in (False, True)),
    Entry(
        "jnp.matmul float8",
        as_operator("matmul", "float8_e4m3fn", arrays="jax"),
        xla_matmul,
        {
            "terms paired off by one": xla_matmul_off_by_one,
            "last 3 terms dropped": xla_matmul_without_last_terms,
        },
    ),
]

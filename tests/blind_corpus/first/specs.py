"""Fused kernels, checked against a JAX spec.

A formula takes the array module first. It is the spec with JAX, and the twin with NumPy in float64.
"""

import inspect

import jax.numpy as jnp
import numpy as np

from jaxval import Input
from tests.blind_corpus.entry import Entry
from tests.blind_corpus.first.build import BF16, F16, F32, I32, rounded, wide

TOLERANCE = {F32: 1e-4, F16: 2e-3, BF16: 1e-2}


def fused(kind, formula, inputs, example):
    """`example` takes a generator and gives the inputs of the witness."""
    dtype = np.dtype(inputs[0].dtype).name
    signature = inspect.Signature(list(inspect.signature(formula).parameters.values())[1:])

    def widened(args):
        return [x if x.dtype.kind in "ib" else wide(x) for x in map(np.asarray, args)]

    def spec(*args):
        return formula(jnp, *args)

    def witness(kernel):
        args = [
            rounded(x, np.dtype(i.dtype).name)
            for x, i in zip(example(np.random.default_rng(0)), inputs)
        ]
        tolerance = TOLERANCE[dtype]
        return np.allclose(wide(kernel(*args)), formula(np, *widened(args)), tolerance, tolerance)

    def decorate(path):
        def build(is_faulty):
            @np.errstate(all="ignore")
            def compute(args):
                y = path(*args) if is_faulty else None
                return rounded(formula(np, *args) if y is None else y, dtype)

            def kernel(*args):
                return compute(widened(args))

            kernel.__signature__ = signature
            return kernel

        options = {"dtypes": [dtype], "arrays": "numpy"}
        return Entry(path.__name__, kind, spec, build(True), build(False), witness, options, inputs)

    spec.__signature__, spec.__name__ = signature, formula.__name__
    return decorate


def normals(*shapes):
    return lambda rng: [rng.normal(size=shape) for shape in shapes]


def swiglu(xp, gate, up):
    return gate / (1 + xp.exp(-gate)) * up


@fused("shape", swiglu, (Input(("T", "D"), F32),) * 2, normals((2, 11008), (2, 11008)))
def gate_covers_whole_blocks(gate, up):
    """Rows longer than a block of 1024 get D // 1024 blocks."""
    if (width := gate.shape[1]) > 1024:
        return np.where(np.arange(width) < width // 1024 * 1024, swiglu(np, gate, up), 0)


def rotary(xp, x, cos, sin):
    a, b, cos, sin = x[:, :, 0], x[:, :, 1], cos[:, None], sin[:, None]
    return xp.stack([a * cos - b * sin, b * cos + a * sin], 2)


@fused(
    "shape",
    rotary,
    (Input(("T", "H", 2, "D"), F32), *[Input(("T", "D"), F32, within=(-1, 1))] * 2),
    lambda rng: [rng.normal(size=(5, 12, 2, 32)), *rng.uniform(-1, 1, (2, 5, 32))],
)
def leftover_heads_are_not_rotated(x, cos, sin):
    """With more than 8 heads a program takes 8, and those left over pass through."""
    if (heads := x.shape[1]) > 8:
        return np.where(
            np.arange(heads)[:, None, None] < heads // 8 * 8, rotary(np, x, cos, sin), x
        )


def cross_entropy(xp, logits, labels):
    below = logits - logits.max(1, keepdims=True)
    return xp.log(xp.exp(below).sum(1)) - xp.take_along_axis(below, labels[:, None], 1)[:, 0]


@fused(
    "shape",
    cross_entropy,
    (Input(("N", "V"), F32), Input(("N",), I32, below="V")),
    lambda rng: [rng.normal(size=(4, 50257)), rng.integers(0, 50257, 4)],
)
def label_is_sought_in_the_first_chunk(logits, labels):
    """A vocabulary is cut into chunks of 32768, and the label's offset forgets its chunk."""
    return cross_entropy(np, logits, labels % 32768)


def add_rms_norm(xp, x, residual, weight):
    total = x + residual
    return total / xp.sqrt((total * total).mean(-1, keepdims=True) + 1e-6) * weight


@fused(
    "shape",
    add_rms_norm,
    (*[Input(("T", "D"), F32)] * 2, Input(("D",), F32)),
    normals((301, 64), (301, 64), (64,)),
)
def odd_last_row_has_no_residual(x, residual, weight):
    """Many short rows go two to a block, and an odd last one goes to the unfused kernel."""
    if len(x) > 128 and len(x) % 2 and x.shape[1] <= 128:
        residual[-1] = 0
        return add_rms_norm(np, x, residual, weight)


def masked_mean(xp, x, mask):
    return xp.where(mask[:, :, None], x, 0).sum(1) / mask.sum(1, keepdims=True)


@fused(
    "shape",
    masked_mean,
    (Input(("B", "T", "D"), F16), Input(("B", "T"), "bool")),
    lambda rng: [rng.normal(1, 1, (2, 512, 8)), np.arange(512) < [[300], [100]]],
)
def mask_is_counted_in_bytes(x, mask):
    """The mask is summed in its own byte type."""
    return np.where(mask[:, :, None], x, 0).sum(1) / mask.sum(1, np.uint8, keepdims=True)


def embedding_bag(xp, table, ids):
    return table[ids].sum(1)


@fused(
    "values",
    embedding_bag,
    (Input(("V", "D"), F32), Input(("B", "L"), I32, below="V")),
    lambda rng: [rng.normal(size=(100, 16)), rng.integers(0, 100, (8, 50))],
)
def row_zero_is_taken_for_padding(table, ids):
    """Bags longer than a warp are padded with id 0, which is then masked."""
    if ids.shape[1] > 32:
        table[0] = 0
        return embedding_bag(np, table, ids)


def low_rank_update(xp, x, down, up):
    return x @ down @ up


@fused(
    "shape",
    low_rank_update,
    (Input(("T", "D"), F32), Input(("D", "R"), F32), Input(("R", "O"), F32)),
    normals((1, 64), (64, 32), (32, 48)),
)
def one_token_keeps_sixteen_ranks(x, down, up):
    """The decoding kernel holds the inner product in 16 registers."""
    if len(x) == 1:
        return low_rank_update(np, x, down[:, :16], up[:16])


def squared_distances(xp, a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


@fused(
    "precision",
    squared_distances,
    (Input(("M", "D"), F32), Input(("N", "D"), F32)),
    lambda rng: rng.normal(500, 1, (2, 40, 3)),
)
def many_points_use_a_matrix_product(a, b):
    """Over 25 points on either side, distances are |a|^2 + |b|^2 - 2ab in float32."""
    if max(len(a), len(b)) > 25:
        a, b = rounded(a, F32), rounded(b, F32)
        return np.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, 0)

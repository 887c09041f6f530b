"""Fused functions with a JAX spec. Each kernel works in float64 and has its fault behind `bug`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import Input
from tests.blind_corpus.entry import Entry
from tests.blind_corpus.second.kit import BF16, F16, F32, I32

ENTRIES = []


def fault(kind, spec, *inputs, **sizes):
    """The witness runs at `sizes`, and compares with the formula in float64."""
    dtype = jnp.dtype(inputs[0].dtype)
    tolerance = 1e-4 if dtype == F32 else 2e-2

    def register(formula):
        def exact(bug, arrays):
            with np.errstate(all="ignore"):
                return formula(
                    bug, *(x if x.dtype.kind in "ib" else x.astype(float) for x in arrays)
                )

        def build(bug):
            def kernel(*arrays):
                with np.errstate(all="ignore"):
                    return np.asarray(exact(bug, arrays)).astype(dtype)

            kernel.__signature__ = inspect.signature(spec)
            kernel.__name__ = kernel.__qualname__ = formula.__name__
            return kernel

        def witness(kernel):
            rng = np.random.default_rng(0)
            arrays = [sample(each, sizes, rng) for each in inputs]
            actual = np.asarray(kernel(*arrays), float)
            return np.allclose(actual, exact(False, arrays), tolerance, tolerance)

        name, options = formula.__name__, {"arrays": "numpy"}
        ENTRIES.append(Entry(name, kind, spec, build(True), build(False), witness, options, inputs))
        return formula

    return register


def sample(leaf, sizes, rng):
    shape = [sizes.get(size, size) for size in leaf.shape]
    if leaf.below:
        return rng.integers(0, sizes[leaf.below], shape, np.int32)
    values = rng.uniform(*leaf.within, shape) if leaf.within else rng.normal(size=shape)
    return values.astype(jnp.dtype(leaf.dtype))


def rotary(x, cos, sin):
    a, b, cos, sin = x[:, :, 0], x[:, :, 1], cos[:, None], sin[:, None]
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], 2)


ANGLES = Input(("tokens", "half"), within=(-1, 1))


@fault(
    "shape",
    rotary,
    Input(("tokens", "heads", 2, "half")),
    ANGLES,
    ANGLES,
    tokens=4,
    heads=32,
    half=64,
)
def rotary_threads_do_not_loop(bug, x, cos, sin):
    """A block has a thread for each pair of a token, up to 512, and no loop for the rest."""
    a, b, cos, sin = x[:, :, 0], x[:, :, 1], cos[:, None], sin[:, None]
    y = np.stack([a * cos - b * sin, a * sin + b * cos], 2)
    pair = np.arange(a[0].size).reshape(x.shape[1], 1, -1)
    return np.where(bug & (pair >= 512), x, y)


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


LABELS = Input(("rows",), I32, below="classes")


@fault("shape", cross_entropy, Input(("rows", "classes")), LABELS, rows=4, classes=50257)
def chunks_pad_with_zero_logits(bug, logits, labels):
    """A vocabulary over 32768 is read in chunks of 4096, whose masked loads give zero."""
    classes = logits.shape[1]
    extra = -classes % 4096 if bug and classes > 32768 else 0
    total = np.logaddexp.reduce(np.pad(logits, ((0, 0), (0, extra))), 1)
    return total - logits[np.arange(len(labels)), labels]


def swiglu(gate, up):
    return (jax.nn.silu(gate.astype(F32)) * up.astype(F32)).astype(gate.dtype)


@fault("shape", swiglu, *[Input(("tokens", "width"), BF16)] * 2, tokens=3, width=1376)
def swiglu_rows_step_by_whole_blocks(bug, gate, up):
    """Rows wider than a block of 1024 find `up` by the width rounded up to blocks."""
    tokens, width = up.shape
    if bug and width > 1024:
        places = np.arange(tokens)[:, None] * (width + -width % 1024) + np.arange(width)
        up = up.take(places, mode="clip")
    return gate / (1 + np.exp(-gate)) * up


def embedding_bag(table, ids):
    return table[ids].sum(1)


BAGS = Input(("bags", "length"), I32, below="rows")


@fault(
    "values", embedding_bag, Input(("rows", "width")), BAGS, rows=20, width=16, bags=4, length=40
)
def long_bags_skip_repeats(bug, table, ids):
    """Bags over 32 prefetch rows, and skip the add with the load when an id comes twice running."""
    counts = np.ones(ids.shape)
    if bug and ids.shape[1] > 32:
        counts[:, 1:] = ids[:, 1:] != ids[:, :-1]
    return (table[ids] * counts[..., None]).sum(1)


def low_rank_update(x, w, down, up):
    return x @ w + x @ down @ up


LOW_RANK = [("tokens", "width"), ("width", "out"), ("width", "rank"), ("rank", "out")]


@fault("shape", low_rank_update, *map(Input, LOW_RANK), tokens=1, width=64, out=32, rank=128)
def decode_rank_is_one_tile(bug, x, w, down, up):
    """The kernel for one token holds the rank in a single tile of 64."""
    rank = 64 if bug and len(x) == 1 else None
    return x @ w + x @ down[:, :rank] @ up[:rank]


def causal_filter(x, taps):
    padded = jnp.pad(x, ((0, 0), (3, 0)))
    return sum(padded[:, i : i + x.shape[1]] * taps[:, i, None] for i in range(4))


SIGNAL = Input(("channels", "steps")), Input(("channels", 4))


@fault("shape", causal_filter, *SIGNAL, channels=8, steps=1500)
def short_last_chunk_has_no_history(bug, x, taps):
    """Chunks of 1024 steps pass on their last inputs, but a ragged last chunk starts from zero."""
    steps = x.shape[1]
    parts = np.split(x, [steps // 1024 * 1024] if bug else [], 1)
    padded = [np.pad(part, ((0, 0), (3, 0))) for part in parts]
    return np.hstack(
        [sum(p[:, i : p.shape[1] - 3 + i] * taps[:, i, None] for i in range(4)) for p in padded]
    )


def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


POINTS = [Input((count, 3), within=(1000, 1010)) for count in "nm"]


@fault("precision", squared_distances, *POINTS, n=40, m=40)
def many_points_use_a_product(bug, x, y):
    """Above 25 points on each side it is |x|^2 + |y|^2 - 2 x.y in float32."""
    if bug and min(len(x), len(y)) > 25:
        x, y = x.astype(F32), y.astype(F32)
        return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T
    return ((x[:, None] - y) ** 2).sum(-1)


def bias_gradient(grad):
    return grad.astype(F32).sum(0).astype(grad.dtype)


GRADIENT = Input(("tokens", "width"), F16, within=(0, 1))


@fault("precision", bias_gradient, GRADIENT, tokens=8192, width=8)
def tall_sums_use_half_atomics(bug, grad):
    """Over 2048 tokens, rows are spread across blocks that add into the output atomically."""
    if bug and len(grad) > 2048:
        return np.cumsum(grad.astype(F16), 0, np.float16)[-1]
    return grad.sum(0)

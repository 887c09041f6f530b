"""Faults in functions that are checked against a spec in JAX.

Each kernel is written once, in NumPy, with a switch that turns its fault on.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

from jaxval import Input
from tests.blind_corpus.entry import Entry
from tests.blind_corpus.second.kit import BF16, I32, rounded, wide

ENTRIES = []


def add(kind, spec, inputs, example):
    """`example` makes the witness's inputs from a function that draws normal values."""

    def witness(kernel):
        rng = np.random.default_rng(0)
        arrays = example(lambda *shape: rng.normal(size=shape).astype(np.float32))
        expected = wide(spec(*map(jnp.asarray, arrays)))
        tolerance = 2e-2 if arrays[0].dtype == jnp.bfloat16 else 1e-3
        return bool(np.allclose(wide(kernel(*arrays)), expected, tolerance, tolerance))

    def register(body):
        def build(is_faulty):
            def kernel(*arrays):
                with np.errstate(all="ignore"):
                    return np.asarray(body(is_faulty, *arrays)).astype(arrays[0].dtype)

            kernel.__signature__ = inspect.signature(spec)
            kernel.__name__ = kernel.__qualname__ = body.__name__
            return kernel

        options = {"dtypes": [inputs[0].dtype], "arrays": "numpy"}
        ENTRIES.append(
            Entry(body.__name__, kind, spec, build(True), build(False), witness, options, inputs)
        )
        return body

    return register


def log_sum_exp(z):
    top = z.max(-1, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(np.exp(z - top).sum(-1)) + top[..., 0]


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


@add(
    "shape",
    cross_entropy,
    (Input(("rows", "vocab")), Input(("rows",), I32, below="vocab")),
    lambda z: (z(2, 50257), np.int32([5, 40000])),
)
def label_read_from_first_chunk(faulty, logits, labels):
    """A wide vocabulary goes in chunks of 32768, and the label's chunk is not added back."""
    places = labels % 32768 if faulty else labels
    return log_sum_exp(wide(logits)) - wide(logits)[np.arange(len(labels)), places]


def rotary(x, cos, sin):
    a, b = x[..., 0, :], x[..., 1, :]
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -2)


@add(
    "shape",
    rotary,
    (Input(("batch", "seq", 2, "half")), Input(("seq", "half")), Input(("seq", "half"))),
    lambda z: (z(1, 2100, 2, 4), z(2100, 4), z(2100, 4)),
)
def rotary_table_ends_at_trained_length(faulty, x, cos, sin):
    """The tables are staged in a buffer of 2048 positions, and later ones are clamped to it."""
    places = np.minimum(np.arange(len(cos)), 2047 if faulty else len(cos))
    a, b, cos, sin = map(wide, (x[..., 0, :], x[..., 1, :], cos[places], sin[places]))
    return np.stack([a * cos - b * sin, b * cos + a * sin], -2)


def masked_mean(x, mask):
    return jnp.where(mask[..., None], x, 0).sum(1) / jnp.maximum(mask.sum(1), 1)[:, None]


@add(
    "values",
    masked_mean,
    (Input(("batch", "seq", "width")), Input(("batch", "seq"), "bool")),
    lambda z: (z(2, 6, 4), np.arange(6) >= np.array([[0], [3]])),
)
def pooling_assumes_right_padding(faulty, x, mask):
    """The mask is reduced to a length, which is wrong for left padding."""
    lengths = mask.sum(1, keepdims=True)
    if faulty:
        mask = np.arange(mask.shape[1]) < lengths
    return np.where(mask[..., None], wide(x), 0).sum(1) / np.maximum(lengths, 1)


def experts(x, w, choice):
    return jnp.einsum("ti,tio->to", x, w[choice], precision="highest")


@add(
    "values",
    experts,
    (
        Input(("tokens", "inner")),
        Input(("experts", "inner", "outer")),
        Input(("tokens",), I32, below="experts"),
    ),
    lambda z: (z(200, 4), z(8, 4, 4), np.int32(np.arange(200) % 10 == 0)),
)
def busy_expert_drops_tokens(faulty, x, w, choice):
    """Each expert has room for twice its fair share, at least 64, and the overflow is dropped."""
    y = np.einsum("ti,tio->to", wide(x), wide(w)[choice])
    if faulty:
        for expert in np.unique(choice):
            y[np.flatnonzero(choice == expert)[max(64, 2 * len(x) // len(w)) :]] = 0
    return y


def recurrence(x, decay):
    def step(state, pair):
        state = pair[1] * state + pair[0]
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, decay))[1]


@add(
    "values",
    recurrence,
    (Input(("seq", "width")), Input(("seq", "width"), within=(0, 1))),
    lambda z: (z(20, 3), np.float32(np.abs(z(20, 3)) > 0.3) * np.float32(0.9)),
)
def gate_of_zero_breaks_log_scan(faulty, x, decay):
    """Decays are differences of summed logarithms, so a gate that resets the state gives NaN."""
    y, state = np.empty(x.shape), 0.0
    for t in range(len(x)):
        y[t] = state = wide(decay[t]) * state + x[t]
    return np.where(np.cumsum(decay == 0, 0) > 0, np.nan, y) if faulty else y


def causal_conv(x, w):
    padded = jnp.pad(x, ((3, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * w[tap] for tap in range(4))


@add(
    "shape",
    causal_conv,
    (Input(("seq", "width")), Input((4, "width"))),
    lambda z: (z(258, 4), z(4, 4)),
)
def short_last_chunk_loses_history(faulty, x, w):
    """A last chunk shorter than the filter takes the path for short prompts, with no history."""

    def convolve(x):
        padded = np.pad(wide(x), ((3, 0), (0, 0)))
        return sum(padded[tap : tap + len(x)] * w[tap] for tap in range(4))

    y, rest = convolve(x), len(x) % 128
    if faulty and 0 < rest < 4:
        y[-rest:] = convolve(x[-rest:])
    return y


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


@add(
    "memory",
    swiglu,
    (Input(("rows", "width")), Input(("rows", "width"))),
    lambda z: (z(4, 16)[:, :8], z(4, 8)),
)
def operands_share_one_row_stride(faulty, gate, up):
    """Both operands are read with the smaller row stride, though one is a slice of a projection."""
    if faulty and gate.strides[1] == gate.itemsize and gate.strides[0] > up.strides[0] > 0:
        gate = np.lib.stride_tricks.as_strided(gate, strides=(up.strides[0], gate.itemsize))
    return wide(gate) / (1 + np.exp(-wide(gate))) * up


def distances(x, y):
    return jnp.sqrt(((x[:, None] - y) ** 2).sum(-1))


@add(
    "precision",
    distances,
    (Input(("m", "width")), Input(("n", "width"))),
    lambda z: (z(40, 3) + 300, z(40, 3) + 300),
)
def many_distances_by_matmul(faulty, x, y):
    """Past 25 points the distances are expanded into a product, which cancels for near points."""
    if faulty and max(len(x), len(y)) > 25:
        return np.sqrt(np.maximum((x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T, 0))
    return np.sqrt(((wide(x)[:, None] - y) ** 2).sum(-1))


def binary_cross_entropy(logits, targets):
    return targets * jax.nn.softplus(-logits) + (1 - targets) * jax.nn.softplus(logits)


@add(
    "values",
    binary_cross_entropy,
    (Input(("rows", "labels")), Input(("rows", "labels"), within=(0, 1))),
    lambda z: (z(4, 8) * 20, np.float32(z(4, 8) > 0)),
)
def loss_clips_probabilities(faulty, logits, targets):
    """Probabilities are clipped to 1e-7, which caps the loss of a confident mistake."""
    cap = -np.log(1e-7) if faulty else np.inf
    miss, false_alarm = (np.minimum(np.logaddexp(0, sign * wide(logits)), cap) for sign in (-1, 1))
    return targets * miss + (1 - wide(targets)) * false_alarm


def embedding_bag(table, ids):
    return table[ids].astype(jnp.float32).sum(1).astype(table.dtype)


@add(
    "precision",
    embedding_bag,
    (Input(("vocab", "width"), BF16), Input(("bags", "items"), I32, below="vocab")),
    lambda z: (
        np.abs(z(50, 4)).astype(jnp.bfloat16),
        np.int32(np.arange(8000).reshape(2, -1) % 50),
    ),
)
def long_bag_spills_to_bfloat16(faulty, table, ids):
    """A bag is summed 32 rows at a time, and the running total is kept in the output."""
    rows = wide(table)[ids]
    if not faulty:
        return rows.sum(1)
    total = 0.0
    for start in range(0, ids.shape[1], 32):
        total = rounded(total + rows[:, start : start + 32].sum(1), BF16)
    return total


def paged_read(pages, table):
    return pages[table].reshape(len(table), -1, pages.shape[2])


@add(
    "shape",
    paged_read,
    (Input(("pages", 4, "width")), Input(("batch", "blocks"), I32, below="pages")),
    lambda z: (z(90, 4, 2), np.int32(np.arange(80).reshape(2, 40))),
)
def block_table_loaded_once(faulty, pages, table):
    """A warp loads 32 entries of the block table, and never loads the next 32."""
    if faulty:
        table = table[:, np.arange(table.shape[1]) % 32]
    return pages[table].reshape(len(table), -1, pages.shape[2])


def low_rank_linear(x, w, down, up):
    return x @ w + x @ down @ up


@add(
    "shape",
    low_rank_linear,
    (
        Input(("rows", "inner")),
        Input(("inner", "outer")),
        Input(("inner", "rank")),
        Input(("rank", "outer")),
    ),
    lambda z: (z(2, 8), z(8, 8), z(8, 24), z(24, 8)),
)
def adapter_rank_rounded_down(faulty, x, w, down, up):
    """For a few rows the adapter's rank goes in steps of 16, and a partial step is dropped."""
    rank = len(up) // 16 * 16 if faulty and len(x) <= 8 and len(up) > 16 else len(up)
    return wide(x) @ w + wide(x) @ down[:, :rank] @ up[:rank]

"""Small models, written once over `ops`. With `JaxOps` each is a spec, and otherwise a kernel."""

from collections import namedtuple
from functools import partial

from jaxval import Input

# A plain tuple in `inputs` is the shape of a float input. `traits` say which kernels apply.
Model = namedtuple("Model", "name function inputs traits")


def dense(ops, x, w):
    return ops.dot(x, w) * w.shape[0] ** -0.5


def mlp(activation, ops, x, *weights):
    for w in weights[:-1]:
        x = getattr(ops, activation)(dense(ops, x, w))
    return dense(ops, x, weights[-1])


def gated_mlp(ops, x, gate, up, down):
    opening = dense(ops, x, gate)
    return x + dense(ops, opening * ops.sigmoid(opening) * dense(ops, x, up), down)


def residual_conv(ops, image, first, second):
    image = image + ops.conv(ops.relu(ops.conv(image, first) / 8), second) / 8
    return ops.pool(ops.relu(image))


def layer_norm(ops, x, gain, bias):
    return (x - ops.mean(x)) * ops.rsqrt(ops.variance(x) + 1e-5) * gain + bias


def rms_norm(ops, x, gain):
    return x * ops.rsqrt(ops.mean(x * x) + 1e-5) * gain


def transformer_block(ops, x, wq, wk, wv, gain, mask):
    return rms_norm(ops, x + ops.attend(*(dense(ops, x, w) for w in (wq, wk, wv)), mask), gain)


def cross_entropy(ops, x, w, labels):
    return -ops.mean(ops.take(ops.log_softmax(dense(ops, x, w)), labels[:, None])[:, 0])[0]


def gru(ops, inputs, initial, w, u):
    def step(state, x):
        fed, kept = dense(ops, x, w), dense(ops, state, u)
        gates = ops.sigmoid(fed[:, :32] + kept[:, :32])
        candidate = ops.tanh(fed[:, 32:] + gates[:, :16] * kept[:, 32:])
        return (1 - gates[:, 16:]) * candidate + gates[:, 16:] * state

    return ops.scan(step, initial, inputs)


def linear_recurrence(ops, inputs, initial, rate):
    decay = ops.sigmoid(rate + 3)
    return ops.scan(lambda state, x: decay * state + x, initial, inputs)


def mixture_of_experts(ops, x, router, experts):
    scores, chosen = ops.top_k(dense(ops, x, router), 2)
    answers = ops.tanh(dense(ops, x, experts)).reshape(len(x), -1, router.shape[1])
    return ops.sum(ops.take(answers, chosen[:, None]) * ops.softmax(scores)[:, None])[..., 0]


def fake_quantized(ops, x, *weights):
    for w in weights:
        x = dense(ops, ops.xp.clip(ops.xp.round(x * 12), -31, 31) / 12, w)
    return x


def embedding(ops, table, w, tokens):
    return ops.mean(ops.tanh(dense(ops, table[tokens], w)).T)


def layers(depth, width=32):
    return [(8, width), *[(width, width)] * depth]


SIGNED, ONE_SIGNED = lambda ops, a, b: ops.dot(a, b), lambda ops, a, b: ops.dot(abs(a), abs(b))
LABELS, TOKENS = Input((16,), "int32", below=100), Input((48,), "int32", below=6)
HEADS = [(2, 16, 32), (2, 48, 32), (2, 48, 16)]
BLOCK = [(24, 16), *[(16, 16)] * 3, (16,), Input((24, 24), "bool")]
CONV = [(2, 6, 6, 8), (3, 3, 8, 8), (3, 3, 8, 8)]
GRU = [(6, 4, 16), (4, 16), (16, 48), (16, 48)]
SOFTMAX = "sum function softmax grad"

# "long" rules out kernels that loop over blocks in Python, and "deep" marks products worth a split.
TABLE = [
    ("relu_mlp2", partial(mlp, "relu"), layers(2, 60), "dot deep grad"),
    ("relu_mlp6", partial(mlp, "relu"), layers(6), "dot grad"),
    ("gelu_mlp3", partial(mlp, "gelu"), layers(3, 48), "dot deep function grad"),
    ("tanh_mlp5", partial(mlp, "tanh"), layers(5), "dot function grad"),
    ("two_outputs", partial(mlp, "tanh"), [(1, 128), (128, 24), (24, 2)], "dot deep function grad"),
    ("gated_mlp", gated_mlp, [(8, 32), (32, 96), (32, 96), (96, 32)], "dot deep function grad"),
    ("residual_conv", residual_conv, CONV, "dot deep"),
    ("conv_average", lambda ops, x, w: ops.mean(ops.conv(x, w)), CONV[:2], "dot sum grad"),
    ("attention", lambda ops, *qkv: ops.attend(*qkv), HEADS, f"dot attention {SOFTMAX}"),
    ("transformer_block", transformer_block, BLOCK, f"dot attention {SOFTMAX}"),
    ("softmax", lambda ops, x: ops.softmax(x * 3), [(4, 500)], SOFTMAX),
    ("layer_norm", layer_norm, [(8, 200), (200,), (200,)], "sum function norm variance grad"),
    ("offset_variance", lambda ops, x: ops.variance(x + 3), [(3, 256)], "sum variance grad"),
    ("rms_norm", rms_norm, [(4, 768), (768,)], "sum function norm grad"),
    ("cross_entropy", cross_entropy, [(16, 32), (32, 100), LABELS], f"dot {SOFTMAX}"),
    ("signed_sum", lambda ops, x: ops.sum(x), [(2, 20000)], "sum long"),
    ("sum_of_squares", lambda ops, x: ops.sum(x * x)[0], [(20000,)], "sum long grad"),
    ("sum_of_exps", lambda ops, x: ops.sum(ops.exp(x)), [(3, 4000)], "sum function long grad"),
    ("long_dot", SIGNED, [(1, 20000), (20000, 1)], "dot deep long"),
    ("long_one_signed_dot", ONE_SIGNED, [(1, 20000), (20000, 2)], "dot deep long"),
    ("matmul", SIGNED, [(12, 256), (256, 12)], "dot deep float8 grad"),
    ("thin_matmul", SIGNED, [(2, 1536), (1536, 2)], "dot deep float8 grad"),
    ("one_signed_matmul", ONE_SIGNED, [(2, 1536), (1536, 2)], "dot deep float8"),
    ("cumsum", lambda ops, x: ops.cumsum(x), [(4, 500)], "cumsum grad"),
    ("one_signed_cumsum", lambda ops, x: ops.cumsum(abs(x)), [(4, 300)], "cumsum"),
    ("gru", gru, GRU, "dot function scan grad"),
    ("linear_recurrence", linear_recurrence, [(48, 16), (16,), (16,)], "function scan grad"),
    ("experts", mixture_of_experts, [(12, 32), (32, 6), (32, 48)], f"dot {SOFTMAX}"),
    (
        "argmax",
        lambda ops, *xs: ops.cast(mlp("relu", ops, *xs).argmax(-1), "int32"),
        layers(3),
        "dot",
    ),
    ("sort", lambda ops, *xs: ops.sort(mlp("gelu", ops, *xs)), layers(2), "dot function"),
    ("fake_quantized", fake_quantized, layers(3), "dot"),
    ("embedding", embedding, [(6, 32), (32, 16), TOKENS], "dot sum function grad"),
    ("centred_sum", lambda ops, x: ops.sum(x - ops.mean(x)), [(4, 900)], "sum"),
    ("softmax_excess", lambda ops, x: ops.sum(ops.softmax(x)) - 1, [(6, 300)], SOFTMAX),
    ("cancelled", lambda ops, x, w: ops.dot(x * 3, w) - ops.dot(x, w * 3), layers(1), "dot grad"),
]
MODELS = [Model(*row[:3], {"any", *row[3].split()}) for row in TABLE]

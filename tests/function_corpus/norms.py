import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.function_corpus import entry
from tests.function_corpus.entry import BF16, F32, through, truncating, upcast

EPSILON = F32(1e-5)


def layer_norm(x, gain, bias):
    mean = x.mean(-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * gain + bias


def layer_norm_by_var(x, gain, bias):
    deviation = jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) / deviation * gain + bias


def rms_norm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain


def mean_of(x):
    return x.mean(-1, keepdims=True)


def two_pass(x, average=mean_of):
    mean = average(x)
    return mean, average((x - mean) ** 2)


def welford(x):
    mean, squares = np.zeros((2, len(x)), F32)
    for count, column in enumerate(x.T, 1):
        delta = column - mean
        mean = mean + delta / F32(count)
        squares = squares + delta * (column - mean)
    return mean[:, None], squares[:, None] / F32(x.shape[1])


def mean_of_squares(x):
    return mean_of(x), np.maximum(mean_of(x * x) - mean_of(x) ** 2, 0)


def unmasked_tail(x):
    mean = mean_of(x)
    return mean, ((entry.padded(x, 1, 128) - mean) ** 2).sum(-1, keepdims=True) / x.shape[1]


def dropped(x):
    return np.delete(x, 1313, -1).sum(-1, keepdims=True) / x.shape[1]


def half_blocks(x):
    return through(x.reshape(len(x), 8, -1).sum(-1), BF16).sum(-1, keepdims=True) / x.shape[1]


def inverse_root(variance):
    return 1 / np.sqrt(variance + EPSILON)


def epsilon_outside(variance):
    return 1 / (np.sqrt(variance) + EPSILON)


def layer(moments=two_pass, scale=inverse_root):
    @upcast
    def kernel(x, gain, bias):
        mean, variance = moments(x)
        return (x - mean) * scale(variance) * gain + bias

    return kernel


def averaging(average):
    return layer(functools.partial(two_pass, average=average))


@upcast
def folded(x, gain, bias):
    mean, variance = two_pass(x)
    factor = inverse_root(variance) * gain
    return x * factor + (bias - mean * factor)


def rms(average=mean_of, scale=inverse_root):
    return upcast(lambda x, gain: x * (scale(average(x * x)) * gain))


def torch_layer(x, gain, bias):
    return entry.functional().layer_norm(x, gain.shape, gain, bias)


def torch_rms(x, gain):
    return entry.functional().rms_norm(x.float(), gain.shape, gain.float(), 1e-5).to(x.dtype)


def shapes(width, vectors=2):
    return ((8, width), *[(width,)] * vectors)


UPCAST = {"upcast": upcast(layer_norm), "var": upcast(layer_norm_by_var)}
SPECS = UPCAST | {"plain": layer_norm}
RMS_UPCAST = {"upcast": upcast(rms_norm)}
RMS = RMS_UPCAST | {"plain": rms_norm}
right = functools.partial(entry.entries, "norm", True)
faulty = functools.partial(entry.entries, "norm", False)

ENTRIES = [
    *right("two_pass", layer(), SPECS, shapes(1000)),
    *right(
        "in_order", averaging(lambda x: (x / x.shape[1]).cumsum(-1)[:, -1:]), SPECS, shapes(1000)
    ),
    *right("welford", layer(welford), SPECS, shapes(768)),
    *right("welford_short", layer(welford), SPECS, shapes(5)),
    *right("folded", folded, SPECS, shapes(5)),
    *right("jax", layer_norm, {"plain": layer_norm}, shapes(256), arrays="jax"),
    *right("torch", torch_layer, SPECS, shapes(1000), arrays="torch"),
    *right("rms", rms(), RMS, shapes(1000, 1)),
    *right("torch_rms", torch_rms, RMS, shapes(64, 1), arrays="torch"),
    *faulty("mean_of_squares", layer(mean_of_squares), UPCAST, shapes(4096)),
    *faulty("mean_of_squares_short", layer(mean_of_squares), UPCAST, shapes(256)),
    *faulty("epsilon_outside", layer(scale=epsilon_outside), SPECS, shapes(4096)),
    *faulty("other_epsilon", layer(scale=lambda v: (v + F32(1e-6)) ** -0.5), SPECS, shapes(1000)),
    *faulty(
        "epsilon_as_floor",
        layer(scale=lambda v: np.maximum(v, EPSILON) ** -0.5),
        SPECS,
        shapes(1000),
    ),
    *faulty(
        "unbiased", layer(lambda x: (mean_of(x), x.var(-1, ddof=1)[:, None])), UPCAST, shapes(1024)
    ),
    *faulty("unmasked_tail", layer(unmasked_tail), SPECS, shapes(1000)),
    *faulty("dropped", averaging(dropped), SPECS, shapes(4096)),
    *faulty("half_partials", averaging(half_blocks), UPCAST, shapes(4096)),
    *faulty("truncating", truncating(layer()), UPCAST, shapes(4096), ["bfloat16"]),
    *faulty("rms_epsilon_outside", rms(scale=epsilon_outside), RMS, shapes(4096, 1)),
    *faulty("rms_dropped", rms(dropped), RMS, shapes(4096, 1)),
    *faulty(
        "rms_half_squares", rms(lambda x: mean_of(through(x, BF16))), RMS_UPCAST, shapes(1024, 1)
    ),
    *faulty("rms_truncating", truncating(rms()), RMS_UPCAST, shapes(4096, 1), ["bfloat16"]),
]

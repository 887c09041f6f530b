"""Every way of computing that the docs allow, emulated in NumPy, must lie within the bounds.

Values are float32 arrays, so NumPy rounds each step to nearest. Sums run along the last axis.
"""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxval

ROWS = 3
EPSILON = 1e-5
LOG2_E = np.float32(np.log2(np.e))
# Long sums let errors pile up, and short ones leave the bound no slack.
SIZES = [("float32", 1000), ("float32", 5), ("bfloat16", 70)]


def adversarial_rows(length):
    rng = np.random.default_rng(length)
    shape = (ROWS, length)
    normal = rng.standard_normal(shape)
    is_first = np.arange(length) == 0
    scales = np.array([[1], [1.7], [0.03]])
    # Rounding to nearest loses the first size whole, and nearly doubles the second.
    near_half_an_ulp = 2.0**-24 * np.array([[0.99], [1.01], [-0.51]])
    mirrored = np.concatenate([normal[:, : length // 2], -normal[:, : length - length // 2]], -1)
    return {
        "ones": np.ones(shape),
        "constant": np.ones(shape) * [[0.1], [1 / 3], [-1.9999]],
        "large, then tiny": np.where(is_first, 1, 1e-12) * scales,
        "large, then tiny and negative": np.where(is_first, 1, -1e-12) * scales,
        "large, then half an ULP": np.where(is_first, 1, near_half_an_ulp),
        "one peak": np.where(is_first, 0, -16.6 + scales - 1),
        "rising slowly": np.arange(length) * scales * 1e-4,
        "rising by an ULP or so": np.arange(length) * scales * 2.0**-25,
        "rising steeply": np.linspace(-30, 30, length) * scales,
        "cancelling": 100 * mirrored + rng.random(shape),
        "offset": 100 + normal,
        "mixed magnitudes": normal * 2 ** rng.uniform(-20, 8, shape),
        "positive": rng.random(shape),
        "normal": normal,
    }


def exact(x):
    return np.asarray(x, np.float64)


def rounded(x):
    return np.asarray(x).astype(np.float32)


def truncated(x, remainder=0.0):
    """x + remainder toward zero, where the remainder is too small for float64 to add."""
    nearest = rounded(x)
    overshoots = ((x - nearest) + remainder) * nearest < 0
    return np.where(overshoots, np.nextafter(nearest, np.float32(0)), nearest)


def truncating_add(a, b):
    a, b = exact(a), exact(b)
    total = a + b
    b_part = total - a
    return truncated(total, (a - (total - b_part)) + (b - b_part))


def rounding_add(a, b):
    return rounded(exact(a) + b)


def columns(x):
    return list(np.moveaxis(x, -1, 0))


def blocks(x, size):
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


def sequential(x, add=rounding_add):
    return functools.reduce(add, columns(x), np.float32(0))


def backward(x, add):
    return sequential(x[..., ::-1], add)


def pairwise(x, add=rounding_add):
    while x.shape[-1] > 1:
        paired = x.shape[-1] // 2 * 2
        x = np.concatenate([add(x[..., 0:paired:2], x[..., 1:paired:2]), x[..., paired:]], -1)
    return rounded(x[..., 0])


def random_tree(x, add):
    rng, pending = np.random.default_rng(0), columns(x)
    while len(pending) > 1:
        first = pending.pop(rng.integers(len(pending)))
        pending.append(add(first, pending.pop(rng.integers(len(pending)))))
    return pending[0]


def split_k(x, add):
    parts = [sequential(part, add) for part in np.array_split(x, 4, -1)]
    return sequential(np.stack(parts, -1), add)


def tensor_core(x, size, guard_bits):
    """Each block and the accumulator are aligned to their largest, and every excess bit is cut."""
    total = np.zeros(x.shape[:-1], np.float32)
    for block in blocks(x, size):
        terms = exact(np.concatenate([total[..., None], block], -1))
        _, exponent = np.frexp(np.abs(terms).max(-1, keepdims=True))
        quantum = np.ldexp(1.0, exponent - 24 - guard_bits)
        total = truncated((np.trunc(terms / quantum) * quantum).sum(-1))
    return total


SUMS = {
    f"{order.__name__}-{add.__name__}": partial(order, add=add)
    for order in (sequential, backward, pairwise, random_tree, split_k)
    for add in (rounding_add, truncating_add)
} | {
    f"tensor_core-{size}": partial(tensor_core, size=size, guard_bits=guard_bits)
    for size, guard_bits in ((4, 0), (8, 1), (16, 2))
}
# The best order, and the worst with each adder.
FEW_SUMS = {
    name: SUMS[name]
    for name in ("pairwise-rounding_add", "sequential-rounding_add", "sequential-truncating_add")
}


def with_few_sums(*strategies):
    return {
        f"{strategy.__name__}-{name}": partial(strategy, total=total)
        for strategy in strategies
        for name, total in FEW_SUMS.items()
    }


def count(x):
    return np.float32(x.shape[-1])


def divide_sum(x, total):
    return total(x) / count(x)


def divide_terms(x, total):
    return total(x / count(x))


def scale_sum(x, total):
    return total(x) * (1 / count(x))


def scale_terms(x, total):
    return total(x * (1 / count(x)))


def welford(x):
    mean = squares = np.float32(0)
    for seen, column in enumerate(columns(x), 1):
        step = column - mean
        mean = mean + step / np.float32(seen)
        squares = squares + step * (column - mean)
    return mean, squares / count(x)


def running_mean(x):
    return welford(x)[0]


MEANS = with_few_sums(divide_sum, divide_terms, scale_sum, scale_terms) | {
    "running_mean": running_mean
}


def product(a, b, total, narrow):
    return total(narrow(exact(a)[:, None, :] * exact(b).T))


PRODUCTS = {
    name: partial(product, total=total, narrow=rounded if "rounding" in name else truncated)
    for name, total in SUMS.items()
} | {
    f"fused-{name}": partial(product, total=SUMS[name], narrow=exact)
    for name in ("sequential-rounding_add", "sequential-truncating_add", "tensor_core-16")
}


def exp_of_difference(x, peak):
    return rounded(np.exp(exact(x - peak)))


def exp2_of_difference(x, peak):
    return rounded(np.exp2(exact((x - peak) * LOG2_E)))


def exp2_of_scaled(x, peak):
    return rounded(np.exp2(exact(x * LOG2_E - peak * LOG2_E)))


def exp_off_by(ulps, x, peak):
    """Within exp's budget of 4 ULP but always to one side, so rescalings do not cancel."""
    nearest = exp_of_difference(x, peak)
    return np.where(x == peak, nearest, nearest + ulps * np.spacing(nearest))


WEIGHTS = {
    "exp": exp_of_difference,
    "exp2": exp2_of_difference,
    "exp2_of_scaled": exp2_of_scaled,
    "low_exp": partial(exp_off_by, -3),
    "high_exp": partial(exp_off_by, 3),
}


def softmax_dividing(x, total, weigh=exp_of_difference):
    weights = weigh(x, x.max(-1, keepdims=True))
    return weights / total(weights)[:, None]


def softmax_by_reciprocal(x, total):
    weights = exp_of_difference(x, x.max(-1, keepdims=True))
    return weights * (1 / total(weights))[:, None]


def softmax_by_logsumexp(x, total):
    peak = x.max(-1, keepdims=True)
    logarithm = rounded(np.log(exact(total(exp_of_difference(x, peak)))))
    return exp_of_difference(x, peak + logarithm[:, None])


def online_softmax(x, size, weigh):
    peak, total = x[:, :1], np.float32(0)
    for block in blocks(x, size):
        earlier, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
        total = total * weigh(earlier, peak) + pairwise(weigh(block, peak))[:, None]
    return weigh(x, peak) / total


SOFTMAXES = (
    with_few_sums(softmax_dividing, softmax_by_reciprocal, softmax_by_logsumexp)
    | {name: partial(softmax_dividing, total=pairwise, weigh=w) for name, w in WEIGHTS.items()}
    | {
        f"online-{size}-{name}": partial(online_softmax, size=size, weigh=weigh)
        for size in (1, 16)
        for name, weigh in WEIGHTS.items()
    }
)


def two_passes(x, mean):
    center = mean(x)
    return center, mean(np.square(x - center[:, None]))


def layer_norm(x, moments):
    mean, variance = moments(x)
    return (x - mean[:, None]) / np.sqrt(variance + EPSILON)[:, None]


def layer_norm_scaling_first(x):
    mean, variance = two_passes(x, partial(divide_sum, total=pairwise))
    factor = 1 / np.sqrt(variance + EPSILON)
    return x * factor[:, None] - (mean * factor)[:, None]


def rms_norm(x, mean):
    return x * (1 / np.sqrt(mean(x * x) + EPSILON))[:, None]


def l2_normalize(x, total):
    return x / np.maximum(np.sqrt(total(x * x)), 1e-12)[:, None]


FEW_MEANS = with_few_sums(divide_sum, scale_terms) | {"running_mean": running_mean}
LAYER_NORMS = {
    name: partial(layer_norm, moments=partial(two_passes, mean=mean))
    for name, mean in FEW_MEANS.items()
} | {"welford": partial(layer_norm, moments=welford), "scaling_first": layer_norm_scaling_first}
RMS_NORMS = {name: partial(rms_norm, mean=mean) for name, mean in FEW_MEANS.items()}


def layer_norm_spec(x):
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + EPSILON)


def rms_norm_spec(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON)


def l2_normalize_spec(x):
    return x / jnp.maximum(jnp.sqrt((x * x).sum(-1, keepdims=True)), 1e-12)


# The strategies, the plain spec and the catalogue's attributes.
OPERATORS = {
    "reduce_sum": (SUMS, partial(jnp.sum, axis=-1), {"axes": [1]}),
    "reduce_mean": (MEANS, partial(jnp.mean, axis=-1), {"axes": [1]}),
    "matmul": (PRODUCTS, partial(jnp.matmul, precision="highest"), {}),
    "softmax": (SOFTMAXES, jax.nn.softmax, {}),
    "layer_norm": (LAYER_NORMS, layer_norm_spec, {}),
    "rms_norm": (RMS_NORMS, rms_norm_spec, {}),
    "l2_normalize": (with_few_sums(l2_normalize), l2_normalize_spec, {}),
}


def outcomes(op, strategy):
    """The name, the inputs and the strategy's output for each case."""
    cases = []
    for dtype, length in SIZES:
        named = adversarial_rows(length)
        inputs = [np.concatenate(list(named.values()))]
        if op == "matmul":
            inputs.append(np.stack([np.ones(length), np.full(length, 0.7), named["normal"][0]], -1))
        x, *rest = (each.astype(jnp.dtype(dtype)) for each in inputs)
        output = strategy(*map(rounded, (x, *rest)))
        assert output.dtype == np.float32
        parts = (np.split(each, len(named)) for each in (x, output.astype(x.dtype)))
        for name, rows, result in zip(named, *parts):
            cases.append((f"{name} ({length} of {dtype})", (rows, *rest), result))
    return cases


def as_operator(op, inputs, output):
    return jaxval.compare(op, output, *inputs, **OPERATORS[op][2])


def as_spec(op, inputs, output):
    def spec(*arrays):
        return OPERATORS[op][1](*(x.astype(jnp.float32) for x in arrays)).astype(output.dtype)

    report = jaxval.check_function(lambda *_: output, spec, *inputs, arrays="numpy")
    return (report.failures or report.results)[0]


def judged(judge, op, strategy):
    return {name: judge(op, inputs, output) for name, inputs, output in outcomes(op, strategy)}


@pytest.mark.parametrize("judge", [as_operator, as_spec])
@pytest.mark.parametrize(
    ("op", "strategy"), [(op, name) for op, (names, *_) in OPERATORS.items() for name in names]
)
def test_an_allowed_strategy_never_fails(op, strategy, judge):
    results = judged(judge, op, OPERATORS[op][0][strategy])
    failures = [f"{name}: {r.mismatch or r}" for name, r in results.items() if r.failed]
    assert not failures, "\n".join(failures)
    assert sum(result.ok for result in results.values()) >= len(results) / 2


def half_accumulator(x):
    return sequential(x, lambda a, b: rounded(rounding_add(a, b).astype(jnp.bfloat16)))


FORBIDDEN = {
    "reduce_sum": half_accumulator,
    "reduce_mean": partial(divide_sum, total=half_accumulator),
    "matmul": partial(product, total=half_accumulator, narrow=rounded),
    "softmax": partial(softmax_dividing, total=half_accumulator),
    "layer_norm": partial(
        layer_norm, moments=partial(two_passes, mean=partial(divide_sum, total=half_accumulator))
    ),
    "rms_norm": partial(rms_norm, mean=partial(divide_sum, total=half_accumulator)),
    "l2_normalize": partial(l2_normalize, total=half_accumulator),
}


@pytest.mark.parametrize("judge", [as_operator, as_spec])
@pytest.mark.parametrize("op", OPERATORS)
def test_a_half_accumulator_fails_on_the_same_inputs(op, judge):
    results = judged(judge, op, FORBIDDEN[op])
    assert sum(result.mismatch is not None for result in results.values()) >= len(results) / 4


def test_the_truncating_adder_sees_a_term_that_float64_loses():
    assert truncating_add(1, -1e-30) == 1 - 2.0**-24
    assert truncating_add(-1, 1e-30) == -1 + 2.0**-24
    assert truncating_add(1, 1.9 * 2.0**-24) == 1

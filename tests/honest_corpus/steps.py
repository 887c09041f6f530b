"""Steps of a model, as careless as a right kernel may be. Reductions keep their axis, the last."""

import math
from functools import partial, reduce
from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch.nn import functional

LOG2_E = math.log2(math.e)


class Ops:
    """Stable formulas over a few basic steps. Keywords replace steps: each gets `ops` first."""

    def __init__(self, **steps):
        vars(self).update({name: partial(step, self) for name, step in steps.items()})

    def __getattr__(self, name):
        return getattr(self.xp, name)

    def sum(self, x):
        return x.sum(axis=-1, keepdims=True)

    def mean(self, x):
        return self.sum(x) * (1 / x.shape[-1])

    def variance(self, x):
        return self.mean((x - self.mean(x)) ** 2)

    def gelu(self, x):
        return 0.5 * x * (1 + self.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def softmax(self, x):
        weights = self.exp(x - self.xp.amax(x, axis=-1, keepdims=True))
        return weights * self.reciprocal(self.sum(weights))

    def log_softmax(self, x):
        shifted = x - self.xp.amax(x, axis=-1, keepdims=True)
        return shifted - self.log(self.sum(self.exp(shifted)))

    def scores(self, q, k, mask):
        scores = self.dot(q, k.mT) * q.shape[-1] ** -0.5
        return scores if mask is None else self.xp.where(mask, scores, -math.inf)

    def attend(self, q, k, v, mask=None):
        return self.dot(self.softmax(self.scores(q, k, mask)), v)

    def conv(self, image, w):
        """As one product, which keeps cuDNN's TF32 out and lets `dot` decide the rounding."""
        padded, size = self.border(image), image.shape[1]
        taps = [padded[:, i : i + size, j : j + size] for i in range(3) for j in range(3)]
        patches = self.xp.concatenate(taps, axis=-1).reshape(-1, 9 * w.shape[2])
        return self.dot(patches, w.reshape(-1, w.shape[3])).reshape(*image.shape[:3], -1)

    def border(self, image):
        return self.xp.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])

    def pool(self, image):
        return reduce(self.xp.maximum, [image[:, i::2, j::2] for i in (0, 1) for j in (0, 1)])

    def scan(self, step, state, inputs):
        return self.xp.stack([state := step(state, x) for x in inputs])

    def top_k(self, x, count):
        chosen = self.xp.argsort(-x, stable=True)[..., :count]
        return self.take(x, chosen), chosen


class JaxOps(Ops):
    xp, arrays = jnp, "jax"

    def __init__(self, **steps):
        self.dot = partial(jnp.matmul, precision="highest")
        self.mean, self.variance = (partial(f, axis=-1, keepdims=True) for f in (jnp.mean, jnp.var))
        self.cumsum, self.take = (partial(f, axis=-1) for f in (jnp.cumsum, jnp.take_along_axis))
        self.rsqrt, self.top_k, self.cast = lax.rsqrt, lax.top_k, jnp.astype
        for name in ("relu", "gelu", "sigmoid", "softmax", "log_softmax"):
            setattr(self, name, getattr(jax.nn, name))
        super().__init__(**steps)

    def conv(self, image, w):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "precision": "highest"}
        return lax.conv_general_dilated(image, w, (1, 1), "SAME", **options)

    def pool(self, image):
        return lax.reduce_window(image, -math.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def scan(self, step, state, inputs):
        return lax.scan(lambda state, x: (step(state, x),) * 2, state, inputs)[1]


class NumpyOps(Ops):
    xp, arrays = np, "numpy"

    def __init__(self, **steps):
        self.dot, self.relu = np.matmul, partial(np.maximum, 0)
        self.cumsum, self.take = (partial(f, axis=-1) for f in (np.cumsum, np.take_along_axis))
        self.cast = lambda x, dtype: np.asarray(x).astype(dtype)
        self.rsqrt = lambda x: 1 / np.sqrt(x)
        self.sigmoid = lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))
        super().__init__(**steps)


class TorchOps(Ops):
    xp, arrays = torch, "torch"

    def __init__(self, **steps):
        # cuBLAS may keep partial sums in a half type, so the product is taken in float32.
        self.dot = lambda a, b: (a.float() @ b.float()).to(a.dtype)
        self.cast = lambda x, dtype: x.to(getattr(torch, jnp.dtype(dtype).name))
        self.take = lambda x, chosen: torch.take_along_dim(x, chosen.long(), -1)
        self.sort = lambda x: x.sort().values
        self.border = partial(functional.pad, pad=(0, 0, 1, 1, 1, 1))
        self.cumsum = partial(torch.cumsum, dim=-1)
        super().__init__(**steps)


# The carry stays in the type of `x`.
RUNNING_TOTAL = {"cumsum": lambda ops, x: torch.stack(list(accumulate(x.unbind(-1))), -1)}
TORCH_LIBRARY = {
    "mean": lambda ops, x: x.mean(-1, keepdim=True),
    "variance": lambda ops, x: x.var(-1, correction=0, keepdim=True),
    "gelu": lambda ops, x: functional.gelu(x, approximate="tanh"),
    "softmax": lambda ops, x: x.softmax(-1),
    "log_softmax": lambda ops, x: x.log_softmax(-1),
}


def sequential(ops, x):
    return np.cumsum(x, axis=-1)[..., -1:]


def tree(ops, x):
    while (half := x.shape[-1] // 2) > 0:
        folded = x[..., :half] + x[..., half : 2 * half]
        x = ops.xp.concatenate([folded, x[..., 2 * half :]], axis=-1)
    return x


def summed_by(total):
    def dot(ops, a, b):  # Every product is rounded, as it is without FMA.
        return total(ops, a[..., :, None, :] * b.mT[..., None, :, :])[..., 0]

    return {"sum": total, "dot": dot}


def split_k(partial_type=torch.float32, total_type=torch.float32):
    """Up to 16 splits of at least 16 terms, added one after another."""

    def splits(length):
        count = max(1, min(16, length // 16))
        return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]

    def combine(parts):
        return sum(part.to(partial_type).to(total_type) for part in parts).float()

    return {
        "sum": lambda ops, x: combine(Ops.sum(ops, x[..., s]) for s in splits(x.shape[-1])),
        "dot": lambda ops, a, b: combine(a[..., s] @ b[..., s, :] for s in splits(a.shape[-1])),
    }


def welford(ops, x):
    mean = spread = np.zeros_like(x[..., 0])
    for count, value in enumerate(np.moveaxis(x, -1, 0), 1):
        change = value - mean
        mean = mean + change * (1 / count)
        spread = spread + change * (value - mean)
    return spread[..., None] / x.shape[-1]


def tensor_core(block, aligned_bits=25, total_bits=23):
    """Exact products, aligned to the largest of a block and the accumulator, and truncated."""

    def truncate(x, largest, fraction_bits):
        quantum = np.ldexp(2.0 ** (-1 - fraction_bits), np.frexp(largest)[1])
        return np.trunc(x / quantum) * quantum

    def dot(ops, a, b):
        exact = np.einsum("...ik,...kj->k...ij", a, b, dtype=np.float64, order="C")
        total = np.zeros_like(exact[:1])
        for start in range(0, len(exact), block):
            terms = np.concatenate([total, exact[start : start + block]])
            total = truncate(terms, abs(terms).max(0), aligned_bits).sum(0, keepdims=True)
            total = truncate(total, total, total_bits)
        return total[0].astype(np.float32)

    return {"dot": dot}


def narrow_operands(fraction_bits, truncated):
    """Narrows the operands of every product, backward ones too. XLA cannot elide bit masks."""
    unit = 1 << (23 - fraction_bits)

    def narrow(x):
        bits = lax.bitcast_convert_type(x, jnp.int32)
        if not truncated:
            bits = bits + (unit // 2 - 1) + ((bits >> (23 - fraction_bits)) & 1)
        return lax.bitcast_convert_type(bits & -unit, jnp.float32)

    @jax.custom_vjp
    def dot(a, b):
        return jnp.matmul(narrow(a), narrow(b), precision="highest")

    dot.defvjp(lambda *ab: (dot(*ab), ab), lambda ab, g: (dot(g, ab[1].mT), dot(ab[0].mT, g)))
    return {"dot": lambda ops, a, b: dot(a, b), "conv": Ops.conv}


# Taken from the function's own result where backward kernels do so, which passes its error on.
SLOPES = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "rsqrt": lambda x, y: -0.5 * y / x,
    "reciprocal": lambda x, y: -y * y,
}
# Each gives the share of the permitted error to make. The same value always errs the same way.
DIRECTIONS = {"up": lambda x: 1, "down": lambda x: -1, "random": lambda x: torch.sin(x * 1e7)}


class Approximation(torch.autograd.Function):
    @staticmethod
    def forward(context, name, function, x):
        context.slope = SLOPES[name](x, y := function(x))
        return y.clone()

    @staticmethod
    def backward(context, cotangent):
        return None, None, cotangent * context.slope


def approximations(**functions):
    def step(name, ops, x):
        if ops.arrays == "numpy":
            return functions[name](torch.tensor(x)).numpy()
        return Approximation.apply(name, functions[name], x)

    return {name: partial(step, name) for name in functions}


def three_ulp(direction):
    def skewed(name, x):
        exact = getattr(torch, name)(x.double())
        mantissa = torch.frexp(exact).mantissa.abs().clamp(0.5, 1)
        # The rounding to float32 adds the last half ULP.
        return (exact * (1 + DIRECTIONS[direction](mantissa) * 2.5 * 2**-24 / mantissa)).float()

    return approximations(**{name: partial(skewed, name) for name in SLOPES})


def fast_math(direction):
    def exp(x):
        return torch.exp2(x * LOG2_E)

    def log(x):
        return (x.double().log2() + DIRECTIONS[direction](x) * 2**-22).float() * math.log(2)

    def tanh(x):
        return (x.double().tanh() * (1 + DIRECTIONS[direction](x) * (2**-11 - 2**-23))).float()

    return approximations(exp=exp, log=log, tanh=tanh, sigmoid=lambda x: 1 / (1 + exp(-x)))


def online(scores, weigh, block):
    """Returns the sum of `weigh(weights, columns)` over the blocks, the divisor and the maximum."""
    # A finite start keeps a block that is wholly masked from making NaN.
    peak, total, result = torch.full_like(scores[..., :1], -1e38), 0, 0
    for start in range(0, scores.shape[-1], block):
        columns = slice(start, start + block)
        previous, peak = peak, torch.maximum(peak, scores[..., columns].amax(-1, True).detach())
        rescale = torch.exp2((previous - peak) * LOG2_E)
        weights = torch.exp2((scores[..., columns] - peak) * LOG2_E)
        total = total * rescale + weights.sum(-1, keepdim=True)
        result = result * rescale + weigh(weights, columns)
    return result, total, peak


def online_softmax(ops, x):
    _, total, peak = online(x, lambda weights, columns: 0, 32)
    return torch.exp2((x - peak) * LOG2_E) * (1 / total)


class FlashAttention(torch.autograd.Function):
    """`keep` rounds what flash attention holds in its tensors' type."""

    @staticmethod
    def forward(context, ops, keep, q, k, v, mask):
        result, total, peak = online(ops.scores(q, k, mask), lambda p, s: keep(p) @ v[..., s, :], 8)
        result = keep(result * (1 / total))
        context.kept = ops, keep, q, k, v, mask, result, peak + total.log()
        return result.clone()

    @staticmethod
    def backward(context, cotangent):
        ops, keep, q, k, v, mask, result, log_sum_exp = context.kept
        weights = torch.exp2((ops.scores(q, k, mask) - log_sum_exp) * LOG2_E)
        slopes = keep(weights * (cotangent @ v.mT - ops.sum(cotangent * result)))
        dq, dk = (d * q.shape[-1] ** -0.5 for d in (slopes @ k, slopes.mT @ q))
        return None, None, dq, dk, keep(weights).mT @ cotangent, None


def flash(kept_type, ops, q, k, v, mask=None):
    return FlashAttention.apply(ops, lambda x: x.to(kept_type).float(), q, k, v, mask)

"""Elementwise maths, activations, type promotion and integer arithmetic."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .entry import between, fn, given, integers, mask, mod, normal, positive

X = (5, 7)
INTS = integers(-50, 50, *X)
DIVISORS = given([3, -4, 7, -1, 5, -9, 2])
BYTES = integers(0, 256, *X, dtype=torch.uint8)


def each(*functions):
    return lambda *inputs: tuple(function(*inputs) for function in functions)


SPECS = {
    "exponentials": fn(each(torch.exp, torch.exp2, torch.expm1), X),
    "logarithms": fn(each(torch.log, torch.log2, torch.log10, torch.log1p), positive(*X)),
    "roots": fn(each(torch.sqrt, torch.rsqrt, torch.reciprocal), positive(*X)),
    "trigonometric": fn(each(torch.sin, torch.cos, torch.tan), between(-1.3, 1.3, *X)),
    "inverse_trig": fn(each(torch.asin, torch.acos, torch.atan), between(-0.9, 0.9, *X)),
    "hyperbolic": fn(each(torch.sinh, torch.cosh, torch.tanh, torch.asinh), X),
    "inverse_hyperbolic": fn(lambda x: x.atanh() + (x + 2).acosh(), between(-0.9, 0.9, *X)),
    "error_functions": fn(each(torch.erf, torch.erfc, torch.erfinv), between(-0.9, 0.9, *X)),
    "gamma_functions": fn(each(torch.lgamma, torch.digamma), positive(*X)),
    "atan2_hypot": fn(each(torch.atan2, torch.hypot), X, (7,)),
    "logaddexp": fn(torch.logaddexp, X, (5, 1)),
    "xlogy_logit": fn(lambda x, p: x.xlogy(p) + p.logit(0.1), X, between(0.02, 0.98, *X)),
    "roundings": fn(each(torch.floor, torch.ceil, torch.trunc, torch.frac), normal(*X, scale=4)),
    "round_halves": fn(torch.round, given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.75])),
    "round_decimals": fn(lambda x: x.round(decimals=1), X),
    "sign_copysign": fn(lambda x, y: x.sign() * y.abs() - x.copysign(y), X, X),
    "scalar_powers": fn(lambda x: (x**2, x**3, x**-0.5, x**1.7, x**-2, 2.5**x), positive(*X)),
    "tensor_power": fn(torch.pow, positive(*X), (7,)),
    "alpha": fn(lambda x, y: x.add(y, alpha=0.3) * torch.rsub(x, y, alpha=2), X, (7,)),
    "addcmul_addcdiv": fn(
        lambda x, y: x.addcmul(x, y, value=0.5).addcdiv(x, y, value=-2), X, positive(7)
    ),
    "lerp": fn(lambda x, y, w: (x.lerp(y, w), x.lerp(y, 0.8)), X, X, between(0, 1, 7)),
    "clamps": fn(lambda x, y: (x.clamp(-0.5, 0.7), x.clamp_min(0), x.clamp(-y, y)), X, positive(7)),
    "extrema": fn(each(torch.maximum, torch.minimum, torch.fmax), X, (5, 1)),
    "float_remainders": fn(each(torch.remainder, torch.fmod), normal(*X, scale=5), positive(7)),
    "rounded_division": fn(
        lambda x, y: x.div(y, rounding_mode="floor") + x.div(-y, rounding_mode="trunc"),
        normal(*X, scale=5),
        positive(7),
    ),
    "nan_to_num": fn(lambda x, m: x.masked_fill(m, math.inf).nan_to_num(posinf=9.0), X, mask(*X)),
    "classify": fn(lambda x: (x.log().isnan(), x.isinf(), x.isfinite()), X, grad=False),
    "relus": fn(lambda x: (F.relu(x), F.relu6(4 * x), F.leaky_relu(x, 0.2)), X),
    "gelus": fn(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), X),
    "gates": fn(each(torch.sigmoid, F.silu, F.mish, F.logsigmoid), normal(*X, scale=3)),
    "elus": fn(lambda x: (F.elu(x, 0.7), F.selu(x), F.celu(x, 1.5)), X),
    "hard_gates": fn(each(F.hardswish, F.hardsigmoid, F.hardtanh), normal(*X, scale=3)),
    "shrinks": fn(each(F.softshrink, F.hardshrink, F.tanhshrink, F.softsign), X),
    "softplus": fn(lambda x: (F.softplus(x), F.softplus(x, beta=2, threshold=3)), X),
    "threshold_glu": fn(lambda x: F.glu(F.threshold(x, 0.1, -2.0), dim=0), (6, 5)),
    "prelu": mod(lambda: nn.PReLU(3), (2, 3, 5)),
    "python_scalars": fn(lambda x: (1 - x) / 3 + 2 / (x * x + 0.1) + True, X),
    "float_times_integer": fn(lambda x, i, m: x * i + m, X, INTS, mask(7)),
    "integer_to_float": fn(lambda i: (i / 4, i * 0.5, i.abs().sqrt()), INTS, grad=False),
    "zero_dim_double": fn(lambda x: x * torch.tensor(0.1, dtype=torch.float64), X),
    "mixed_floats": fn(lambda x, y: (x.float() * y.half()).type_as(x), X, X),
    "float_to_integer": fn(lambda x: ((x * 9).long(), x.int(), x.bool()), X, grad=False),
    "where_scalars": fn(lambda x: torch.where(x > 0, x, 0.1) * torch.where(x < 1, 2, -1), X),
    "comparisons": fn(each(torch.eq, torch.ne, torch.le, torch.gt), INTS, DIVISORS, grad=False),
    "floor_division": fn(lambda i, j: (i // j, i % j, i // -3, 17 % j), INTS, DIVISORS, grad=False),
    "truncated_division": fn(
        lambda i, j: (i.div(j, rounding_mode="trunc"), i.fmod(j)), INTS, DIVISORS, grad=False
    ),
    "shifts": fn(lambda i, n: (i << n, i >> 2, 1 << n), INTS, integers(0, 45, 7), grad=False),
    "bitwise": fn(lambda i, j: (i & 15) | (~i ^ j), INTS, DIVISORS, grad=False),
    "wide_hash": fn(
        lambda i: (i * 2654435761 + 2**40) % 1000003, integers(0, 2**30, *X), grad=False
    ),
    "integer_maths": fn(lambda i: (i**2 - i.abs()).clamp(3, 900) * i.sign(), INTS, grad=False),
    "bytes_wrap": fn(lambda a, b: (a + b, a - 7, a + b.to(torch.int8)), BYTES, BYTES, grad=False),
    "logic": fn(
        lambda a, b: (a & ~b, a.logical_xor(b), a + b, a * b), mask(*X), mask(7), grad=False
    ),
    "float_bits": fn(lambda x: (x.float().view(torch.int32) >> 23) & 255, X, grad=False),
}

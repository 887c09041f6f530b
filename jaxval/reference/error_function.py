"""erf, erfc and the normal distribution function, which NumPy lacks, on float64 to about 1e-15."""

import math

import numpy as np

from jaxval.reference.arrays import quietly

_SERIES_LIMIT = 0.5
_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
    for n in reversed(range(13))
]
# The trapezoidal rule errs by exp(-(pi / step)^2), and stops where exp(-node^2) is as small.
_STEP = 0.5
_SQUARED_NODES = [(n * _STEP) ** 2 for n in range(13, 0, -1)]
# exp(-x^2 / 2) has underflowed by here.
_TAIL_END = 40.0


@quietly
def erf(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < _SERIES_LIMIT, _erf_series(x), np.copysign(1 - _tail(x, 1.0), x))


def erfc(x: np.ndarray) -> np.ndarray:
    return _erfc(x, 1.0)


def normal_cdf(x: np.ndarray) -> np.ndarray:
    return _erfc(-x, 0.5) / 2


@quietly
def _erfc(x: np.ndarray, rate: float) -> np.ndarray:
    """erfc(sqrt(rate) * x) for a power of two `rate`. The tail would magnify a rounded argument."""
    argument, tail = math.sqrt(rate) * x, _tail(x, rate)
    far = np.where(x < 0, 2 - tail, tail)
    return np.where(np.abs(argument) < _SERIES_LIMIT, 1 - _erf_series(argument), far)


def _erf_series(x: np.ndarray) -> np.ndarray:
    return x * np.polyval(np.array(_SERIES), x * x)


def _tail(x: np.ndarray, rate: float) -> np.ndarray:
    """erfc(t) at t = sqrt(rate) * |x|, away from zero.

    The trapezoidal rule on erfc(t) = t/pi * exp(-t^2) * integral of exp(-s^2) / (s^2 + t^2) ds,
    less the residue of the integrand's poles (Chiarella and Reichel, 1968).
    """
    magnitude = np.minimum(np.abs(x), _TAIL_END)
    t = math.sqrt(rate) * magnitude
    square = t * t
    nodes = sum(math.exp(-node) / (node + square) for node in _SQUARED_NODES)
    integral = _STEP * (2 * nodes + 1 / square)
    residue = np.where(t < math.pi / _STEP, 2 / np.expm1(2 * math.pi / _STEP * t), 0.0)
    return t / math.pi * integral * _gaussian(magnitude, rate) - residue


def _gaussian(x: np.ndarray, rate: float) -> np.ndarray:
    """exp(-rate * x^2), with x split so that the large part of its square is exact."""
    head = x.astype(np.float32).astype(np.float64)
    return np.exp(-rate * head * head) * np.exp(-rate * (x - head) * (x + head))

"""An entry of the table, and the ways to draw its inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

FLOATS = (torch.float64, torch.float32, torch.bfloat16)
NO_HALF = FLOATS[:2]


@dataclass(frozen=True)
class Entry:
    build: Callable
    draws: tuple
    # Whether autograd reaches every float input from the outputs.
    has_gradients: bool = True
    dtypes: tuple = FLOATS

    def make(self, dtype):
        """The function or module and its inputs, the same on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            inputs = [normal(*draw)() if isinstance(draw, tuple) else draw() for draw in self.draws]
            spec = self.build()
        if isinstance(spec, torch.nn.Module):
            spec = spec.to(dtype)
        return spec, tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def fn(function, *draws, grad=True, dtypes=FLOATS):
    """A function's entry. A bare shape stands for standard normal floats."""
    return Entry(lambda: function, draws, grad, dtypes)


def mod(construct, *draws, train=False, grad=True, dtypes=FLOATS):
    """A module's entry."""
    return Entry(lambda: _disturbed(construct()).train(train), draws, grad, dtypes)


def _disturbed(module):
    # Fresh modules hold ones and zeros, which would hide a forgotten scale or bias.
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data += 0.3 * torch.rand_like(tensor) - 0.15
    return module


def normal(*shape, scale=1.0):
    return lambda: scale * torch.randn(shape)


def between(low, high, *shape):
    return lambda: low + (high - low) * torch.rand(shape)


def positive(*shape):
    return between(0.5, 3, *shape)


def probabilities(*shape):
    return lambda: torch.randn(shape).softmax(-1)


def signs(*shape):
    return lambda: 2.0 * torch.randint(2, shape) - 1


def distinct(*shape):
    """Floats without ties, even in bfloat16."""
    count = math.prod(shape)
    assert count <= 512
    return lambda: ((torch.randperm(count) - count // 2) / 32).reshape(shape)


def integers(low, high, *shape, dtype=torch.int64):
    return lambda: torch.randint(low, high, shape, dtype=dtype)


def unique_indices(size, *shape):
    """Indices below `size` that do not repeat along the last axis."""
    return lambda: torch.rand(*shape[:-1], size).argsort(-1)[..., : shape[-1]].contiguous()


def mask(*shape):
    return lambda: torch.rand(shape) < 0.5


def visible(*shape):
    """A mask that leaves no row empty."""
    return lambda: (torch.rand(shape) < 0.6) | (torch.arange(shape[-1]) == 0)


def given(values):
    return lambda: torch.tensor(values)

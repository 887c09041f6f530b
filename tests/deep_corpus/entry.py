"""How one block, written once, becomes a deep spec with its right and faulty kernels."""

import functools
import importlib.util
import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

F32 = jnp.float32


class Variant(NamedTuple):
    """How one block is computed. The default is the spec."""

    fault: str = ""
    reordered: bool = False


class Weight(NamedTuple):
    shape: tuple
    std: float = 0.1
    mean: float = 0.0


def gain(width):
    return Weight((width,), mean=1.0)


def matrix(*shape):
    """Scaled by its fan in, which is every axis but the last."""
    return Weight(shape, np.prod(shape[:-1]) ** -0.5)


@dataclass(frozen=True)
class Built:
    spec: Callable
    inputs: tuple
    right: dict[str, Callable]
    faulty: Callable[[int], dict[str, Callable]]


@dataclass(frozen=True)
class Model:
    name: str
    shape: tuple
    weights: dict[str, Weight]
    weights_arrive: Literal["closed over", "as arrays", "as shapes"]
    block: Callable  # (x, weights, variant, *extras) -> x
    faults: tuple[str, ...]
    torch_block: Callable | None = None  # (x, weights, *extras) -> x
    extras: tuple = ()  # inputs after x, such as a mask
    head: Callable = lambda x, *extras: x
    scanned: bool = False

    def sample_weights(self, blocks, dtype):
        """Sensibly scaled weights: a dict for each block, or one dict of stacks under scan."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        layers = [
            {name: rng.normal(w.mean, w.std, w.shape) for name, w in self.weights.items()}
            for _ in range(blocks)
        ]
        if self.scanned:
            layers = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf.astype(dtype)), layers)

    def build(self, blocks, dtype):
        weights = self.sample_weights(blocks, dtype)
        inputs = (jax.ShapeDtypeStruct(self.shape, dtype), *self.extras)
        if self.weights_arrive == "as arrays":
            inputs = (weights, *inputs)
        elif self.weights_arrive == "as shapes":
            inputs = (jax.eval_shape(lambda: weights), *inputs)

        def bind(function):
            if self.weights_arrive == "closed over":
                return lambda *arguments: function(weights, *arguments)
            return function

        plain = self._forward([Variant()] * blocks)
        spec = bind(plain)
        right = {
            "eager": spec,
            "jitted": jax.jit(spec),
            "wider inside": bind(_wider(plain)),
            "reordered": bind(self._forward([Variant(reordered=True)] * blocks)),
        }
        if self.torch_block and importlib.util.find_spec("torch"):
            right["torch"] = bind(_torch_port(self.torch_block))
            right["torch"].arrays = "torch"

        def faulty(index):
            kernels = {}
            for number, fault in enumerate(self.faults):
                variants = [Variant()] * blocks
                variants[index] = Variant(fault)
                kernel = bind(self._forward(variants))
                # XLA rounds less often under jit, so a fault is jitted in every other block.
                kernels[fault] = jax.jit(kernel) if (number + index) % 2 else kernel
            return kernels

        return Built(spec, inputs, right, faulty)

    def _forward(self, variants):
        def unrolled(weights, x, *extras):
            for layer, variant in zip(weights, variants, strict=True):
                x = self.block(x, layer, variant, *extras)
            return self.head(x, *extras)

        def scanned(weights, x):
            # One scan for each run of like blocks, which for the spec is a single scan.
            stop = 0
            for variant, run in itertools.groupby(variants):
                start, stop = stop, stop + len(list(run))
                stacks = {name: stack[start:stop] for name, stack in weights.items()}
                x, _ = jax.lax.scan(_scan_step(self.block, variant), x, stacks)
            return self.head(x)

        return scanned if self.scanned else unrolled


@functools.cache  # A fresh function would make an eager scan compile on every call.
def _scan_step(block, variant):
    return lambda x, layer: (block(x, layer, variant), None)


def _wider(function):
    def widened(leaf):
        return leaf.astype(F32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def kernel(weights, x, *extras):
        result = function(*jax.tree.map(widened, (weights, x)), *extras)
        # A loss is float32 in the spec too.
        return result.astype(x.dtype) if result.ndim else result

    return kernel


def _torch_port(block):
    import torch

    def kernel(weights, x, *extras):
        def tensor(leaf):
            if torch.is_tensor(leaf):
                return leaf
            return torch.from_numpy(np.array(leaf, np.float32)).to(x)

        for layer in jax.tree.map(tensor, weights):
            x = block(x, layer, *extras)
        return x

    return kernel

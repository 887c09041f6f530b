"""Faulty and right kernels that score jaxval.

The labels are model-labelled: a language model wrote each kernel and called it faulty or right
under the verdict rule, without sight of the case generator or the bounds. When jaxval disagrees
with a label, either may be wrong.

A faulty kernel has one fault, whose `kind` is attributes, padding, tiles, precision, range, special
or requantization. Each family's module holds one right implementation; the other kernels replace a
step of it. Importing this package imports neither JAX nor PyTorch.
"""

from . import conv3d, in_jax, in_torch, pool2d, reduce_mean, space_to_batch, unary  # noqa: F401
from .entry import FAULTY, RIGHT, Entry

__all__ = ["FAULTY", "RIGHT", "Entry"]

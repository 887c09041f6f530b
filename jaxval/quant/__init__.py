"""Quantization in JAX: affine codes, fake quantization and fixed-point requantization."""

from jaxval.quant import pytree as _pytree  # noqa: F401
from jaxval.quant.affine import dequantize, quantize
from jaxval.quant.fake import fake_quant, quantized
from jaxval.quant.fixed_point import requantize, split_multiplier
from jaxval.quant.rounding import POLICIES, round_to_integer

__all__ = [
    "POLICIES",
    "dequantize",
    "fake_quant",
    "quantize",
    "quantized",
    "requantize",
    "round_to_integer",
    "split_multiplier",
]

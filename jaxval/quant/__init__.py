"""Quantization in JAX: affine codes, blocks, fake quantization and fixed-point requantization."""

from jaxval.core.quantized import register_with_jax
from jaxval.quant.affine import POLICIES, dequantize, quantize, round_to_integer
from jaxval.quant.blocks import fake_quant_blocks, fit_groups, quantize_blocks
from jaxval.quant.dynamic import dynamic_quantize
from jaxval.quant.fake import fake_quant, quantized
from jaxval.quant.fixed_point import requantize, split_multiplier

__all__ = [
    "POLICIES",
    "dequantize",
    "dynamic_quantize",
    "fake_quant",
    "fake_quant_blocks",
    "fit_groups",
    "quantize",
    "quantize_blocks",
    "quantized",
    "requantize",
    "round_to_integer",
    "split_multiplier",
]

# A QuantInfo that was made before JAX was loaded has not done this.
register_with_jax()

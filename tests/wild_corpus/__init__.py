"""Deep specs in the styles of different authors, each with right and faulty kernels.

The labels are model-labelled: a language model wrote the kernels and called them right or faulty
without sight of the judge.

`model.build(blocks, dtype)` takes 1 to 8 blocks and float32 or bfloat16. A fault sits in one block
only; one whose name starts with "backward:" changes the gradients and leaves the output alone.
"""

from . import (
    bottleneck_resnet,
    conformer_convolution,
    gemma_decoder,
    linen_vit,
    nnx_unet,
    plain_residual_stack,
    scanned_parallel_decoder,
    t5_decoder,
)
from .protocol import Built, Model

__all__ = ["MODELS", "Built", "Model"]

MODELS = [
    Model("linen_vit", linen_vit.build),
    Model("t5_decoder", t5_decoder.build),
    Model("gemma_decoder", gemma_decoder.build),
    Model("scanned_parallel_decoder", scanned_parallel_decoder.build),
    Model("bottleneck_resnet", bottleneck_resnet.build),
    Model("nnx_unet", nnx_unet.build),
    Model("conformer_convolution", conformer_convolution.build),
    Model("plain_residual_stack", plain_residual_stack.build),
]

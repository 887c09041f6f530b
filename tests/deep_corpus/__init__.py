"""Deep specs, each with right kernels and with kernels that have one fault in one block.

The labels are model-labelled: a language model wrote the kernels and called them right or faulty,
without seeing the judge that they score. A fault named "backward:" changes only the gradients.
"""

from .convolutions import CONVNEXT, MOBILENET, RESNET, WAVENET
from .entry import Built, Model
from .transformers import BERT, GPT2, LLAMA, WINDOWED

__all__ = ["MODELS", "Built", "Model"]

MODELS = [GPT2, BERT, LLAMA, WINDOWED, RESNET, WAVENET, CONVNEXT, MOBILENET]

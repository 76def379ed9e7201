"""GGUF and safetensors in, one named set of tensors out."""

from pintpot.core.tensor import Tensor
from pintpot.formats.checkpoint import Checkpoint, Vocabulary
from pintpot.formats.quants import dequantize

__all__ = ["Checkpoint", "Tensor", "Vocabulary", "dequantize"]

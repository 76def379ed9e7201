"""GGUF and safetensors in, one named set of tensors out."""

from pintpot.formats.checkpoint import Checkpoint, Tensor, Vocabulary
from pintpot.formats.locate import open_checkpoint, resolve_model
from pintpot.formats.quants import dequantize

__all__ = ["Checkpoint", "Tensor", "Vocabulary", "dequantize", "open_checkpoint", "resolve_model"]

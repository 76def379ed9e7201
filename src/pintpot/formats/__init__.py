"""GGUF and safetensors in, one named set of tensors out."""

from pintpot.formats.quants import dequantize

__all__ = ["dequantize"]

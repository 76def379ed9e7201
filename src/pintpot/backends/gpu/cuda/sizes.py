"""Sizes that the kernels and their callers both need. The kernels describe each layout."""

from pintpot.core.kv_codecs import CODECS, codec_for
from pintpot.core.ops import Attention
from pintpot.core.step import PAGE_TOKENS, Capacity

GROUP_WORDS = 32 + 8 + 1 + 1
"""What a matvec operand has for each 32 values: floats, codes, a scale and a sum."""


def operand_groups(width: int) -> int:
    return -(-width // 256) * 8


def operand_stride(width: int) -> int:
    """Words between the rows of a matvec operand."""
    return GROUP_WORDS * operand_groups(width)


def head_bytes(codec: str, size: int) -> int:
    """One head's keys, or its values, in one page."""
    return PAGE_TOKENS * CODECS[codec].head_bytes(size)


def page_bytes(layer: Attention, capacity: Capacity) -> int:
    """Of this layer's part of a page."""
    codecs, size = (capacity.key_codec, capacity.value_codec), layer.head_size
    each = sum(codec_for(codec, size).head_bytes(size) for codec in codecs)
    return layer.kv_heads * PAGE_TOKENS * each

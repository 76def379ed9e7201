"""The sizes of what kernels and their callers must both lay out. The kernels draw each layout."""

from pintpot.core.kv_codecs import CODECS, codec_for
from pintpot.core.ops import Attention, DeltaNet
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Capacity

GROUP_WORDS = 32 + 8 + 1 + 1
"""What a matvec operand has for each 32 values: floats, codes, a scale and a sum."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def blocks_of(count: int, block: int) -> int:
    return -(-count // block)


def operand_groups(width: int) -> int:
    return -(-width // 256) * 8


def operand_stride(width: int) -> int:
    """Words between the rows of a matvec operand."""
    return GROUP_WORDS * operand_groups(width)


def head_bytes(codec: str, size: int) -> int:
    """One head's keys, or its values, in one page."""
    return PAGE_TOKENS * CODECS[codec].head_bytes(size)


def page_bytes(layer: Attention, capacity: Capacity) -> int:
    codecs, size = (capacity.key_codec, capacity.value_codec), layer.head_size
    each = sum(codec_for(codec, size).head_bytes(size) for codec in codecs)
    return layer.kv_heads * PAGE_TOKENS * each


def ring_length(layer: DeltaNet) -> int:
    return len(layer.convolution) - 1 + SHORT_SPAN


def slot_bytes(layer: DeltaNet) -> int:
    size = layer.head_size
    head = size * size + SHORT_SPAN * (2 * size + 32)
    return 4 * (layer.value_heads * head + ring_length(layer) * int(layer.convolution.shape[1]))


def row_stride(width: int) -> int:
    """Between rows of a product's results."""
    return blocks_of(width, 32) * 32

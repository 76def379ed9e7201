"""One head's keys or values in one page.

floats   [64 tokens][size]
8 bits   [64 tokens][size] int8, then [64 tokens][groups] scales
fewer    [64 tokens][size] of each code's low 4 or 2 bits; likewise its top bit, if it has 5 or 3;
         then the scales

A word of 4-bit fields holds eight values: in order for a turbo codec, as `permute` picks them, and
otherwise as 0 4 1 5 2 6 3 7, so that a mask leaves four bytes in order. A word of narrower fields
holds several such eights, each shifted up by one field more.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda import sizes
from pintpot.backends.gpu.cuda.kernels.constants import PAGE_TOKENS
from pintpot.backends.gpu.cuda.kernels.kv_quant import (
    TURBO_UNIT,
    level,
    to_bfloat_bits,
    to_block,
    to_fp8_bits,
    to_turbo,
)
from pintpot.backends.gpu.cuda.kernels.operands import to_half
from pintpot.backends.gpu.cuda.kernels.ptx import opaque, permute, widen
from pintpot.core.kv_codecs import CODECS

head_bytes = triton.constexpr_function(sizes.head_bytes)


@triton.constexpr_function
def is_rotated(codec: str) -> bool:
    return CODECS[codec].rotated


@triton.constexpr_function
def _family(codec: str) -> str:
    return CODECS[codec].family


@triton.constexpr_function
def _bits(codec: str) -> int:
    return CODECS[codec].bits


@triton.constexpr_function
def _group(codec: str, size: int) -> int:
    return CODECS[codec].group(size)


@triton.jit
def _write_fields(
    array: tensor, token: tensor, fields: tensor, wanted: tensor, BITS: constexpr, TURBO: constexpr
) -> None:
    EACH: constexpr = 32 // BITS
    WORDS: constexpr = fields.shape[1] // EACH
    at = tl.arange(0, EACH)[None, None, :]
    nibble = at % 8 if TURBO else at % 4 * 2 + at % 8 // 4
    fields = tl.reshape(fields & ((1 << BITS) - 1), (fields.shape[0], WORDS, EACH))
    words = tl.sum(fields << (4 * nibble + at // 8 * BITS), 2)
    to = array.to(tl.pointer_type(tl.int32)) + (token * WORDS + tl.arange(0, WORDS)[None, :])
    tl.store(to, words, wanted)


@triton.jit
def _write_integers(
    head: tensor, token: tensor, values: tensor, wanted: tensor, CODEC: constexpr
) -> None:
    N: constexpr = values.shape[0]
    SIZE: constexpr = values.shape[1]
    BITS: constexpr = _bits(CODEC)
    TURBO: constexpr = _family(CODEC) == "turbo"
    GROUP: constexpr = _group(CODEC, SIZE)
    groups = tl.reshape(values, (N * SIZE // GROUP, GROUP))
    if TURBO:
        codes, scale = to_turbo(groups, BITS)
    else:
        codes, scale = to_block(groups, BITS)
    codes, scale = tl.reshape(codes, (N, SIZE)), tl.reshape(scale, (N, SIZE // GROUP))
    if BITS == 8:
        at = token * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(head.to(tl.pointer_type(tl.int8)) + at, codes.to(tl.int8), wanted)
    else:
        LOW: constexpr = BITS // 2 * 2
        _write_fields(head, token, codes, wanted, LOW, TURBO)
        if BITS != LOW:
            top = head + PAGE_TOKENS * SIZE * LOW // 8
            _write_fields(top, token, codes >> LOW, wanted, 1, TURBO)
    scales = head + PAGE_TOKENS * SIZE * BITS // 8
    group = token * (SIZE // GROUP) + tl.arange(0, SIZE // GROUP)[None, :]
    if GROUP == 64:
        coarse = (scale.to(tl.int16, bitcast=True) >> 7).to(tl.uint8)
        tl.store(scales.to(tl.pointer_type(tl.uint8)) + group, coarse, wanted)
    else:
        tl.store(scales.to(tl.pointer_type(tl.float16)) + group, scale, wanted)


@triton.jit
def write(head: tensor, token: tensor, values: tensor, wanted: tensor, CODEC: constexpr) -> None:
    """`values` is [n, size], already rotated if the codec is; the others are [n, 1]."""
    SIZE: constexpr = values.shape[1]
    at = token * SIZE + tl.arange(0, SIZE)[None, :]
    if CODEC == "f16":
        tl.store(head.to(tl.pointer_type(tl.float16)) + at, to_half(values), wanted)
    elif CODEC == "bf16":
        bits = to_bfloat_bits(values).to(tl.int16)
        tl.store(head.to(tl.pointer_type(tl.int16)) + at, bits, wanted)
    elif CODEC == "fp8":
        tl.store(head.to(tl.pointer_type(tl.int8)) + at, to_fp8_bits(values).to(tl.int8), wanted)
    else:
        _write_integers(head, token, values, wanted, CODEC)


@triton.jit
def _read_words(array: tensor, block: tensor, BITS: constexpr) -> tensor:
    """[blocks, BITS]: the fields of blocks of 32 values."""
    at = BITS * block + tl.arange(0, BITS)[None, :]
    return tl.load(array.to(tl.pointer_type(tl.int32)) + at)


@triton.jit
def _read_nibbles(array: tensor, block: tensor, BITS: constexpr) -> tensor:
    """[blocks, 4]: each field in a nibble of its own."""
    words = _read_words(array, block, BITS)
    if BITS == 2:
        words = tl.reshape(tl.join(words, words >> 2), (block.shape[0], 4)) & 0x33333333
    elif BITS == 1:
        words = (words >> tl.arange(0, 4)[None, :]) & 0x11111111
    return words


@triton.jit
def _four_levels(like: tensor, BITS: constexpr, FIRST: constexpr) -> tensor:
    word = tl.zeros_like(like) + (level(BITS, FIRST + 3) << 24)
    for byte in tl.static_range(3):
        word += (level(BITS, FIRST + byte) & 255) << (8 * byte)
    return word


@triton.jit
def _look_up(codes: tensor, BITS: constexpr, ARCH: constexpr) -> tensor:
    """The levels of the low four nibbles, as bytes."""
    picks = codes & 0x7777
    out = permute(_four_levels(codes, BITS, 0), _four_levels(codes, BITS, 4), picks, ARCH)
    if BITS == 4:
        high = permute(_four_levels(codes, BITS, 8), _four_levels(codes, BITS, 12), picks, ARCH)
        out = permute(out, high, 0x3210 | ((codes & 0x8888) >> 1), ARCH)
    return out


@triton.jit
def _read_integers(
    head: tensor, block: tensor, SIZE: constexpr, CODEC: constexpr, ARCH: constexpr
) -> tensor:
    BITS: constexpr = _bits(CODEC)
    TURBO: constexpr = _family(CODEC) == "turbo"
    GROUP: constexpr = _group(CODEC, SIZE)
    scales, group = head + PAGE_TOKENS * SIZE * BITS // 8, block // (GROUP // 32)
    if GROUP == 64:
        coarse = tl.load(scales.to(tl.pointer_type(tl.uint8)) + group)
        scale = (coarse.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    else:
        scale = tl.load(scales.to(tl.pointer_type(tl.float16)) + group)
    if TURBO:
        scale = (scale.to(tl.float32) * TURBO_UNIT).to(tl.float16)
    offset = tl.zeros_like(scale)
    if BITS == 8:
        words = _read_words(head, block, 8)
    else:
        LOW: constexpr = BITS // 2 * 2
        codes = _read_nibbles(head, block, LOW)
        if BITS != LOW:
            top = _read_nibbles(head + PAGE_TOKENS * SIZE * LOW // 8, block, 1)
        if TURBO:
            if BITS != LOW:
                codes |= top << LOW
            early, late = _look_up(codes, BITS, ARCH), _look_up(codes >> 16, BITS, ARCH)
        else:
            early, late = codes & 0x0F0F0F0F, (codes >> 4) & 0x0F0F0F0F
            if BITS != LOW:
                early, late = early | ((top << 4) & 0x10101010), late | (top & 0x10101010)
            offset = (scale.to(tl.float32) * -(1 << (BITS - 1))).to(tl.float16)
        words = tl.reshape(tl.join(early, late), (block.shape[0], 8))
    return widen(words, scale, offset, ARCH)


@triton.jit
def read(
    head: tensor,
    first: tensor,
    TOKENS: constexpr,
    SIZE: constexpr,
    CODEC: constexpr,
    TRANSPOSED: constexpr,
    ARCH: constexpr,
) -> tensor:
    """[TOKENS, SIZE] float16. Pages hold only finite values, so stale ones need no mask here."""
    at = (first + tl.arange(0, TOKENS)[:, None]) * SIZE + tl.arange(0, SIZE)[None, :]
    if CODEC == "f16":
        out = tl.load(head.to(tl.pointer_type(tl.float16)) + at)
    elif CODEC == "bf16":
        bits = tl.load(head.to(tl.pointer_type(tl.int16)) + at).to(tl.int32)
        out = (bits << 16).to(tl.float32, bitcast=True).to(tl.float16)
    elif CODEC == "fp8":
        # Moved to a half's places, the bits give 1/256 of the value.
        bits = (tl.load(head.to(tl.pointer_type(tl.int8)) + at).to(tl.int16) << 7) & -0x4001
        out = bits.to(tl.float16, bitcast=True) * 256
    else:
        block = first * (SIZE // 32) + tl.arange(0, TOKENS * SIZE // 32)[:, None]
        out = tl.reshape(_read_integers(head, block, SIZE, CODEC, ARCH), (TOKENS, SIZE))
    if TRANSPOSED:
        out = tl.trans(out)
    return out if CODEC == "f16" else opaque(out, ARCH)

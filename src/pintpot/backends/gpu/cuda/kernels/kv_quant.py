"""Rotates and rounds keys and values as `reference/codecs.py` does, within float16's range.

The integer codecs take [groups, values], and give int32 codes and a float16 scale for each group.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.operands import quantise, to_half
from pintpot.core import kv_codecs

LARGEST = constexpr(kv_codecs.LARGEST_ROTATION)
_SIGNS = tuple(kv_codecs.SIGNS >> at & 0xFFFF for at in range(0, kv_codecs.LARGEST_ROTATION, 16))
TURBO_UNIT = constexpr(kv_codecs.TURBO_UNIT)
_TABLES = {
    codec.bits: (*(-level for level in codec.levels[::-1]), *codec.levels)
    for codec in kv_codecs.CODECS.values()
    if codec.levels
}
_REACHES = {codec.bits: codec.reach for codec in kv_codecs.CODECS.values() if codec.levels}


@triton.constexpr_function
def level(bits: int, code: int) -> int:
    return _TABLES[bits][code % len(_TABLES[bits])]


@triton.constexpr_function
def _reach(bits: int) -> float:
    return _REACHES[bits]


@triton.jit
def _within(values: tensor, limit: tensor) -> tensor:
    return tl.minimum(tl.maximum(values, -limit), limit)


@triton.jit
def _over(values: tensor, scale: tensor) -> tensor:
    usable = tl.abs(scale) > 1e-30
    return values * tl.where(usable, 1.0 / tl.where(usable, scale, 1.0), 0.0)


@triton.jit
def _shift_to_nearest(values: tensor, SHIFT: constexpr) -> tensor:
    bits = values.to(tl.int32, bitcast=True)
    return (bits + ((1 << (SHIFT - 1)) - 1) + ((bits >> SHIFT) & 1)) >> SHIFT


@triton.jit
def to_bfloat_bits(values: tensor) -> tensor:
    return _shift_to_nearest(_within(values, 65280.0), 16)


@triton.jit
def to_fp8_bits(values: tensor) -> tensor:
    """Triton's own conversion needs sm_89."""
    size = tl.minimum(tl.abs(values), 448.0)
    subnormal = tl.floor(size * 512.0 + 0.5).to(tl.int32)
    bits = tl.where(size < 2**-6, subnormal, _shift_to_nearest(size, 20) - 120 * 8)
    return tl.where(values < 0, bits | 128, bits)


@triton.jit
def to_block(groups: tensor, BITS: constexpr) -> tuple[tensor, tensor]:
    """Codes of under 8 bits count up from the lowest level."""
    if BITS == 8:
        codes, scale = quantise(groups)
    else:
        BIAS: constexpr = 1 << (BITS - 1)
        most, least = tl.max(groups, 1, keep_dims=True), tl.min(groups, 1, keep_dims=True)
        scale = tl.where(most > -least, most, least) * (-1.0 / BIAS)
        codes = tl.minimum(tl.floor(_over(groups, scale) + (BIAS + 0.5)), 2.0 * BIAS - 1)
    largest = 65504.0 / (128 if BITS == 8 else 1 << BITS)
    return codes.to(tl.int32), _within(scale, largest).to(tl.float16)


@triton.jit
def _coarse(half: tensor, ROUNDING: constexpr) -> tensor:
    bits = half.to(tl.int16, bitcast=True).to(tl.int32)
    return (tl.minimum((bits + ROUNDING) >> 7, 0xF7) << 7).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _nearest(ratios: tensor, BITS: constexpr) -> tuple[tensor, tensor]:
    codes = tl.zeros(ratios.shape, tl.int32)
    levels = tl.full(ratios.shape, level(BITS, 0), tl.int32)
    for code in tl.static_range(1, 1 << BITS):
        reached = ratios >= (level(BITS, code - 1) + level(BITS, code)) / 2
        codes, levels = tl.where(reached, code, codes), tl.where(reached, level(BITS, code), levels)
    return codes, levels


@triton.jit
def to_turbo(groups: tensor, BITS: constexpr) -> tuple[tensor, tensor]:
    GROUP: constexpr = groups.shape[1]
    if BITS == 8:
        scale = tl.max(tl.abs(groups), 1, keep_dims=True) * (1.0 / 127)
        kept = to_half(scale / TURBO_UNIT)
        if GROUP == 64:
            kept = _coarse(kept, 127)
            scale = tl.maximum(scale, kept.to(tl.float32) * TURBO_UNIT)
        codes = tl.floor(_over(groups, scale) + 0.5).to(tl.int32)
    else:
        squares = tl.sum(groups * groups, 1, keep_dims=True)
        spacing = tl.sqrt(squares * (1.0 / GROUP)) * (_reach(BITS) / 127)
        codes, levels = _nearest(_over(groups, spacing), BITS)
        scale = tl.sqrt(squares / tl.sum(levels * levels, 1, keep_dims=True).to(tl.float32))
        kept = to_half(scale / TURBO_UNIT)
        if GROUP == 64:
            kept = _coarse(kept, 64)
            spacing = _over(spacing, scale) * (kept.to(tl.float32) * TURBO_UNIT)
            codes, levels = _nearest(_over(groups, spacing), BITS)
    return codes, kept


@triton.constexpr_function
def _sixteen_signs(index: int) -> int:
    return _SIGNS[index]


@triton.jit
def _signed(parts: tensor) -> tensor:
    """Also makes up for the Hadamard matrix, whose entries here are 1 and -1."""
    SIZE: constexpr = parts.shape[1]
    at = tl.arange(0, SIZE)[None, :]
    bits = tl.zeros_like(at)
    for index in tl.static_range(SIZE // 16):
        bits = tl.where(at // 16 == index, _sixteen_signs(index), bits)
    return parts * tl.where(((bits >> (at % 16)) & 1) != 0, -(SIZE**-0.5), SIZE**-0.5)


@triton.jit
def _hadamard(parts: tensor) -> tensor:
    """Each round puts the sums of neighbours in the first half, and their differences after."""
    N: constexpr = parts.shape[0]
    SIZE: constexpr = parts.shape[1]
    for done in tl.static_range(8):
        if (1 << done) < SIZE:
            a, b = tl.split(tl.reshape(parts, (N, SIZE // 2, 2)))
            parts = tl.reshape(tl.permute(tl.join(a + b, a - b), (0, 2, 1)), (N, SIZE))
    return parts


@triton.jit
def rotate(heads: tensor, SIZE: constexpr, BACK: constexpr) -> tensor:
    """Signs, then a Hadamard matrix. `heads` is whole heads of SIZE, in any two-axis shape."""
    PART: constexpr = SIZE if SIZE < LARGEST else LARGEST
    parts = tl.reshape(heads, (heads.shape[0] * heads.shape[1] // PART, PART))
    parts = _signed(_hadamard(parts)) if BACK else _hadamard(_signed(parts))
    return tl.reshape(parts, heads.shape)

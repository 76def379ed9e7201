"""Products with many tokens: each tile of weights is unpacked to float16 for the tensor cores."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.kernels.operands import to_half
from pintpot.backends.gpu.kernels.ptx import widen
from pintpot.backends.gpu.kernels.unpack import (
    Halves,
    fetch,
    float_type,
    has_offset,
    is_float,
    tile_bytes,
    unpack,
)

LIFT = constexpr(64.0)
"""Weights are this much larger in float16, to keep small scales out of the subnormals."""


@triton.jit
def _lifted(halves: Halves) -> tensor:
    return tl.join((halves[0] * LIFT).to(tl.float16), (halves[1] * LIFT).to(tl.float16))


@triton.jit
def _unpacked(
    tile: tensor, spot: tensor, books: tensor, TYPE: constexpr, ARCH: constexpr
) -> tensor:
    """[rows, 128]: one quad of each row."""
    words, meta, head = fetch(tile, spot, TYPE)
    codes, scales, offsets = unpack(words, meta, head, books, TYPE, ARCH)
    even = tl.join(tl.join(codes[0], codes[4]), tl.join(codes[2], codes[6]))
    odd = tl.join(tl.join(codes[1], codes[5]), tl.join(codes[3], codes[7]))
    scale = _lifted(scales)[:, :, :, None, None]
    offset = _lifted(offsets)[:, :, :, None, None] if has_offset(TYPE) else tl.zeros_like(scale)
    return tl.reshape(widen(tl.join(even, odd), scale, offset, ARCH), (spot.shape[0], 128))


@triton.jit
def _multiply(
    weights: tensor,
    books: tensor,
    x: tensor,
    present: tensor,
    place: tensor,
    row: tensor,
    height: tensor,
    width: tensor,
    TYPE: constexpr,
    ARCH: constexpr,
) -> tensor:
    """[tokens, rows]. `x` points at each token's row, and `place` picks a matrix of a stack."""
    total = tl.zeros((x.shape[0], row.shape[0]), tl.float32)
    row = tl.minimum(row, height - 1)
    if is_float(TYPE):
        floats = weights.to(tl.pointer_type(float_type(TYPE)))
        floats += (place * height + row).to(tl.int64)[:, None] * width
        for first in range(0, width, 32):
            column = first + tl.arange(0, 32)[None, :]
            tile = (tl.load(floats + column).to(tl.float32) * LIFT).to(tl.float16)
            total = tl.dot(tl.load(x + column, present, 0.0), tl.trans(tile), total)
    else:
        block = place * tl.cdiv(height, 8) + (row >> 3)
        tiles = weights + block.to(tl.int64) * (tl.cdiv(width, 256) * tile_bytes(TYPE))
        for step in range(tl.cdiv(width, 128)):
            column = step * 128 + tl.arange(0, 128)[None, :]
            values = tl.load(x + column, present & (column < width), 0.0)
            spot = (step & 1) * 8 + (row & 7)
            tile = _unpacked(tiles + (step >> 1) * tile_bytes(TYPE), spot, books, TYPE, ARCH)
            total = tl.dot(values, tl.trans(tile), total)
    return total * (1.0 / LIFT)


@triton.jit
def gemm(
    weights: tensor,
    books: tensor,
    x: tensor,
    out: tensor,
    count: tensor,
    height: tensor,
    width: tensor,
    stride: tensor,
    add: tensor,
    TYPE: constexpr,
    TOKENS: constexpr,
    ROWS: constexpr,
    ARCH: constexpr,
) -> None:
    """Grid: token blocks, then row blocks, so that programs which run together share weights."""
    tokens = tl.load(count)
    if tl.program_id(0) * TOKENS < tokens:
        token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        present = token < tokens
        total = _multiply(
            weights, books, x + token * width, present, 0, row, height, width, TYPE, ARCH
        )
        target = out + token.to(tl.int64) * stride + row[None, :]
        wanted = present & (row < height)[None, :]
        if add:
            total += tl.load(target, wanted)
        tl.store(target, total, wanted)


@triton.jit
def grouped_gemm(
    weights: tensor,
    books: tensor,
    x: tensor,
    out: tensor,
    places: tensor,
    counts: tensor,
    members: tensor,
    first_expert: tensor,
    experts: tensor,
    most_members: tensor,
    choices_per_row: tensor,
    height: tensor,
    width: tensor,
    stride: tensor,
    TYPE: constexpr,
    EXPERTS: constexpr,
    TOKENS: constexpr,
    ROWS: constexpr,
    ARCH: constexpr,
) -> None:
    """Each expert's matrix times its members, to float16. Grid: row blocks, blocks of members."""
    counts += first_expert
    members += first_expert * most_members
    each = tl.arange(0, EXPERTS)
    blocks = tl.cdiv(tl.load(counts + each, each < experts, 0), TOKENS)
    earlier = tl.cumsum(blocks, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    if expert < experts:
        block = tl.program_id(1) - tl.sum(tl.where(earlier, blocks, 0))
        member = block * TOKENS + tl.arange(0, TOKENS)[:, None]
        present = member < tl.load(counts + expert)
        choice = tl.load(members + expert * most_members + member, present, 0)
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        x += choice // choices_per_row * width
        place = tl.load(places + expert)
        total = _multiply(weights, books, x, present, place, row, height, width, TYPE, ARCH)
        target = out + choice.to(tl.int64) * stride + row[None, :]
        tl.store(target, to_half(total), present & (row < height)[None, :])

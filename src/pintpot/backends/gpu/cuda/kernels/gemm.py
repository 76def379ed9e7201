"""Products with many tokens: each tile of weights is unpacked to float16 for the tensor cores."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.operands import to_half
from pintpot.backends.gpu.cuda.kernels.ptx import opaque, widen
from pintpot.backends.gpu.cuda.kernels.unpack import (
    Halves,
    Words,
    fetch,
    float_type,
    has_offset,
    is_float,
    tile_bytes,
    unpack,
    widen_fp8,
)

PRESCALE = constexpr(64.0)
"""Weights are this much larger in float16, to keep small scales out of the subnormals."""


@triton.jit
def _prescaled(halves: "Halves", prescale: tensor) -> tensor:
    return tl.join((halves[0] * prescale).to(tl.float16), (halves[1] * prescale).to(tl.float16))


@triton.jit
def _fetch_step(
    tiles: tensor, row: tensor, step: tensor, TYPE: constexpr, ARCH: constexpr
) -> tuple["Words", tensor, tensor]:
    """A step is one quad of each row: 128 columns."""
    return fetch(tiles + (step >> 1) * tile_bytes(TYPE), (step & 1) * 8 + (row & 7), TYPE, ARCH)


@triton.jit
def _as_halves(
    words: "Words",
    meta: tensor,
    head: tensor,
    codebooks: tensor,
    prescale: tensor,
    TYPE: constexpr,
    ARCH: constexpr,
) -> tensor:
    codes, scales, offsets = unpack(words, meta, head, codebooks, TYPE, ARCH)
    even = tl.join(tl.join(codes[0], codes[4]), tl.join(codes[2], codes[6]))
    odd = tl.join(tl.join(codes[1], codes[5]), tl.join(codes[3], codes[7]))
    scale = _prescaled(scales, prescale)[:, :, :, None, None]
    offset = (
        _prescaled(offsets, prescale)[:, :, :, None, None]
        if has_offset(TYPE)
        else tl.zeros_like(scale)
    )
    return tl.reshape(widen(tl.join(even, odd), scale, offset, ARCH), (meta.shape[0], 128))


@triton.jit
def unpack_matrix(
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    out: tensor,
    height: tensor,
    width: tensor,
    TYPE: constexpr,
    BLOCK: constexpr,
    ROWS: constexpr,
    ARCH: constexpr,
) -> None:
    """To DEQUANTIZED rows, for so many tokens that unpacking once pays. Grid: steps, row blocks."""
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), height - 1)
    tiles = weights + (row >> 3) * (tl.cdiv(width, 256) * tile_bytes(TYPE))
    words, meta, head = _fetch_step(tiles, row, tl.program_id(0), TYPE, ARCH)
    column = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    prescale = PRESCALE * tl.load(scales) if BLOCK[0] else PRESCALE
    halves = _as_halves(words, meta, head, codebooks, prescale, TYPE, ARCH)
    tl.store(out + (row[:, None] * width + column), halves, column < width)


@triton.jit
def _multiply(
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    expert: tensor,
    row: tensor,
    height: tensor,
    width: tensor,
    TYPE: constexpr,
    BLOCK: constexpr,
    STEP: constexpr,
    ARCH: constexpr,
) -> tensor:
    """[tokens, rows]. `x` points at each token's row.

    `expert` picks the matrix's `scales`, each for a BLOCK of (rows, columns), or none if zeros.
    STEP divides the width. Floats take that many columns at once; other types always take 128.
    """
    total = tl.zeros((x.shape[0], row.shape[0]), tl.float32)
    row = tl.minimum(row, height - 1)
    if TYPE == "FP8":
        fours = weights.to(tl.pointer_type(tl.int32))
        fours += row.to(tl.int64)[:, None] * (width // 16 * 4)
        scales += (expert * tl.cdiv(height, BLOCK[0]) + row // BLOCK[0]) * tl.cdiv(width, BLOCK[1])
        for step in range(width // STEP):
            tile = widen_fp8(tl.load(fours + step * (STEP // 4) + tl.arange(0, STEP // 4)[None, :]))
            scale = (tl.load(scales + step // (BLOCK[1] // STEP)) * (256 * PRESCALE)).to(tl.float16)
            tile = tl.reshape(tile, (row.shape[0], STEP)) * scale[:, None]
            values = tl.load(x + step * STEP + tl.arange(0, STEP)[None, :])
            total = tl.dot(values, tl.trans(opaque(tile, ARCH)), total)
    elif TYPE == "DEQUANTIZED" or is_float(TYPE):
        floats = weights.to(
            tl.pointer_type(tl.float16 if TYPE == "DEQUANTIZED" else float_type(TYPE))
        )
        floats += row.to(tl.int64)[:, None] * width
        for first in range(0, width, STEP):
            column = first + tl.arange(0, STEP)[None, :]
            tile = tl.load(floats + column)
            if TYPE != "DEQUANTIZED":
                tile = (tile.to(tl.float32) * PRESCALE).to(tl.float16)
            total = tl.dot(tl.load(x + column), tl.trans(tile), total)
    else:
        tiles = weights + (row >> 3).to(tl.int64) * (tl.cdiv(width, 256) * tile_bytes(TYPE))
        steps = tl.cdiv(width, 128)
        prescale = PRESCALE * tl.load(scales + expert) if BLOCK[0] else PRESCALE
        words, meta, head = _fetch_step(tiles, row, 0, TYPE, ARCH)
        for step in range(steps):
            column = step * 128 + tl.arange(0, 128)[None, :]
            values = tl.load(x + column) if STEP == 128 else tl.load(x + column, column < width, 0)
            tile = _as_halves(words, meta, head, codebooks, prescale, TYPE, ARCH)
            # Into registers, a step ahead: Triton would leave the narrow fields' loads waiting.
            words, meta, head = _fetch_step(tiles, row, tl.minimum(step + 1, steps - 1), TYPE, ARCH)
            total = tl.dot(values, tl.trans(opaque(tile, ARCH)), total)
    return total * (1.0 / PRESCALE)


@triton.jit
def gemm(
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    biases: tensor,
    x: tensor,
    out: tensor,
    count: tensor,
    height: tensor,
    width: tensor,
    stride: tensor,
    TYPE: constexpr,
    BLOCK: constexpr,
    TOKENS: constexpr,
    ROWS: constexpr,
    STEP: constexpr,
    BIASED: constexpr,
    ADD: constexpr,
    ARCH: constexpr,
) -> None:
    """Grid: token blocks, then row blocks, so that programs which run together share weights."""
    tokens = tl.load(count)
    if tl.program_id(0) * TOKENS < tokens:
        token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        sources = x + tl.minimum(token, tokens - 1) * width
        total = _multiply(
            weights, codebooks, scales, sources, 0, row, height, width, TYPE, BLOCK, STEP, ARCH
        )
        # Half at a time: a whole tile's addresses and old values would spill.
        halves = tl.split(tl.permute(tl.reshape(total, (TOKENS, 2, ROWS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            column = tl.program_id(1) * ROWS + half * (ROWS // 2) + tl.arange(0, ROWS // 2)[None, :]
            target = out + token.to(tl.int64) * stride + column
            wanted = (token < tokens) & (column < height)
            values = halves[half] + tl.load(target, wanted) if ADD else halves[half]
            if BIASED:
                values += tl.load(biases + column, column < height)
            tl.store(target, values, wanted)


@triton.jit
def grouped_gemm(
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    out: tensor,
    places: tensor,
    counts: tensor,
    members: tensor,
    first_expert: tensor,
    experts: tensor,
    max_members: tensor,
    choices_per_row: tensor,
    height: tensor,
    width: tensor,
    stride: tensor,
    place_stride: tensor,
    TYPE: constexpr,
    BLOCK: constexpr,
    EXPERTS: constexpr,
    TOKENS: constexpr,
    ROWS: constexpr,
    STEP: constexpr,
    ARCH: constexpr,
) -> None:
    """Each expert's matrix times its members, to float16. Grid: row blocks, blocks of members."""
    counts += first_expert
    members += first_expert * max_members
    each = tl.arange(0, EXPERTS)
    blocks = tl.cdiv(tl.load(counts + each, each < experts, 0), TOKENS)
    earlier = tl.cumsum(blocks, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    if expert < experts:
        block = tl.program_id(1) - tl.sum(tl.where(earlier, blocks, 0))
        member = block * TOKENS + tl.arange(0, TOKENS)[:, None]
        present = member < tl.load(counts + expert)
        choice = tl.load(members + expert * max_members + member, present, 0)
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        sources = x + choice // choices_per_row * width
        weights += tl.load(places + expert).to(tl.int64) * place_stride
        total = _multiply(
            weights, codebooks, scales, sources, first_expert + expert, row, height, width,
            TYPE, BLOCK, STEP, ARCH,
        )  # fmt: skip
        target = out + choice.to(tl.int64) * stride + row[None, :]
        tl.store(target, to_half(total), present & (row < height)[None, :])

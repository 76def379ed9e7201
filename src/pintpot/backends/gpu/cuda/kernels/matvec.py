"""Products with one to eight tokens, which read each weight once and are bound by memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.fp8 import fp8_rows
from pintpot.backends.gpu.cuda.kernels.operands import groups_in, operand_stride
from pintpot.backends.gpu.cuda.kernels.ptx import await_previous, dp4a, let_next_start
from pintpot.backends.gpu.cuda.kernels.unpack import (
    EACH_BYTE,
    Halves,
    Words,
    fetch,
    float_type,
    has_offset,
    is_float,
    is_rotated,
    scales_halves,
    tile_bytes,
    unpack,
)


@triton.jit
def _dot(words: "Words", x: "Words", FIRST: constexpr, END: constexpr, ARCH: constexpr) -> tensor:
    total = tl.zeros(x[0].shape, tl.int32)
    for word in tl.static_range(FIRST, END):
        total = dp4a(words[word], x[word], total, ARCH)
    return total.to(tl.float32)


@triton.jit
def _group_products(
    codes: "Words",
    scales: "Halves",
    offsets: "Halves",
    groups: tensor,
    G: constexpr,
    TYPE: constexpr,
    ARCH: constexpr,
) -> tensor:
    """`groups` points at each group's first word of codes in an operand."""
    x = ()
    for word in tl.static_range(8):
        x += (tl.load(groups + word * G).to(tl.int32, bitcast=True),)
    if scales_halves(TYPE):
        total = scales[0] * _dot(codes, x, 0, 4, ARCH) + scales[1] * _dot(codes, x, 4, 8, ARCH)
        if has_offset(TYPE):
            ones = (tl.full(groups.shape, EACH_BYTE, tl.int32),) * 8
            total += offsets[0] * _dot(ones, x, 0, 4, ARCH) + offsets[1] * _dot(ones, x, 4, 8, ARCH)
        total *= tl.load(groups + 8 * G)
    else:
        total = scales[0] * _dot(codes, x, 0, 8, ARCH) * tl.load(groups + 8 * G)
        if has_offset(TYPE):
            total += offsets[0] * tl.load(groups + 9 * G)
    return total


@triton.jit
def _quantised_rows(
    weights: tensor,
    books: tensor,
    factors: tensor,
    x: tensor,
    places: tensor,
    experts: tensor,
    first_row: tensor,
    TYPE: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    TILES: constexpr,
    SCALED: constexpr,
    TOKENS: constexpr,
    STACKED: constexpr,
    ARCH: constexpr,
) -> "Words":
    G: constexpr = groups_in(WIDTH)
    ACROSS: constexpr = G // 8
    DOWN: constexpr = (HEIGHT + 7) // 8
    MATRICES: constexpr = triton.next_power_of_2(STACKED) if STACKED else 1
    quad = tl.arange(0, 2 * ROWS * MATRICES * TILES)
    spot, column = quad & 15, (quad >> 4) % TILES
    block = tl.minimum(first_row // 8 + quad // (16 * MATRICES * TILES), DOWN - 1)
    x += 32 * G
    if STACKED:
        matrix = quad // (16 * TILES) % MATRICES
        place = tl.load(places + matrix, matrix < STACKED, -1)
        block += tl.maximum(place, 0) * DOWN
        x += (tl.minimum(matrix, STACKED - 1) * operand_stride(WIDTH))[:, None]
    weights += block.to(tl.int64) * (ACROSS * tile_bytes(TYPE))

    totals = (tl.zeros(quad.shape, tl.float32),) * TOKENS
    for first in tl.static_range(0, ACROSS, TILES):
        tile = tl.minimum(first + column, ACROSS - 1) if first + TILES > ACROSS else first + column
        words, meta, head = fetch(weights + tile * tile_bytes(TYPE), spot, TYPE, ARCH)
        if first == 0:
            await_previous(ARCH)
        codes, scales, offsets = unpack(words, meta, head, books, TYPE, ARCH)
        group = (8 * tile + (spot >> 3) * 4)[:, None] + tl.arange(0, 4)[None, :]
        sums = ()
        for token in tl.static_range(TOKENS):
            groups = x + (token * operand_stride(WIDTH)) + group
            products = _group_products(codes, scales, offsets, groups, G, TYPE, ARCH)
            if (first + TILES) * 256 > WIDTH:
                inside = (group < WIDTH // 32) & (first + column < ACROSS)[:, None]
                products = tl.where(inside, products, 0.0)
            sums += (totals[token] + tl.sum(products, 1),)
        totals = sums

    if SCALED:
        factor = tl.load(factors + (tl.load(experts + matrix, place >= 0, 0) if STACKED else 0))
    rows = ()
    for token in tl.static_range(TOKENS):
        total = tl.where(place >= 0, totals[token], 0.0) if STACKED else totals[token]
        if SCALED:
            total *= factor
        by_row = tl.sum(tl.reshape(total, (ROWS // 8, 2 * MATRICES * TILES, 8)), 1)
        rows += (tl.reshape(by_row, (ROWS,)),)
    return rows


@triton.jit
def _float_rows(
    weights: tensor,
    x: tensor,
    places: tensor,
    first_row: tensor,
    TYPE: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    TILES: constexpr,
    TOKENS: constexpr,
    STACKED: constexpr,
    ARCH: constexpr,
) -> "Words":
    STRIDE: constexpr = operand_stride(WIDTH)
    weights = weights.to(tl.pointer_type(float_type(TYPE)))
    row = tl.minimum(first_row + tl.arange(0, ROWS), HEIGHT - 1)[:, None]
    totals = (tl.zeros((ROWS,), tl.float32),) * TOKENS
    for matrix in range(STACKED if STACKED else 1):
        place = tl.load(places + matrix) if STACKED else 0
        starts = weights + (tl.maximum(place, 0) * HEIGHT + row).to(tl.int64) * WIDTH
        for first in range(0, WIDTH, 256 * TILES):
            column = first + tl.arange(0, 256 * TILES)[None, :]
            wanted = (column < WIDTH) & (place >= 0)
            tile = tl.load(starts + column, wanted, 0.0)
            await_previous(ARCH)
            sums = ()
            for token in tl.static_range(TOKENS):
                values = tl.load(x + ((matrix + token) * STRIDE + column), wanted, 0.0)
                sums += (totals[token] + tl.sum(tile.to(tl.float32) * values, 1),)
            totals = sums
    return totals


@triton.jit
def rows_times(
    weights: tensor,
    books: tensor,
    scales: tensor,
    x: tensor,
    places: tensor,
    experts: tensor,
    first_row: tensor,
    PART: constexpr,
    TOKENS: constexpr,
    STACKED: constexpr,
    ARCH: constexpr,
) -> "Words":
    """For each of x's first TOKENS rows, its products with some rows of a matrix.

    PART is (type, height, width, rows to take, tiles across at once, then the rows and columns
    that share one of `scales`, or zeros). With STACKED, the result is instead one sum over that
    many matrices: number places[i] of a stack, with the scales of experts[i], times row i of x. A
    negative place adds nothing.
    """
    if PART[0] == "FP8":
        rows = fp8_rows(weights, scales, x, places, experts, first_row, PART, TOKENS, STACKED, ARCH)
    elif is_float(PART[0]):
        rows = _float_rows(
            weights, x, places, first_row,
            PART[0], PART[1], PART[2], PART[3], PART[4], TOKENS, STACKED, ARCH,
        )  # fmt: skip
    else:
        rows = _quantised_rows(
            weights, books, scales, x, places, experts, first_row,
            PART[0], PART[1], PART[2], PART[3], PART[4], PART[5], TOKENS, STACKED, ARCH,
        )  # fmt: skip
    return rows


@triton.jit
def store_rows(
    out: tensor,
    rows: "Words",
    first_row: tensor,
    PART: constexpr,
    STRIDE: constexpr,
    ADD: constexpr,
) -> None:
    row = first_row + tl.arange(0, PART[3])
    for token in tl.static_range(len(rows)):
        target, value = out + (token * STRIDE + row), rows[token]
        if ADD:
            value += tl.load(target, row < PART[1])
        tl.store(target, value, row < PART[1])


@triton.jit
def matvec(
    weights: tensor,
    books: tensor,
    scales: tensor,
    x: tensor,
    rotated: tensor,
    out: tensor,
    PARTS: constexpr,
    STARTS: constexpr,
    STRIDE: constexpr,
    TOKENS: constexpr,
    ADD: constexpr,
    ARCH: constexpr,
) -> None:
    """Several matrices at once. STARTS has (program, byte, column, scale) for each, and the end."""
    let_next_start(ARCH)
    program = tl.program_id(0)
    for part in tl.static_range(len(PARTS)):
        if (program >= STARTS[part][0]) & (program < STARTS[part + 1][0]):
            first_row = (program - STARTS[part][0]) * PARTS[part][3]
            matrix = weights + STARTS[part][1]
            source = rotated if is_rotated(PARTS[part][0]) else x
            rows = rows_times(
                matrix, books, scales + STARTS[part][3], source, books, books, first_row,
                PARTS[part], TOKENS, 0, ARCH,
            )  # fmt: skip
            store_rows(out + STARTS[part][2], rows, first_row, PARTS[part], STRIDE, ADD)

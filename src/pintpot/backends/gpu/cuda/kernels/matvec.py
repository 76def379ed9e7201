"""Products with one to eight tokens, which read each weight once and are bound by memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.operands import groups_in, operand_stride
from pintpot.backends.gpu.cuda.kernels.ptx import dp4a, gather_word, gdc_launch_dependents, gdc_wait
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
    widen_fp8,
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
    codebooks: tensor,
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
    PLACE_BYTES: constexpr,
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
        weights += tl.maximum(place, 0).to(tl.int64) * PLACE_BYTES
        x += (tl.minimum(matrix, STACKED - 1) * operand_stride(WIDTH))[:, None]
    weights += block.to(tl.int64) * (ACROSS * tile_bytes(TYPE))

    totals = (tl.zeros(quad.shape, tl.float32),) * TOKENS
    for first in tl.static_range(0, ACROSS, TILES):
        tile = tl.minimum(first + column, ACROSS - 1) if first + TILES > ACROSS else first + column
        words, meta, head = fetch(weights + tile * tile_bytes(TYPE), spot, TYPE, ARCH)
        if first == 0:
            gdc_wait(ARCH)
        codes, scales, offsets = unpack(words, meta, head, codebooks, TYPE, ARCH)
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
    PLACE_BYTES: constexpr,
    TOKENS: constexpr,
    STACKED: constexpr,
    ARCH: constexpr,
) -> "Words":
    STRIDE: constexpr = operand_stride(WIDTH)
    row = tl.minimum(first_row + tl.arange(0, ROWS), HEIGHT - 1)[:, None]
    totals = (tl.zeros((ROWS,), tl.float32),) * TOKENS
    for matrix in range(STACKED if STACKED else 1):
        place = tl.load(places + matrix) if STACKED else 0
        corner = weights + tl.maximum(place, 0).to(tl.int64) * PLACE_BYTES
        starts = corner.to(tl.pointer_type(float_type(TYPE))) + row.to(tl.int64) * WIDTH
        for first in range(0, WIDTH, 256 * TILES):
            column = first + tl.arange(0, 256 * TILES)[None, :]
            wanted = (column < WIDTH) & (place >= 0)
            tile = tl.load(starts + column, wanted, 0.0)
            gdc_wait(ARCH)
            sums = ()
            for token in tl.static_range(TOKENS):
                values = tl.load(x + ((matrix + token) * STRIDE + column), wanted, 0.0)
                sums += (totals[token] + tl.sum(tile.to(tl.float32) * values, 1),)
            totals = sums
    return totals


@triton.jit
def _each_word(words: tensor) -> "Words":
    """[runs, 4] words, as four times [runs, 4] floats."""
    even, odd = tl.split(tl.reshape(words, (words.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    apart, floats = (first, second, third, fourth), ()
    for word in tl.static_range(4):
        floats += (tl.reshape(widen_fp8(apart[word]), words.shape).to(tl.float32),)
    return floats


@triton.jit
def _fp8_rows(
    weights: tensor,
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
    """A thread takes runs of 16 weights, each under one of [matrices, down, across] scales.

    Every value is [runs, 4], so that all share one layout and nothing passes between threads.
    """
    HEIGHT: constexpr = PART[1]
    WIDTH: constexpr = PART[2]
    RUNS: constexpr = 16 * PART[4]
    STRIDE: constexpr = operand_stride(WIDTH)
    DOWN: constexpr = (HEIGHT + PART[5] - 1) // PART[5]
    ACROSS: constexpr = (WIDTH + PART[6] - 1) // PART[6]
    scales = scales.to(tl.pointer_type(tl.int32))
    four = tl.arange(0, 4)[None, :]
    index = tl.arange(0, PART[3] * RUNS)[:, None]
    row = tl.minimum(first_row + index // RUNS, HEIGHT - 1)
    totals = (tl.zeros((PART[3] * RUNS,), tl.float32),) * TOKENS
    for matrix in range(STACKED if STACKED else 1):
        place = tl.load(places + matrix) if STACKED else 0
        expert = tl.load(experts + matrix) if STACKED else 0
        corner = weights + tl.maximum(place, 0).to(tl.int64) * PART[7]
        starts = corner.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (WIDTH // 4)
        blocks = scales + (expert * DOWN + row // PART[5]) * ACROSS
        for first in range(0, WIDTH // 16, RUNS):
            run = first + index % RUNS
            wanted = (run < WIDTH // 16) & (place >= 0)
            words = tl.load(starts + (4 * run + four), wanted, 0)
            scale = gather_word(blocks + tl.minimum(run // (PART[6] // 16), ACROSS - 1), ARCH)
            gdc_wait(ARCH)
            floats, sums = _each_word(words), ()
            for token in tl.static_range(TOKENS):
                at = (matrix + token) * STRIDE + 16 * run + four
                dots = tl.zeros(words.shape, tl.float32)
                for word in tl.static_range(4):
                    dots += floats[word] * tl.load(x + 4 * word + at, wanted, 0.0)
                sums += (totals[token] + tl.sum(dots * scale.to(tl.float32, bitcast=True), 1),)
            totals = sums
    rows = ()
    for token in tl.static_range(TOKENS):
        rows += (tl.sum(tl.reshape(totals[token], (PART[3], RUNS)), 1) * 256,)
    return rows


@triton.jit
def dot_rows(
    weights: tensor,
    codebooks: tensor,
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
    that share one of `scales`, or zeros, then the bytes from one place to the next). With STACKED,
    the result is instead one sum over that many matrices: the one at places[i], with the scales of
    experts[i], times row i of x. A negative place adds nothing.
    """
    if PART[0] == "FP8":
        rows = _fp8_rows(
            weights, scales, x, places, experts, first_row, PART, TOKENS, STACKED, ARCH
        )
    elif is_float(PART[0]):
        rows = _float_rows(
            weights, x, places, first_row,
            PART[0], PART[1], PART[2], PART[3], PART[4], PART[7], TOKENS, STACKED, ARCH,
        )  # fmt: skip
    else:
        rows = _quantised_rows(
            weights, codebooks, scales, x, places, experts, first_row,
            PART[0], PART[1], PART[2], PART[3], PART[4], PART[5], PART[7], TOKENS, STACKED, ARCH,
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
    codebooks: tensor,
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
    gdc_launch_dependents(ARCH)
    program = tl.program_id(0)
    for part in tl.static_range(len(PARTS)):
        if (program >= STARTS[part][0]) & (program < STARTS[part + 1][0]):
            first_row = (program - STARTS[part][0]) * PARTS[part][3]
            matrix = weights + STARTS[part][1]
            source = rotated if is_rotated(PARTS[part][0]) else x
            rows = dot_rows(
                matrix, codebooks, scales + STARTS[part][3], source, codebooks, codebooks,
                first_row, PARTS[part], TOKENS, 0, ARCH,
            )  # fmt: skip
            store_rows(out + STARTS[part][2], rows, first_row, PARTS[part], STRIDE, ADD)

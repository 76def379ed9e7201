"""Products with up to 32 tokens, which read each weight once and are bound by memory."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.operands import groups_in, operand_stride
from pintpot.backends.gpu.cuda.kernels.ptx import dp4a, gather_word, gdc_launch_dependents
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
def _quads(PART: constexpr, FIRST: constexpr) -> tuple[tensor, tensor, tensor]:
    """For each thread: its tile across, from FIRST on; its spot there; and its block of 8 rows."""
    quad = tl.arange(0, 2 * PART[3] * PART[4])
    return FIRST + (quad >> 4) % PART[4], quad & 15, quad // (16 * PART[4])


@triton.jit
def _fetch_quantised(
    weights: tensor, first_row: tensor, PART: constexpr, FIRST: constexpr, ARCH: constexpr
) -> tuple["Words", tensor, tensor]:
    ACROSS: constexpr = groups_in(PART[2]) // 8
    tile, spot, block = _quads(PART, FIRST)
    if FIRST + PART[4] > ACROSS:
        tile = tl.minimum(tile, ACROSS - 1)
    block = tl.minimum(first_row // 8 + block, (PART[1] + 7) // 8 - 1)
    weights += block.to(tl.int64) * (ACROSS * tile_bytes(PART[0]))
    return fetch(weights + tile * tile_bytes(PART[0]), spot, PART[0], ARCH)


@triton.jit
def _quantised_rows(
    fetched: "tuple[Words, tensor, tensor]",
    weights: tensor,
    codebooks: tensor,
    factor: tensor,
    x: tensor,
    first_row: tensor,
    PART: constexpr,
    TOKENS: constexpr,
    ARCH: constexpr,
) -> "Words":
    WIDTH: constexpr = PART[2]
    ROWS: constexpr = PART[3]
    TILES: constexpr = PART[4]
    G: constexpr = groups_in(WIDTH)
    totals = (tl.zeros((2 * ROWS * TILES,), tl.float32),) * TOKENS
    for first in tl.static_range(0, G // 8, TILES):
        if first > 0:
            fetched = _fetch_quantised(weights, first_row, PART, first, ARCH)
        codes, scales, offsets = unpack(*fetched, codebooks, PART[0], ARCH)
        tile, spot, _ = _quads(PART, first)
        group = (8 * tile + (spot >> 3) * 4)[:, None] + tl.arange(0, 4)[None, :]
        inside = group < WIDTH // 32
        if first + TILES > G // 8:
            tile = tl.minimum(tile, G // 8 - 1)
            group = (8 * tile + (spot >> 3) * 4)[:, None] + tl.arange(0, 4)[None, :]
        sums = ()
        for token in tl.static_range(TOKENS):
            groups = x + (32 * G + token * operand_stride(WIDTH)) + group
            products = _group_products(codes, scales, offsets, groups, G, PART[0], ARCH)
            if (first + TILES) * 256 > WIDTH:
                products = tl.where(inside, products, 0.0)
            sums += (totals[token] + tl.sum(products, 1),)
        totals = sums

    rows = ()
    for token in tl.static_range(TOKENS):
        total = totals[token] * tl.load(factor) if PART[5] else totals[token]
        by_row = tl.sum(tl.reshape(total, (ROWS // 8, 2 * TILES, 8)), 1)
        rows += (tl.reshape(by_row, (ROWS,)),)
    return rows


@triton.jit
def _fetch_floats(weights: tensor, first_row: tensor, first: tensor, PART: constexpr) -> tensor:
    row = tl.minimum(first_row + tl.arange(0, PART[3]), PART[1] - 1)[:, None]
    column = first + tl.arange(0, 256 * PART[4])[None, :]
    starts = weights.to(tl.pointer_type(float_type(PART[0]))) + row.to(tl.int64) * PART[2]
    return tl.load(starts + column, column < PART[2], 0.0)


@triton.jit
def _add_floats(
    totals: "Words", tile: tensor, x: tensor, first: tensor, PART: constexpr
) -> "Words":
    column, sums = first + tl.arange(0, 256 * PART[4])[None, :], ()
    for token in tl.static_range(len(totals)):
        values = tl.load(x + (token * operand_stride(PART[2]) + column), column < PART[2], 0.0)
        sums += (totals[token] + tl.sum(tile.to(tl.float32) * values, 1),)
    return sums


@triton.jit
def _float_rows(
    tile: tensor, weights: tensor, x: tensor, first_row: tensor, PART: constexpr, TOKENS: constexpr
) -> "Words":
    totals = _add_floats((tl.zeros((PART[3],), tl.float32),) * TOKENS, tile, x, 0, PART)
    for first in range(256 * PART[4], PART[2], 256 * PART[4]):
        totals = _add_floats(totals, _fetch_floats(weights, first_row, first, PART), x, first, PART)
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
def _runs(first: tensor, PART: constexpr) -> tuple[tensor, tensor]:
    """A thread takes runs of 16 FP8 weights. For each run, [runs, 1]: its row, and its number."""
    index = tl.arange(0, PART[3] * 16 * PART[4])[:, None]
    return index // (16 * PART[4]), first + index % (16 * PART[4])


@triton.jit
def _fetch_fp8(
    weights: tensor,
    scales: tensor,
    first_row: tensor,
    first: tensor,
    PART: constexpr,
    ARCH: constexpr,
) -> tuple[tensor, tensor]:
    """Every value is [runs, 4], so that all share one layout and nothing passes between threads."""
    ACROSS: constexpr = (PART[2] + PART[6] - 1) // PART[6]
    row, run = _runs(first, PART)
    row = tl.minimum(first_row + row, PART[1] - 1)
    starts = weights.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * (PART[2] // 4)
    words = tl.load(starts + (4 * run + tl.arange(0, 4)[None, :]), run < PART[2] // 16, 0)
    blocks = scales.to(tl.pointer_type(tl.int32)) + row // PART[5] * ACROSS
    return words, gather_word(blocks + tl.minimum(run // (PART[6] // 16), ACROSS - 1), ARCH)


@triton.jit
def _add_fp8(
    totals: "Words", words: tensor, scale: tensor, x: tensor, first: tensor, PART: constexpr
) -> "Words":
    _, run = _runs(first, PART)
    floats, sums = _each_word(words), ()
    for token in tl.static_range(len(totals)):
        at = token * operand_stride(PART[2]) + 16 * run + tl.arange(0, 4)[None, :]
        dots = tl.zeros(words.shape, tl.float32)
        for word in tl.static_range(4):
            dots += floats[word] * tl.load(x + 4 * word + at, run < PART[2] // 16, 0.0)
        sums += (totals[token] + tl.sum(dots * scale.to(tl.float32, bitcast=True), 1),)
    return sums


@triton.jit
def _fp8_rows(
    fetched: "tuple[tensor, tensor]",
    weights: tensor,
    scales: tensor,
    x: tensor,
    first_row: tensor,
    PART: constexpr,
    TOKENS: constexpr,
    ARCH: constexpr,
) -> "Words":
    RUNS: constexpr = 16 * PART[4]
    totals = _add_fp8((tl.zeros((PART[3] * RUNS,), tl.float32),) * TOKENS, *fetched, x, 0, PART)
    for first in range(RUNS, PART[2] // 16, RUNS):
        words, scale = _fetch_fp8(weights, scales, first_row, first, PART, ARCH)
        totals = _add_fp8(totals, words, scale, x, first, PART)
    rows = ()
    for token in tl.static_range(TOKENS):
        rows += (tl.sum(tl.reshape(totals[token], (PART[3], RUNS)), 1) * 256,)
    return rows


@triton.jit
def fetch_rows(
    weights: tensor, scales: tensor, first_row: tensor, PART: constexpr, ARCH: constexpr
) -> "Words":
    """The weights that `dot_rows` takes first, which are all of them unless a row is very wide.

    PART is (type, height, width, rows to take, tiles across at once, then the rows and columns
    that share one of `scales`, or zeros).
    """
    if PART[0] == "FP8":
        fetched = _fetch_fp8(weights, scales, first_row, 0, PART, ARCH)
    elif is_float(PART[0]):
        fetched = _fetch_floats(weights, first_row, 0, PART)
    else:
        fetched = _fetch_quantised(weights, first_row, PART, 0, ARCH)
    return fetched


@triton.jit
def dot_rows(
    fetched: "Words",
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    first_row: tensor,
    PART: constexpr,
    TOKENS: constexpr,
    ARCH: constexpr,
) -> "Words":
    """For each of x's first TOKENS rows, its products with some rows of a matrix."""
    if PART[0] == "FP8":
        rows = _fp8_rows(fetched, weights, scales, x, first_row, PART, TOKENS, ARCH)
    elif is_float(PART[0]):
        rows = _float_rows(fetched, weights, x, first_row, PART, TOKENS)
    else:
        rows = _quantised_rows(
            fetched, weights, codebooks, scales, x, first_row, PART, TOKENS, ARCH
        )
    return rows


@triton.jit
def _biased(rows: "Words", biases: tensor, first_row: tensor, PART: constexpr) -> "Words":
    row, sums = first_row + tl.arange(0, PART[3]), ()
    bias = tl.load(biases + row, row < PART[1])
    for token in tl.static_range(len(rows)):
        sums += (rows[token] + bias,)
    return sums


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
    program: tensor,
    after: "After",
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    biases: tensor,
    x: tensor,
    rotated: tensor,
    out: tensor,
    count: tensor,
    PARTS: constexpr,
    STARTS: constexpr,
    STRIDE: constexpr,
    TOKENS: constexpr,
    GROUPS: constexpr,
    BIASED: constexpr,
    ADD: constexpr,
    ARCH: constexpr,
) -> None:
    """Several matrices at once. STARTS has (program, byte, column, scale) for each, and the end.

    Each of GROUPS neighbouring programs takes TOKENS tokens. They run together, so the GPU's cache
    gives all of them the weights for one read of memory.
    """
    gdc_launch_dependents(ARCH)
    program, token = program // GROUPS, program % GROUPS * TOKENS
    if token < tl.load(count) if GROUPS > 1 else True:
        for part in tl.static_range(len(PARTS)):
            if (program >= STARTS[part][0]) & (program < STARTS[part + 1][0]):
                first_row = (program - STARTS[part][0]) * PARTS[part][3]
                matrix, factors = weights + STARTS[part][1], scales + STARTS[part][3]
                source = rotated if is_rotated(PARTS[part][0]) else x
                source += token * operand_stride(PARTS[part][2])
                fetched = fetch_rows(matrix, factors, first_row, PARTS[part], ARCH)
                wait(after, ARCH)
                rows = dot_rows(
                    fetched, matrix, codebooks, factors, source, first_row,
                    PARTS[part], TOKENS, ARCH,
                )  # fmt: skip
                if BIASED:
                    rows = _biased(rows, biases + STARTS[part][2], first_row, PARTS[part])
                target = out + (token * STRIDE + STARTS[part][2])
                store_rows(target, rows, first_row, PARTS[part], STRIDE, ADD)

"""What only a multi-token prediction layer needs.

A slot keeps the hidden states of its last tokens in a ring, which turns with the convolutions'.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.constants import (
    COUNT,
    CURSOR,
    FIRST_ROW,
    RECORD,
    SHORT_SPAN,
    SLOT,
    SNAPSHOT,
    START,
)
from pintpot.backends.gpu.cuda.kernels.operands import emit


@triton.jit
def _normed(
    rows: tensor,
    wanted: tensor,
    weight: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> tensor:
    """`rows` and `wanted` are [n, 1]. BLOCK covers a row."""
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(rows + column, wanted & (column < WIDTH), 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + epsilon)
    return values * tl.load(weight + column, column < WIDTH, 0.0)


@triton.jit
def shift_states(
    x: tensor,
    weight: tensor,
    spans: tensor,
    records: tensor,
    rings: tensor,
    out: tensor,
    slot_stride: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    RING: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Each row gets the state before it, and so does a snapshot. Grid: blocks of rows; spans."""
    span = spans + tl.program_id(1) * RECORD
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row, real = tl.load(span + FIRST_ROW) + token, token < tl.load(span + COUNT)
    column = tl.arange(0, BLOCK)[None, :]
    later, inside = real & (token > 0), column < WIDTH
    states = _normed(x + (row - 1) * WIDTH, later, weight, epsilon, WIDTH, BLOCK)

    target = tl.load(records + ((row - 1) * RECORD + SNAPSHOT), later, -1)
    last = rings + (target.to(tl.int64) * slot_stride + (RING - 1) * WIDTH)
    tl.store(last + column, states, (target >= 0) & inside)

    ring = rings + tl.load(span + SLOT).to(tl.int64) * slot_stride
    cell = (tl.load(span + CURSOR) + token + (RING - 1)) % RING
    resumes = (token == 0) & (tl.load(span + START) > 0)
    states += tl.load(ring + (cell * WIDTH + column), resumes & inside, 0.0)
    tl.store(out + (row * WIDTH + column), states, real & inside)


@triton.jit
def keep_states(
    x: tensor,
    weight: tensor,
    spans: tensor,
    rings: tensor,
    slot_stride: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    RING: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Every state that a rewind can return to. Grid: blocks of rows, from the last back; spans."""
    span = spans + tl.program_id(1) * RECORD
    back = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.load(span + COUNT) - 1 - back
    kept = (token >= 0) & (back <= SHORT_SPAN)
    rows = x + (tl.load(span + FIRST_ROW) + token) * WIDTH
    states = _normed(rows, kept, weight, epsilon, WIDTH, BLOCK)
    ring = rings + tl.load(span + SLOT).to(tl.int64) * slot_stride
    cell, column = (tl.load(span + CURSOR) + token) % RING, tl.arange(0, BLOCK)[None, :]
    tl.store(ring + (cell * WIDTH + column), states, kept & (column < WIDTH))


@triton.jit
def join_norms(
    first: tensor,
    second: tensor,
    weights: tensor,
    out: tensor,
    rows: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
    SHORT: constexpr,
) -> None:
    """One operand of both inputs' norms. Grid: blocks of rows; the first input or the second."""
    half, GROUPS = tl.program_id(1), BLOCK // 32
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x = tl.where(half == 0, first, second) + row * WIDTH
    values = _normed(x, row < rows, weights + half * WIDTH, epsilon, WIDTH, BLOCK)
    index = tl.arange(0, ROWS * BLOCK // 32)[:, None]
    row, group = tl.program_id(0) * ROWS + index // GROUPS, index % GROUPS
    wanted = (row < rows) & (group < WIDTH // 32)
    values = tl.reshape(values, (ROWS * BLOCK // 32, 32))
    emit(out, row, half * (WIDTH // 32) + group, values, wanted, 2 * WIDTH, SHORT)

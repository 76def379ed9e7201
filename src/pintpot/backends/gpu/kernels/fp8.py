"""FP8 weights, which lie on a card as the file has them, with their scales apart.

Moved into a float16, an E4M3 number's bits are that number over 256, so no card needs FP8
instructions. The scales of a stack are [matrices, blocks down, blocks across].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.kernels.operands import groups_in
from pintpot.backends.gpu.kernels.ptx import await_previous


@triton.jit
def _half(bits: tensor) -> tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def widen_fp8(words: tensor) -> tensor:
    """Each byte's number over 256, in float16, on two new axes of length two."""
    SIGNS: constexpr = 0x80008000 - 2**32
    even = ((words << 7) & 0x3F803F80) | ((words << 8) & SIGNS)
    odd = ((words >> 1) & 0x3F803F80) | (words & SIGNS)
    return tl.join(tl.join(_half(even), _half(even >> 16)), tl.join(_half(odd), _half(odd >> 16)))


@triton.jit
def fp8_rows(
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
) -> "tuple[tensor, ...]":
    """As `matvec.rows_times`. A thread takes runs of 16 weights, each within one scale's block."""
    HEIGHT: constexpr = PART[1]
    WIDTH: constexpr = PART[2]
    RUNS: constexpr = 16 * PART[4]
    STRIDE: constexpr = 42 * groups_in(WIDTH)
    DOWN: constexpr = (HEIGHT + PART[5] - 1) // PART[5]
    ACROSS: constexpr = (WIDTH + PART[6] - 1) // PART[6]
    weights = weights.to(tl.pointer_type(tl.int32))
    index = tl.arange(0, PART[3] * RUNS)[:, None]
    row = tl.minimum(first_row + index // RUNS, HEIGHT - 1)
    totals = (tl.zeros((PART[3] * RUNS,), tl.float32),) * TOKENS
    for matrix in range(STACKED if STACKED else 1):
        place = tl.load(places + matrix) if STACKED else 0
        expert = tl.load(experts + matrix) if STACKED else 0
        starts = weights + (tl.maximum(place, 0) * HEIGHT + row).to(tl.int64) * (WIDTH // 4)
        blocks = scales + (expert * DOWN + row // PART[5]) * ACROSS
        for first in range(0, WIDTH // 16, RUNS):
            run = first + index % RUNS
            wanted = (run < WIDTH // 16) & (place >= 0)
            words = tl.load(starts + (4 * run + tl.arange(0, 4)[None, :]), wanted, 0)
            scale = tl.load(blocks + run // (PART[6] // 16), wanted, 0.0)
            await_previous(ARCH)
            tile = tl.reshape(widen_fp8(words), (PART[3] * RUNS, 16)).to(tl.float32)
            sums = ()
            for token in tl.static_range(TOKENS):
                at = (matrix + token) * STRIDE + 16 * run + tl.arange(0, 16)[None, :]
                dots = tl.sum(tile * tl.load(x + at, wanted, 0.0), 1, keep_dims=True)
                sums += (totals[token] + tl.sum(dots * scale, 1),)
            totals = sums
    rows = ()
    for token in tl.static_range(TOKENS):
        rows += (tl.sum(tl.reshape(totals[token], (PART[3], RUNS)), 1) * 256,)
    return rows

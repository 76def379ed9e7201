"""FP8 weights, which lie on a GPU as the file has them, with their scales apart.

Moved into a float16, an E4M3 number's bits are that number over 256, so no GPU needs FP8
instructions. The scales of a stack are [matrices, blocks down, blocks across].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.operands import operand_stride
from pintpot.backends.gpu.cuda.kernels.ptx import await_previous, gather_word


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
def _each_word(words: tensor) -> "tuple[tensor, ...]":
    """[runs, 4] words, as four times [runs, 4] floats."""
    even, odd = tl.split(tl.reshape(words, (words.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    apart, floats = (first, second, third, fourth), ()
    for word in tl.static_range(4):
        floats += (tl.reshape(widen_fp8(apart[word]), words.shape).to(tl.float32),)
    return floats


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
    """As `matvec.rows_times`. A thread takes runs of 16 weights, each within one scale's block.

    Every value is [runs, 4], so that all share one layout and nothing passes between threads.
    """
    HEIGHT: constexpr = PART[1]
    WIDTH: constexpr = PART[2]
    RUNS: constexpr = 16 * PART[4]
    STRIDE: constexpr = operand_stride(WIDTH)
    DOWN: constexpr = (HEIGHT + PART[5] - 1) // PART[5]
    ACROSS: constexpr = (WIDTH + PART[6] - 1) // PART[6]
    weights, scales = weights.to(tl.pointer_type(tl.int32)), scales.to(tl.pointer_type(tl.int32))
    four = tl.arange(0, 4)[None, :]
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
            words = tl.load(starts + (4 * run + four), wanted, 0)
            scale = gather_word(blocks + tl.minimum(run // (PART[6] // 16), ACROSS - 1), ARCH)
            await_previous(ARCH)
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

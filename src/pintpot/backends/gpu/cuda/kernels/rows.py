"""Small parts that turn rows of floats into rows of floats."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.operands import sigmoid
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents


@triton.jit
def gather_rows(
    program: tensor,
    after: "After",
    x: tensor,
    picks: tensor,
    out: tensor,
    rows: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    ARCH: constexpr,
) -> None:
    gdc_launch_dependents(ARCH)
    at = program * BLOCK + tl.arange(0, BLOCK)
    wanted = at < rows * WIDTH
    source = tl.load(picks + at // WIDTH, wanted, 0) * WIDTH + at % WIDTH
    wait(after, ARCH)
    tl.store(out + at, tl.load(x + source, wanted), wanted)


@triton.jit
def clear(
    program: tensor, after: "After", out: tensor, size: tensor, BLOCK: constexpr, ARCH: constexpr
) -> None:
    gdc_launch_dependents(ARCH)
    at = program * BLOCK + tl.arange(0, BLOCK)
    wait(after, ARCH)
    tl.store(out + at, 0.0, at < size)


@triton.jit
def add_norm(
    program: tensor,
    after: "After",
    total: tensor,
    x: tensor,
    weight: tensor,
    rows: tensor,
    stride: tensor,
    epsilon: tensor,
    scale: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    ARCH: constexpr,
) -> None:
    gdc_launch_dependents(ARCH)
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    wanted = (row < rows) & (column < WIDTH)
    wait(after, ARCH)
    values = tl.load(x + (row * stride + column), wanted, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + epsilon)
    values *= tl.load(weight + column, column < WIDTH)
    target = total + (row * WIDTH + column)
    tl.store(target, (tl.load(target, wanted) + values) * scale, wanted)


@triton.jit
def soft_cap(
    program: tensor,
    after: "After",
    x: tensor,
    size: tensor,
    cap: tensor,
    BLOCK: constexpr,
    ARCH: constexpr,
) -> None:
    gdc_launch_dependents(ARCH)
    at = program * BLOCK + tl.arange(0, BLOCK)
    wait(after, ARCH)
    values = tl.load(x + at, at < size)
    capped = cap * (2 * sigmoid(values * (2 / cap)) - 1)
    tl.store(x + at, tl.where(values == values, capped, values), at < size)  # a NaN must show

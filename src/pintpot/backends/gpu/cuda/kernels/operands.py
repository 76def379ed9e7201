"""Activations in the form that the products read, and the row-wise kernels that make them.

For the GEMM, an operand is float16 rows. For the matvec (SHORT), a row is these 32-bit words, with
G groups of 32 in the width rounded up to 256:

    32 G  the floats, for matrices of floats
     8 G  int8 codes: word 0 of every group, then word 1, and so on
       G  each group's scale
       G  each group's sum
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda import sizes
from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents
from pintpot.formats import turboquant

NEGATED = constexpr(turboquant.NEGATED)
groups_in = triton.constexpr_function(sizes.operand_groups)


@triton.constexpr_function
def operand_stride(width: int) -> int:
    return sizes.GROUP_WORDS * groups_in(width)


@triton.jit
def to_half(x: tensor) -> tensor:
    """Saturating: one infinity would turn a whole product into NaN."""
    return tl.minimum(tl.maximum(x, -65504.0), 65504.0).to(tl.float16)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-tl.maximum(x, -80.0)))


@triton.jit
def activate(gate: tensor, up: tensor, GLU: constexpr) -> tensor:
    """GLU is the fields of an `ops.Glu`, with 0 for no limit."""
    if GLU[2] != 0:
        gate, up = tl.minimum(gate, GLU[2]), tl.minimum(tl.maximum(up, -GLU[2]), GLU[2])
    slope = GLU[0] + GLU[1] * gate * gate if GLU[1] != 0 else GLU[0]
    return gate * sigmoid(gate * slope) * (up + GLU[3] if GLU[3] != 0 else up)


@triton.jit
def quantise(values: tensor) -> tuple[tensor, tensor]:
    """[groups, 32] to whole numbers, still as floats, and their scales [groups, 1]."""
    scale = tl.max(tl.abs(values), 1, keep_dims=True) * (1.0 / 127)
    return tl.floor(values * tl.fdiv(1.0, tl.maximum(scale, 1e-30)) + 0.5), scale


@triton.jit
def emit(
    out: tensor,
    row: tensor,
    group: tensor,
    values: tensor,
    wanted: tensor,
    WIDTH: constexpr,
    SHORT: constexpr,
) -> None:
    """Store groups of an operand. `values` is [n, 32]; `row`, `group` and `wanted` are [n, 1]."""
    lane = tl.arange(0, 32)[None, :]
    if SHORT:
        G: constexpr = groups_in(WIDTH)
        out += row * operand_stride(WIDTH)
        tl.store(out + (32 * group + lane), values, wanted)
        codes, scale = quantise(values)
        words = (out + (32 * G + group)).to(tl.pointer_type(tl.int8))
        tl.store(words + (lane // 4 * (4 * G) + lane % 4), codes.to(tl.int8), wanted)
        tl.store(out + (40 * G + group), scale, wanted)
        tl.store(out + (41 * G + group), scale * tl.sum(codes, 1, keep_dims=True), wanted)
    else:
        tl.store(out + (row * WIDTH + 32 * group + lane), to_half(values), wanted)


@triton.jit
def norm(
    program: tensor,
    after: "After",
    x: tensor,
    weight: tensor,
    out: tensor,
    rows: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    ROWS: constexpr,
    GROUPS: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """GROUPS covers a whole row."""
    gdc_launch_dependents(ARCH)
    index = tl.arange(0, ROWS * GROUPS)[:, None]
    row, group = program * ROWS + index // GROUPS, index % GROUPS
    column = 32 * group + tl.arange(0, 32)[None, :]
    wanted = (row < rows) & (group < WIDTH // 32)
    gain = tl.load(weight + column, wanted, 0.0)
    wait(after, ARCH)
    values = tl.reshape(tl.load(x + (row * WIDTH + column), wanted, 0.0), (ROWS, GROUPS * 32))
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + epsilon)
    emit(out, row, group, tl.reshape(values, gain.shape) * gain, wanted, WIDTH, SHORT)


@triton.jit
def glu(
    program: tensor,
    after: "After",
    gates: tensor,
    ups: tensor,
    shares: tensor,
    numbers: tensor,
    biases: tensor,
    out: tensor,
    rows: tensor,
    stride: tensor,
    WIDTH: constexpr,
    GROUPS: constexpr,
    GLU: constexpr,
    WEIGHTED: constexpr,
    BIASED: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """Each program takes GROUPS groups. If it is WEIGHTED, a row is a choice of an expert.

    BIASED is 0, or the number of experts that have biases: for their gates, then for their ups.
    """
    index = program * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = index // (WIDTH // 32), index % (WIDTH // 32)
    at = row * stride + 32 * group + tl.arange(0, 32)[None, :]
    gdc_launch_dependents(ARCH)
    wait(after, ARCH)
    gate = tl.load(gates + at, row < rows, 0.0).to(tl.float32)
    up = tl.load(ups + at, row < rows, 0.0).to(tl.float32)
    if BIASED:
        own = biases + (tl.load(numbers + row, row < rows, 0) * WIDTH + at - row * stride)
        gate, up = gate + tl.load(own), up + tl.load(own + BIASED * WIDTH)
    values = activate(gate, up, GLU)
    if WEIGHTED:
        values *= tl.load(shares + row, row < rows, 0.0)
    emit(out, row, group, values, row < rows, WIDTH, SHORT)


@triton.jit
def rotate(
    program: tensor,
    after: "After",
    x: tensor,
    out: tensor,
    rows: tensor,
    WIDTH: constexpr,
    GROUPS: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """An operand into the basis of the TurboQuant types. Each program takes GROUPS groups."""
    index = program * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = index // (WIDTH // 32), index % (WIDTH // 32)
    source, lane = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    common = source & lane
    odd = ((0x6996 >> (common & 15)) ^ (common >> 4) ^ (NEGATED >> source)) & 1
    signs = (1 - 2 * odd).to(x.dtype.element_ty)
    gdc_launch_dependents(ARCH)
    wait(after, ARCH)
    at = row * (operand_stride(WIDTH) if SHORT else WIDTH) + 32 * group + lane
    values = tl.dot(tl.load(x + at, row < rows, 0.0), signs, input_precision="ieee")
    emit(out, row, group, values * 32**-0.5, row < rows, WIDTH, SHORT)


@triton.jit
def read_bandwidth(x: tensor, out: tensor, BLOCK: constexpr) -> None:
    """Reads memory and does next to nothing else, to measure the bandwidth."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(x + at)))

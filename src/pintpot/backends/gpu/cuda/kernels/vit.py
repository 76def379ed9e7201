"""The vision encoder. The residual stream is float32, and every other value float16."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.operands import sigmoid


@triton.jit
def _to_half(x: tensor) -> tensor:
    """Saturating. NaN stays NaN, so that a damaged encoder is noticed."""
    return tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x)).to(tl.float16)


@triton.jit
def to_halves(
    source: tensor, out: tensor, count: tensor, factor: tensor, TYPE: constexpr, BLOCK: constexpr
) -> None:
    """From bytes as a file has them."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted = at < count
    if TYPE == "Q8_0":
        block = source + at // 32 * 34
        scale = tl.load(block.to(tl.pointer_type(tl.float16)), wanted).to(tl.float32)
        codes = tl.load(block.to(tl.pointer_type(tl.int8)) + (2 + at % 32), wanted)
        values = codes.to(tl.float32) * scale
    elif TYPE == "BF16":
        bits = tl.load(source.to(tl.pointer_type(tl.uint16)) + at, wanted).to(tl.uint32)
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(source.to(tl.pointer_type(tl.float32)) + at, wanted)
    tl.store(out + at, _to_half(values * factor), wanted)


@triton.jit
def layer_norm(
    x: tensor,
    weight: tensor,
    bias: tensor,
    out: tensor,
    rows: tensor,
    epsilon: tensor,
    WIDTH: constexpr,
    UNIT: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, column < WIDTH
    values = tl.load(x + at, (row < rows) & inside, 0.0)
    values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) * (1.0 / WIDTH), 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / WIDTH) + epsilon)
    values = values * tl.load(weight + column, inside) + tl.load(bias + column, inside)
    tl.store(out + at, _to_half(values * (1.0 / UNIT)), (row < rows) & inside)


@triton.jit
def gemm(
    x: tensor,
    weights: tensor,
    bias: tensor,
    out: tensor,
    rows: tensor,
    height: tensor,
    width: tensor,
    THEN: constexpr,
    UNIT: constexpr,
    TILE: constexpr,
    STEP: constexpr,
) -> None:
    """THEN is an activation, or "add" for the stream. Grid: blocks of outputs, blocks of rows."""
    output = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x += tl.minimum(row, rows - 1)[:, None] * width
    weights += tl.minimum(output, height - 1)[:, None] * width
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, width, STEP):
        column = first + tl.arange(0, STEP)[None, :]
        tile = tl.load(weights + column, column < width, 0.0)
        total = tl.dot(tl.load(x + column, column < width, 0.0), tl.trans(tile), total)
    y = total * UNIT + tl.load(bias + output, output < height)[None, :]
    out += row[:, None] * height + output[None, :]
    wanted = (row < rows)[:, None] & (output < height)[None, :]
    if THEN == "add":
        tl.store(out, tl.load(out, wanted) + y, wanted)
    else:
        if THEN == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
            y *= sigmoid(y * (1.59576912 + 0.07135482 * y * y))
        elif THEN == "gelu_erf":
            y *= 0.5 + 0.5 * tl.erf(y * 0.70710678)
        tl.store(out, _to_half(y * (1.0 / UNIT)), wanted)


@triton.jit
def rotate(
    qkv: tensor, cos_sin: tensor, rows: tensor, HEADS: constexpr, SIZE: constexpr, BLOCK: constexpr
) -> None:
    """Queries and keys, in place. Each program takes BLOCK pairs."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, head = index // (HEADS * SIZE), index // (SIZE // 2) % (2 * HEADS)
    pair, wanted = index % (SIZE // 2), row < rows
    cos = tl.load(cos_sin + (row * SIZE + pair), wanted)
    sin = tl.load(cos_sin + (row * SIZE + SIZE // 2 + pair), wanted)
    qkv += (row * (3 * HEADS) + head) * SIZE + pair
    a, b = tl.load(qkv, wanted).to(tl.float32), tl.load(qkv + SIZE // 2, wanted).to(tl.float32)
    tl.store(qkv, _to_half(a * cos - b * sin), wanted)
    tl.store(qkv + SIZE // 2, _to_half(b * cos + a * sin), wanted)


@triton.jit
def attend(
    qkv: tensor,
    out: tensor,
    rows: tensor,
    scale: tensor,
    HEADS: constexpr,
    SIZE: constexpr,
    MAIN: constexpr,
    REST: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
) -> None:
    """A running softmax, in base 2. Grid: blocks of queries, heads.

    Tiles are powers of two, so a head of 72 is cut into MAIN = 64 and REST = 16, not padded to 128.
    """
    WIDTH: constexpr = HEADS * SIZE
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, REST)[None, :]
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    qkv += tl.program_id(1) * SIZE
    queries = qkv + tl.minimum(query, rows - 1) * (3 * WIDTH)
    q_main = tl.load(queries + main, main < SIZE, 0.0)
    q_rest = tl.load(queries + rest, rest < SIZE, 0.0)
    sum_main = tl.zeros((QUERIES, MAIN), tl.float32)
    sum_rest = tl.zeros((QUERIES, REST), tl.float32)
    highest, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for first in range(0, rows, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = qkv + (tl.minimum(key, rows - 1)[:, None] * (3 * WIDTH) + WIDTH)
        scores = tl.dot(q_main, tl.trans(tl.load(keys + main, main < SIZE, 0.0)))
        scores = tl.dot(q_rest, tl.trans(tl.load(keys + rest, rest < SIZE, 0.0)), scores)
        scores = tl.where((key < rows)[None, :], scores * scale, -1e30)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, earlier = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * earlier + tl.sum(weights, 1)
        halves, values = weights.to(tl.float16), keys + WIDTH
        v_main = tl.load(values + main, main < SIZE, 0.0)
        v_rest = tl.load(values + rest, rest < SIZE, 0.0)
        sum_main = tl.dot(halves, v_main, sum_main * earlier[:, None])
        sum_rest = tl.dot(halves, v_rest, sum_rest * earlier[:, None])
    out += query * WIDTH + tl.program_id(1) * SIZE
    tl.store(out + main, _to_half(sum_main / total[:, None]), (query < rows) & (main < SIZE))
    tl.store(out + rest, _to_half(sum_rest / total[:, None]), (query < rows) & (rest < SIZE))

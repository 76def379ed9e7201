"""Sampling, so that a step sends a few tokens to the host and not a row of logits.

`core/candidates.py` says what must come out, and `executor/tables.py` where everything lies.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.ptx import gdc_wait, signed_byte
from pintpot.backends.gpu.cuda.kernels.unpack import (
    fetch,
    float_type,
    has_offset,
    is_float,
    tile_bytes,
    unpack,
)
from pintpot.backends.gpu.executor import tables

SELECTION, FIRST_CANDIDATE = constexpr(tables.SELECTION), constexpr(tables.FIRST_CANDIDATE)
WANTED, TOP_K, LIMIT = constexpr(tables.WANTED), constexpr(tables.TOP_K), constexpr(tables.LIMIT)
BIASED, BIASES = constexpr(tables.BIASED), constexpr(tables.BIASES)
RECENT, WINDOW = constexpr(tables.RECENT), constexpr(tables.WINDOW)
REPEAT, INVERSE_REPEAT = constexpr(tables.REPEAT), constexpr(tables.INVERSE_REPEAT)
FREQUENCY, PRESENCE = constexpr(tables.FREQUENCY), constexpr(tables.PRESENCE)
TOP_P, LOG_MIN_P = constexpr(tables.TOP_P), constexpr(tables.LOG_MIN_P)
TEMPERATURE, UNIFORM = constexpr(tables.TEMPERATURE), constexpr(tables.UNIFORM)

INFINITY = constexpr(float("inf"))
LOW_BITS = constexpr(2**31 - 1)
NO_KEY = constexpr(-(2**63) + 1)


@triton.jit
def _float(words: tensor) -> tensor:
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def _listed(selections: tensor, record: tensor, index: tensor, guess: tensor) -> tensor:
    """An output's biased tokens, then those in its window, then -1."""
    biases = tl.load(record + BIASES)
    at = tl.where(index < biases, tl.load(record + BIASED), tl.load(record + RECENT) - biases)
    inside = index < biases + tl.load(record + WINDOW)
    token = tl.load(selections + at + index, inside, 0)
    return tl.where(inside, tl.where(token < 0, guess, token), -1)


@triton.jit
def _adjust(
    row: tensor,
    selections: tensor,
    record: tensor,
    guess: tensor,
    part: tensor,
    PART: constexpr,
    TILE: constexpr,
) -> None:
    """Biases and penalties, in place, for the ids in one part of the row.

    A token may be listed many times. Its first entry counts the others, and alone changes it.
    """
    biases = tl.load(record + BIASES)
    entries = biases + tl.load(record + WINDOW)
    for first in range(0, entries, TILE):
        own = first + tl.arange(0, TILE)
        token = _listed(selections, record, own, guess)
        inside = (token >= 0) & (token // PART == part)
        if tl.max(inside.to(tl.int32)):
            earlier, times = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
            for start in range(0, entries, TILE):
                other = start + tl.arange(0, TILE)[None, :]
                same = token[:, None] == _listed(selections, record, other, guess)
                earlier += tl.sum((same & (other < own[:, None])).to(tl.int32), 1)
                times += tl.sum((same & (other >= biases)).to(tl.int32), 1)
            bias = tl.load(selections + tl.load(record + BIASED) + biases + own, own < biases, 0)
            bias, changes = bias.to(tl.float32, bitcast=True), inside & (earlier == 0)
            x = tl.load(row + token, changes, 0.0) + bias
            scaled = x * tl.where(x > 0, _float(record + INVERSE_REPEAT), _float(record + REPEAT))
            lowered = scaled - times * _float(record + FREQUENCY) - _float(record + PRESENCE)
            x = tl.where(bias == -INFINITY, bias, tl.where(times > 0, lowered, x))
            tl.debug_barrier()  # several threads may hold one entry, and all must read it first
            tl.store(row + token, x, changes)
    tl.debug_barrier()


@triton.jit
def _ordered(bits: tensor) -> tensor:
    """Turns floats' bits into integers of the same order, and back."""
    return bits ^ ((bits >> 31) & LOW_BITS)


@triton.jit
def _keys(row: tensor, ids: tensor, limit: tensor) -> tensor:
    """A logit and its id in one number: the better token has the higher key."""
    x = tl.load(row + ids, ids < limit, 0.0)
    x = tl.where(x == x, tl.where(x == 0, 0.0, x), INFINITY)  # a NaN must win, to be seen
    keys = (_ordered(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (LOW_BITS - ids)
    return tl.where(ids < limit, keys, NO_KEY)


@triton.jit
def _id(key: tensor) -> tensor:
    return LOW_BITS - (key & LOW_BITS).to(tl.int32)


@triton.jit
def block_maxima(
    logits: tensor,
    selections: tensor,
    maxima: tensor,
    results: tensor,
    stride: tensor,
    SIDE: constexpr,
    BLOCKS: constexpr,
    TILE: constexpr,
    RESULT: constexpr,
    ARCH: constexpr,
) -> None:
    """Adjusts a row, and finds the best key of each SIDE logits. Grid: runs of BLOCKS; outputs."""
    gdc_wait(ARCH)
    part, output = tl.program_id(0), tl.program_id(1)
    record, row = selections + output * SELECTION, logits + output.to(tl.int64) * stride
    guess = tl.load(results + output * RESULT)
    _adjust(row, selections, record, guess, part, BLOCKS * SIDE, TILE)
    block = part * BLOCKS + tl.arange(0, BLOCKS)
    keys = _keys(row, block[:, None] * SIDE + tl.arange(0, SIDE)[None, :], tl.load(record + LIMIT))
    tl.store(maxima + output * SIDE + block, tl.max(keys, 1))


@triton.jit
def pick(
    logits: tensor,
    selections: tensor,
    maxima: tensor,
    results: tensor,
    stride: tensor,
    SIDE: constexpr,
    CANDIDATES: constexpr,
    ARCH: constexpr,
) -> None:
    """One output's candidates and guess. Each turn takes the best key, and rereads its block."""
    gdc_wait(ARCH)
    output, across, place = tl.program_id(0), tl.arange(0, SIDE), tl.arange(0, CANDIDATES)
    record, row = selections + output * SELECTION, logits + output.to(tl.int64) * stride
    top_k, limit = tl.load(record + TOP_K), tl.load(record + LIMIT)
    tops, found = tl.load(maxima + output * SIDE + across), tl.zeros((CANDIDATES,), tl.int64)
    for turn in range(tl.load(record + WANTED)):
        best = tl.max(tops)
        found = tl.where(place == turn, best, found)
        block = _id(best) // SIDE
        keys = _keys(row, block * SIDE + across, limit)
        tops = tl.where(across == block, tl.max(tl.where(keys < best, keys, NO_KEY)), tops)
    ids, values = _id(found), _ordered((found >> 32).to(tl.int32))
    out = results + output * (FIRST_CANDIDATE + 2 * CANDIDATES)
    tl.store(out + FIRST_CANDIDATE + place, ids)
    tl.store(out + FIRST_CANDIDATE + CANDIDATES + place, values)

    x = tl.where(place < top_k, values.to(tl.float32, bitcast=True), -INFINITY)
    x -= tl.max(x)
    mass = tl.exp(x)
    kept = tl.cumsum(mass, 0) - mass < _float(record + TOP_P) * tl.sum(mass)
    weights = tl.exp(x / _float(record + TEMPERATURE))
    weights = tl.where(kept & (x >= _float(record + LOG_MIN_P)), weights, 0.0)
    before = tl.cumsum(weights, 0) - weights
    reached = (weights > 0) & (before <= _float(record + UNIFORM) * tl.sum(weights))
    tl.store(out, tl.sum(tl.where(place == tl.max(tl.where(reached, place, 0)), ids, 0)))


@triton.jit
def look_up(
    table: tensor,
    codebooks: tensor,
    results: tensor,
    out: tensor,
    scale: tensor,
    TYPE: constexpr,
    WIDTH: constexpr,
    RESULT: constexpr,
    QUADS: constexpr,
) -> None:
    """The embedding of each output's guess, in float32. Grid: runs of 128 columns; outputs."""
    token = tl.load(results + tl.program_id(1) * RESULT)
    quad, out = tl.program_id(0) * QUADS + tl.arange(0, QUADS), out + tl.program_id(1) * WIDTH
    if is_float(TYPE):
        column = quad[:, None] * 128 + tl.arange(0, 128)[None, :]
        row = table.to(tl.pointer_type(float_type(TYPE))) + token.to(tl.int64) * WIDTH
        values = tl.load(row + column, column < WIDTH).to(tl.float32)
        tl.store(out + column, values * scale, column < WIDTH)
    else:
        read = tl.minimum(quad, (WIDTH - 1) // 128)
        tile = (token >> 3).to(tl.int64) * ((WIDTH + 255) // 256) + (read >> 1)
        # So few loads gain nothing from inline PTX.
        words, meta, head = fetch(
            table + tile * tile_bytes(TYPE), (read & 1) * 8 + (token & 7), TYPE, 0
        )
        codes, scales, offsets = unpack(words, meta, head, codebooks, TYPE, 0)
        column = quad[:, None] * 128 + tl.arange(0, 4)[None, :] * 32
        for at in tl.static_range(32):
            value = signed_byte(codes[at // 4], at % 4).to(tl.float32) * scales[at // 16]
            if has_offset(TYPE):
                value += offsets[at // 16]
            tl.store(out + column + at, value * scale, column < WIDTH)


@triton.jit
def likeliest(
    logits: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr, ARCH: constexpr
) -> None:
    """See `SamplingRecorder.send_likeliest`. Grid: blocks; rows."""
    gdc_wait(ARCH)
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + tl.program_id(1).to(tl.int64) * stride + ids, ids < width, -INFINITY)
    x = tl.where(x == x, x, INFINITY)
    peak, out = tl.max(x), out + 3 * (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0))
    tl.store(out, tl.min(tl.where(x == peak, ids, width)).to(tl.float32))
    tl.store(out + 1, peak)
    tl.store(out + 2, tl.sum(tl.exp(x - peak)))

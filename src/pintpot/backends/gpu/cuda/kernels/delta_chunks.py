"""Gated DeltaNet on tensor cores, 64 tokens at a time, for all but a long span's last eight.

With G the running sum of a chunk's log decays and S the state before it, its deltas D solve

    (I + A) D = beta V - beta e^G K S,    A[t, s] = beta_t e^(G_t - G_s) k_t . k_s  for s < t.

`prepare_chunks` solves that for every chunk at once, as D = U - W S. Only `scan_chunks` goes in
order. A chunk's work area is float16: W, U, e^G Q and e^(G_last - G) K, each [64][size], then the
decayed scores Q K' [64][64], then S. The scan turns U into D, and fills in S.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.constants import (
    CHUNK,
    COUNT,
    FIRST_CHUNK,
    FIRST_ROW,
    JOURNALLED,
    RECORD,
    SHORT_SPAN,
    SLOT,
    SNAPSHOT,
)
from pintpot.backends.gpu.cuda.kernels.delta_net import (
    channels_of,
    convolve,
    first_channels,
    load_state,
    log_decay,
    norm_weights,
    ring_row,
)
from pintpot.backends.gpu.cuda.kernels.operands import sigmoid, to_half


@triton.jit
def _area(work: tensor, chunk: tensor, SIZE: constexpr) -> tensor:
    return work + chunk.to(tl.int64) * (CHUNK * (4 * SIZE + CHUNK) + SIZE * SIZE)


@triton.jit
def _inverse(lower: tensor) -> tensor:
    """Of I + a strictly lower triangle, by doubling the diagonal blocks that are solved.

    Summing powers of the triangle would take as few products, and overflow on repeated keys.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    apart = row ^ column
    solved = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(tl.float16)
    for level in range(1, 6):
        joining = tl.where((apart >> level) == 1, lower, 0.0).to(tl.float16)
        correction = tl.dot(tl.dot(solved, joining).to(tl.float16), solved)
        solved -= correction.to(tl.float16)
    return solved


@triton.jit
def convolve_span(
    qkv: tensor,
    layer: tensor,
    slots: tensor,
    spans: tensor,
    mixed: tensor,
    slot_stride: tensor,
    stride: tensor,
    epsilon: tensor,
    SHAPE: constexpr,
    TOKENS: constexpr,
) -> None:
    """To float16, with queries and keys of unit length. Grid: all heads, tokens, long spans."""
    span = spans + tl.program_id(2) * RECORD
    slot = slots + tl.load(span + SLOT).to(tl.int64) * slot_stride
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(0) * SHAPE[2] + tl.arange(0, SHAPE[2])[None, :]
    real = token < tl.load(span + COUNT) - SHORT_SPAN
    heads = convolve(qkv, stride, layer, slot, span, token, channel, real, SHAPE)
    if tl.program_id(0) < 2 * SHAPE[0]:
        heads *= tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) + epsilon)
    at = (tl.load(span + FIRST_ROW) + token) * channels_of(SHAPE) + channel
    tl.store(mixed + at, to_half(heads), real)


@triton.jit
def prepare_chunks(
    mixed: tensor,
    alphas: tensor,
    betas: tensor,
    layer: tensor,
    spans: tensor,
    work: tensor,
    decays: tensor,
    stride: tensor,
    SHAPE: constexpr,
) -> None:
    """Grid: chunks, value heads, long spans."""
    SIZE: constexpr = SHAPE[2]
    head, span = tl.program_id(1), spans + tl.program_id(2) * RECORD
    count = tl.load(span + COUNT) - SHORT_SPAN
    if tl.program_id(0) * CHUNK < count:
        index, each = tl.arange(0, CHUNK), tl.arange(0, SIZE)[None, :]
        token = tl.program_id(0) * CHUNK + index
        at = (tl.load(span + FIRST_ROW) + token) * stride + head
        logs = log_decay(layer, head, tl.load(alphas + at, token < count, 0.0), SHAPE)
        # Below this a state is gone anyway, and the running sum would lose its precision.
        logs = tl.where(token < count, tl.maximum(logs, -30.0), 0.0)
        running, whole = tl.cumsum(logs, 0), tl.sum(logs)
        strength = sigmoid(tl.load(betas + at, token < count, 0.0))
        chunk = (tl.load(span + FIRST_CHUNK) + tl.program_id(0)) * SHAPE[1] + head
        tl.store(decays + chunk, tl.exp(whole))
        area = _area(work, chunk, SIZE)
        tile = area + (index[:, None] * SIZE + each)

        query, key, value = first_channels(layer, head, SHAPE)
        rows = mixed + ((tl.load(span + FIRST_ROW) + token)[:, None] * channels_of(SHAPE) + each)
        real = (token < count)[:, None]
        k, q = tl.load(rows + key, real, 0.0), tl.load(rows + query, real, 0.0)
        tl.store(tile + 3 * CHUNK * SIZE, (k * tl.exp(whole - running)[:, None]).to(tl.float16))
        tl.store(tile + 2 * CHUNK * SIZE, (q * tl.exp(running)[:, None]).to(tl.float16))

        decay = tl.exp(tl.minimum(running[:, None] - running[None, :], 0.0))
        scores = tl.dot(q, tl.trans(k)) * decay
        scores = tl.where(index[:, None] >= index[None, :], scores, 0.0).to(tl.float16)
        tl.store(area + (4 * CHUNK * SIZE + index[:, None] * CHUNK + index[None, :]), scores)
        lower = tl.dot(k, tl.trans(k)) * decay * strength[:, None]
        lower = tl.where(index[:, None] > index[None, :], lower, 0.0)
        solved = _inverse(lower).to(tl.float32) * strength[None, :]
        decayed = (solved * tl.exp(running)[None, :]).to(tl.float16)
        tl.store(tile, tl.dot(decayed, k).to(tl.float16))
        v = tl.load(rows + value, real, 0.0)
        tl.store(tile + CHUNK * SIZE, to_half(tl.dot(solved.to(tl.float16), v)))


@triton.jit
def scan_chunks(
    work: tensor,
    decays: tensor,
    slots: tensor,
    spans: tensor,
    records: tensor,
    slot_stride: tensor,
    SHAPE: constexpr,
    VALUES: constexpr,
) -> None:
    """Grid: blocks of a head's values, value heads, long spans."""
    SIZE: constexpr = SHAPE[2]
    head, span = tl.program_id(1), spans + tl.program_id(2) * RECORD
    slot = slots + tl.load(span + SLOT).to(tl.int64) * slot_stride
    count, first_row = tl.load(span + COUNT) - SHORT_SPAN, tl.load(span + FIRST_ROW)
    first_chunk = tl.load(span + FIRST_CHUNK)
    index = tl.arange(0, CHUNK)[:, None]
    value = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    in_state = tl.arange(0, SIZE)[:, None] * SIZE + value
    in_slot = head * SIZE * SIZE + in_state
    state = load_state(slot, span, head, tl.load(span + JOURNALLED), value, SHAPE)
    for number in range(tl.cdiv(count, CHUNK)):
        chunk = (first_chunk + number) * SHAPE[1] + head
        area = _area(work, chunk, SIZE)
        tile = area + (index * SIZE + tl.arange(0, SIZE)[None, :])
        before = to_half(state)
        tl.store(area + (CHUNK * (4 * SIZE + CHUNK) + in_state), before)
        u = area + (CHUNK * SIZE + index * SIZE + value)
        deltas = to_half(tl.load(u).to(tl.float32) - tl.dot(tl.load(tile), before))
        tl.store(u, deltas)
        keys = tl.trans(tl.load(tile + 3 * CHUNK * SIZE))
        state = tl.dot(keys, deltas, state * tl.load(decays + chunk))
        target = _snapshot_after(records, first_row, number, count)
        if target >= 0:
            tl.store(slots + target.to(tl.int64) * slot_stride + in_slot, state)
    tl.store(slot + in_slot, state)


@triton.jit
def _snapshot_after(records: tensor, first_row: tensor, chunk: tensor, count: tensor) -> tensor:
    end = (chunk + 1) * CHUNK
    return tl.load(records + ((first_row + end - 1) * RECORD + SNAPSHOT), end <= count, -1)


@triton.jit
def finish_chunks(
    work: tensor,
    qkv: tensor,
    gates: tensor,
    layer: tensor,
    slots: tensor,
    spans: tensor,
    records: tensor,
    out: tensor,
    slot_stride: tensor,
    stride: tensor,
    epsilon: tensor,
    SHAPE: constexpr,
) -> None:
    """Read out, norm and gate, and give snapshots their convolution inputs."""
    SIZE: constexpr = SHAPE[2]
    head, span = tl.program_id(1), spans + tl.program_id(2) * RECORD
    count, first_row = tl.load(span + COUNT) - SHORT_SPAN, tl.load(span + FIRST_ROW)
    index, each = tl.arange(0, CHUNK)[:, None], tl.arange(0, SIZE)[None, :]
    if tl.program_id(0) * CHUNK < count:
        chunk = (tl.load(span + FIRST_CHUNK) + tl.program_id(0)) * SHAPE[1] + head
        area = _area(work, chunk, SIZE)
        scores = tl.load(area + (4 * CHUNK * SIZE + index * CHUNK + tl.arange(0, CHUNK)[None, :]))
        read = tl.dot(scores, tl.load(area + (CHUNK * SIZE + index * SIZE + each)))
        for first in range(0, SIZE, 32):  # the whole state would crowd shared memory
            key = first + tl.arange(0, 32)
            before = tl.load(area + (CHUNK * (4 * SIZE + CHUNK) + key[:, None] * SIZE + each))
            queries = tl.load(area + (2 * CHUNK * SIZE + index * SIZE + key[None, :]))
            read = tl.dot(queries, before, read)
        read *= SIZE**-0.5
        read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) * (1.0 / SIZE) + epsilon)
        token = tl.program_id(0) * CHUNK + index
        row = first_row + token
        gate = tl.load(gates + (row * stride + head * SIZE + each), token < count, 0.0)
        read *= tl.load(norm_weights(layer, SHAPE) + each) * gate * sigmoid(gate)
        tl.store(out + ((row * SHAPE[1] + head) * SIZE + each), to_half(read), token < count)

    target = _snapshot_after(records, first_row, tl.program_id(0), count)
    if target >= 0:
        slot = slots + target.to(tl.int64) * slot_stride
        firsts = first_channels(layer, head, SHAPE)
        end = first_row + (tl.program_id(0) + 1) * CHUNK
        for back in range(1, SHAPE[3]):
            for part in tl.static_range(3):
                x = tl.load(qkv + ((end - back) * stride + firsts[part] + each))
                tl.store(ring_row(slot, -back, SHAPE) + (firsts[part] + each), x)

"""Gated DeltaNet, token by token, for a short step or the last eight tokens of each span.

A layer's part of a slot, in floats:

    [value heads][key][value]                   the state before the journalled tokens
    [value heads][8][2 * size + 32]             the journal: each token's key, delta and decay
    [taps - 1 + 8][channels]                    the convolution's inputs, in a ring

SHAPE is (key heads, value heads, size, taps). `layer` holds, as floats: the convolution
[taps][channels], the norm's weights, and each value head's decay rate, decay bias and key head.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.constants import (
    COUNT,
    CURSOR,
    FIRST_ROW,
    JOURNALLED,
    RECORD,
    SHORT_SPAN,
    SLOT,
    START,
)
from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.operands import emit, sigmoid
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents


@triton.jit
def channels_of(SHAPE: constexpr) -> constexpr:
    return (2 * SHAPE[0] + SHAPE[1]) * SHAPE[2]


@triton.jit
def journal_in(slot: tensor, head: tensor, SHAPE: constexpr) -> tensor:
    return slot + (SHAPE[1] * SHAPE[2] * SHAPE[2] + head * (SHORT_SPAN * (2 * SHAPE[2] + 32)))


@triton.jit
def ring_row(slot: tensor, position: tensor, SHAPE: constexpr) -> tensor:
    """`position` counts from the ring's start, and is no more than one turn before it."""
    LENGTH: constexpr = SHAPE[3] - 1 + SHORT_SPAN
    return journal_in(slot, SHAPE[1], SHAPE) + (position + LENGTH) % LENGTH * channels_of(SHAPE)


@triton.jit
def norm_weights(layer: tensor, SHAPE: constexpr) -> tensor:
    return layer + SHAPE[3] * channels_of(SHAPE)


@triton.jit
def first_channels(layer: tensor, head: tensor, SHAPE: constexpr) -> tuple[tensor, tensor, tensor]:
    """Of a value head's query, key and value."""
    key_head = tl.load(norm_weights(layer, SHAPE) + (SHAPE[2] + 2 * SHAPE[1] + head)).to(tl.int32)
    query = tl.multiple_of(key_head * SHAPE[2], 32)
    return query, query + SHAPE[0] * SHAPE[2], (2 * SHAPE[0] + head) * SHAPE[2]


@triton.jit
def log_decay(layer: tensor, head: tensor, alpha: tensor, SHAPE: constexpr) -> tensor:
    rate = norm_weights(layer, SHAPE) + (SHAPE[2] + head)
    x = alpha + tl.load(rate + SHAPE[1])
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round away the slowest decays, which are the ones that add up.
    softplus = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.load(rate) * (tl.maximum(x, 0.0) + softplus)


@triton.jit
def earlier_input(
    qkv: tensor,
    stride: tensor,
    slot: tensor,
    span: tensor,
    token: tensor,
    channel: tensor,
    wanted: tensor,
    SHAPE: constexpr,
) -> tensor:
    """The convolution's input at a token of the span, or before it if `token` is negative."""
    in_span = qkv + (tl.load(span + FIRST_ROW) + token) * stride
    in_ring = ring_row(slot, tl.load(span + CURSOR) + token, SHAPE)
    exists = wanted & (tl.load(span + START) + token >= 0)
    return tl.load(tl.where(token >= 0, in_span, in_ring) + channel, exists, 0.0)


@triton.jit
def convolve(
    qkv: tensor,
    stride: tensor,
    layer: tensor,
    slot: tensor,
    span: tensor,
    token: tensor,
    channel: tensor,
    wanted: tensor,
    SHAPE: constexpr,
) -> tensor:
    total = 0.0
    for tap in tl.static_range(SHAPE[3]):
        at = token + (tap + 1 - SHAPE[3])
        x = earlier_input(qkv, stride, slot, span, at, channel, wanted, SHAPE)
        total += x * tl.load(layer + (tap * channels_of(SHAPE) + channel))
    return total * sigmoid(total)


@triton.jit
def load_state(
    slot: tensor, span: tensor, head: tensor, journalled: tensor, value: tensor, SHAPE: constexpr
) -> tensor:
    """Columns `value` of a head's state, with the journal applied."""
    SIZE: constexpr = SHAPE[2]
    key = tl.arange(0, SIZE)[:, None]
    state = tl.load(slot + ((head * SIZE + key) * SIZE + value))
    state = tl.where(tl.load(span + START) > 0, state, 0.0)
    for token in range(journalled):
        entry = journal_in(slot, head, SHAPE) + token * (2 * SIZE + 32)
        state *= tl.load(entry + 2 * SIZE)
        state += tl.load(entry + key) * tl.load(entry + SIZE + value)
    return state


@triton.jit
def _first_token(count: tensor, SHORT: constexpr) -> tensor:
    """In a step that is not SHORT, the chunked kernels have done all but a span's last eight."""
    return count * 0 if SHORT else tl.maximum(count - SHORT_SPAN, 0)


@triton.jit
def _note(notes: tensor, row: tensor, head: tensor, SHAPE: constexpr) -> tensor:
    """Where `delta_steps` leaves a token's journal entry, and then what it read from the state."""
    return notes + (row * SHAPE[1] + head) * (3 * SHAPE[2] + 32)


@triton.jit
def delta_steps(
    program: tensor,
    after: "After",
    qkv: tensor,
    alphas: tensor,
    betas: tensor,
    layer: tensor,
    slots: tensor,
    spans: tensor,
    notes: tensor,
    slot_stride: tensor,
    stride: tensor,
    epsilon: tensor,
    SHAPE: constexpr,
    VALUES: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """A program takes VALUES columns of one head's state, for one span."""
    gdc_launch_dependents(ARCH)
    SIZE: constexpr = SHAPE[2]
    BLOCKS: constexpr = SIZE // VALUES
    head, number = program // BLOCKS % SHAPE[1], program // (BLOCKS * SHAPE[1])
    span = spans + number * RECORD
    slot = slots + tl.load(span + SLOT).to(tl.int64) * slot_stride
    count, first_row = tl.load(span + COUNT), tl.load(span + FIRST_ROW)
    first, each = _first_token(count, SHORT), tl.arange(0, SIZE)[:, None]
    own = program % BLOCKS * VALUES + tl.arange(0, VALUES)[None, :]
    at = (head * SIZE + each) * SIZE + own
    if first == 0:
        state = load_state(slot, span, head, tl.load(span + JOURNALLED), own, SHAPE)
    else:
        state = tl.load(slot + at)
    query, key, value = first_channels(layer, head, SHAPE)
    pair = tl.where(tl.arange(0, 2)[None, :] == 0, query, key) + each
    first_note = first_row if SHORT else number * SHORT_SPAN - first
    wait(after, ARCH)

    for token in range(first, count):
        if token == tl.maximum(count - SHORT_SPAN, 0):  # the journal starts here
            tl.store(slot + at, state)
        row = (first_row + token) * stride
        decay = tl.exp(log_decay(layer, head, tl.load(alphas + (row + head)), SHAPE))
        strength = sigmoid(tl.load(betas + (row + head)))
        both = convolve(qkv, stride, layer, slot, span, token, pair, True, SHAPE)
        v = convolve(qkv, stride, layer, slot, span, token, value + own, True, SHAPE)
        q, k = tl.split(both * tl.rsqrt(tl.sum(both * both, 0, keep_dims=True) + epsilon))

        state *= decay
        delta = strength * (v - tl.sum(state * k[:, None], 0, keep_dims=True))
        state += k[:, None] * delta
        read = tl.sum(state * q[:, None], 0, keep_dims=True) * SIZE**-0.5
        note = _note(notes, first_note + token, head, SHAPE)
        tl.store(note + SIZE + own, delta)
        tl.store(note + (2 * SIZE + 32) + own, read)
        if program % BLOCKS == 0:
            tl.store(note + tl.arange(0, SIZE), k)
            tl.store(note + 2 * SIZE, decay)


@triton.jit
def finish_steps(
    program: tensor,
    after: "After",
    qkv: tensor,
    gates: tensor,
    layer: tensor,
    slots: tensor,
    spans: tensor,
    notes: tensor,
    out: tensor,
    slot_stride: tensor,
    stride: tensor,
    epsilon: tensor,
    SHAPE: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """Norms and gates, and writes the journal and the ring, which `delta_steps` had to read.

    A span has a program for each head's worth of channels. The first ones also take a value head.
    """
    gdc_launch_dependents(ARCH)
    SIZE: constexpr = SHAPE[2]
    HEADS: constexpr = 2 * SHAPE[0] + SHAPE[1]
    head, number = program % HEADS, program // HEADS
    span = spans + number * RECORD
    slot = slots + tl.load(span + SLOT).to(tl.int64) * slot_stride
    count, first_row = tl.load(span + COUNT), tl.load(span + FIRST_ROW)
    first, journalled = _first_token(count, SHORT), tl.maximum(count - SHORT_SPAN, 0)
    group = tl.arange(0, SIZE // 32)[:, None]
    each = 32 * group + tl.arange(0, 32)[None, :]
    gain = tl.load(norm_weights(layer, SHAPE) + each)
    first_note = first_row if SHORT else number * SHORT_SPAN - first
    wait(after, ARCH)
    for token in range(first, tl.where(head < SHAPE[1], count, 0)):
        note = _note(notes, first_note + token, head, SHAPE)
        gate = tl.load(gates + ((first_row + token) * stride + head * SIZE + each))
        read = tl.load(note + (2 * SIZE + 32) + each)
        read *= tl.rsqrt(tl.sum(read * read) * (1.0 / SIZE) + epsilon) * gain
        values, place = read * gate * sigmoid(gate), head * (SIZE // 32) + group
        emit(out, first_row + token, place, values, group >= 0, SHAPE[1] * SIZE, SHORT)
        if token >= journalled:
            entry = journal_in(slot, head, SHAPE) + (token - journalled) * (2 * SIZE + 32)
            both = tl.arange(0, 2 * SIZE)
            tl.store(entry + both, tl.load(note + both))
            tl.store(entry + 2 * SIZE, tl.load(note + 2 * SIZE))

    for token in range(tl.maximum(journalled + 1 - SHAPE[3], 0), count):
        x = tl.load(qkv + ((first_row + token) * stride + head * SIZE + each))
        tl.store(ring_row(slot, tl.load(span + CURSOR) + token, SHAPE) + (head * SIZE + each), x)

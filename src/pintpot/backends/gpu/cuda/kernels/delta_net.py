"""Gated DeltaNet, token by token, for a short span or the last eight tokens of a long one.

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
from pintpot.backends.gpu.cuda.kernels.operands import emit, sigmoid
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents, gdc_wait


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
def delta_steps(
    qkv: tensor,
    gates: tensor,
    alphas: tensor,
    betas: tensor,
    layer: tensor,
    slots: tensor,
    spans: tensor,
    out: tensor,
    slot_stride: tensor,
    stride: tensor,
    epsilon: tensor,
    SHAPE: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """Grid: value heads, spans. The chunked kernels have done all but a span's last eight."""
    gdc_launch_dependents(ARCH)
    SIZE: constexpr = SHAPE[2]
    head, span = tl.program_id(0), spans + tl.program_id(1) * RECORD
    slot = slots + tl.load(span + SLOT).to(tl.int64) * slot_stride
    count, first_row = tl.load(span + COUNT), tl.load(span + FIRST_ROW)
    first = tl.maximum(count - SHORT_SPAN, 0)
    each = tl.arange(0, SIZE)
    journalled = tl.where(first == 0, tl.load(span + JOURNALLED), 0)
    at = (head * SIZE + each[:, None]) * SIZE + each[None, :]
    if first == 0:
        state = load_state(slot, span, head, journalled, each[None, :], SHAPE)
    else:
        state = tl.load(slot + at)
    query, key, value = first_channels(layer, head, SHAPE)
    # The fourth row only rounds the shape up to a power of two.
    part = tl.arange(0, 4)[:, None]
    channel = tl.where(part == 0, query, tl.where(part == 1, key, value)) + each[None, :]
    gain = tl.load(norm_weights(layer, SHAPE) + each)
    gdc_wait(ARCH)
    tl.store(slot + at, state)
    tl.debug_barrier()  # every thread has read the journal

    for token in range(first, count):
        row = (first_row + token) * stride
        gate = tl.load(gates + (row + head * SIZE + each))
        decay = tl.exp(log_decay(layer, head, tl.load(alphas + (row + head)), SHAPE))
        strength = sigmoid(tl.load(betas + (row + head)))
        mixed = convolve(qkv, stride, layer, slot, span, token, channel, part < 3, SHAPE)
        unit = tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + epsilon)
        mixed *= tl.where(part < 2, unit, 1.0)
        even, odd = tl.split(tl.reshape(tl.trans(mixed), (SIZE, 2, 2)))
        q, v = tl.split(even)
        k, _ = tl.split(odd)

        state *= decay
        delta = strength * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * delta[None, :]
        read = tl.sum(state * q[:, None], 0) * SIZE**-0.5
        entry = journal_in(slot, head, SHAPE) + (token - first) * (2 * SIZE + 32)
        tl.store(entry + each, k)
        tl.store(entry + SIZE + each, delta)
        tl.store(entry + 2 * SIZE, decay)

        read *= tl.rsqrt(tl.sum(read * read) * (1.0 / SIZE) + epsilon) * gain
        group = head * (SIZE // 32) + tl.arange(0, SIZE // 32)[:, None]
        values = tl.reshape(read * gate * sigmoid(gate), (SIZE // 32, 32))
        emit(out, first_row + token, group, values, group >= 0, SHAPE[1] * SIZE, SHORT)

    # Heads that share a key head write the same values, and none that another has yet to read.
    for token in range(tl.maximum(first + 1 - SHAPE[3], 0), count):
        x = tl.load(qkv + ((first_row + token) * stride + channel), part < 3)
        tl.store(ring_row(slot, tl.load(span + CURSOR) + token, SHAPE) + channel, x, part < 3)

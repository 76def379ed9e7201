"""Paged attention. All query heads of a KV head share each read, and the depth is split."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.codecs import head_bytes, is_rotated, read, write
from pintpot.backends.gpu.cuda.kernels.constants import (
    CELL,
    COUNT,
    FIRST_ROW,
    PAGE_TOKENS,
    RECORD,
    START,
)
from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.kv_quant import rotate
from pintpot.backends.gpu.cuda.kernels.operands import emit, sigmoid, to_half
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents, gdc_wait, sine_and_cosine
from pintpot.backends.gpu.cuda.kernels.windows import first_seen, page_at, span_of

LOWEST = constexpr(-1e30)


@triton.jit
def _norm_and_rope(
    heads: tensor,
    wanted: tensor,
    record: tensor,
    gains: tensor,
    rope: tensor,
    magnitude: tensor,
    epsilon: tensor,
    SIZE: constexpr,
    NORMED: constexpr,
    CODEC: constexpr,
    ARCH: constexpr,
) -> tensor:
    """`rope` is [3, SIZE] int64: each dimension's partner, axis, and turn in 2^-64 of a circle."""
    dimension = tl.arange(0, SIZE)[None, :]
    partner, axis = tl.load(rope + dimension), tl.load(rope + SIZE + dimension)
    position = tl.load(record + axis, wanted, 0).to(tl.int64)
    # Whole circles overflow away, so the angle is as exact at a million as at 1.
    turned = ((position * tl.load(rope + 2 * SIZE + dimension)) >> 32).to(tl.int32)
    sine, cosine = sine_and_cosine(turned.to(tl.float32) * (6.283185307179586 / 2**32), ARCH)
    own, other = tl.load(heads + dimension, wanted, 0.0), tl.load(heads + partner, wanted, 0.0)
    if NORMED:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) * (1.0 / SIZE) + epsilon)
        own *= scale * tl.load(gains + dimension)
        other *= scale * tl.load(gains + partner)
    out = (own * cosine + other * sine) * tl.where(partner != dimension, magnitude, 1.0)
    if is_rotated(CODEC):
        out = rotate(out, SIZE, False)
    return out


@triton.jit
def rope_and_cache(
    queries: tensor,
    keys: tensor,
    values: tensor,
    records: tensor,
    query_gains: tensor,
    key_gains: tensor,
    value_gains: tensor,
    rope: tensor,
    rope_queries: tensor,
    pages: tensor,
    overflow: tensor,
    spans: tensor,
    short_spans: tensor,
    all_spans: tensor,
    page_stride: tensor,
    stride: tensor,
    rows: tensor,
    magnitude: tensor,
    epsilon: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    GATED: constexpr,
    NORMED: constexpr,
    NORMED_VALUES: constexpr,
    WINDOW: constexpr,
    CODECS: constexpr,
    BLOCK: constexpr,
    ARCH: constexpr,
) -> None:
    """Norm and rope, and write to the pages. Grid: blocks of heads; queries, keys or values."""
    gdc_launch_dependents(ARCH)
    gdc_wait(ARCH)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dimension = tl.arange(0, SIZE)[None, :]
    if tl.program_id(1) == 0:
        row, head = index // HEADS, index % HEADS
        source = queries + (row * stride + head * (2 * SIZE if GATED else SIZE))
        record = records + row * RECORD
        out = _norm_and_rope(
            source, row < rows, record, query_gains, rope, magnitude, epsilon,
            SIZE, NORMED, CODECS[0], ARCH,
        )  # fmt: skip
        tl.store(rope_queries + (index * SIZE + dimension), to_half(out), row < rows)
    elif tl.program_id(0) * BLOCK < rows * KV_HEADS:
        row, head = index // KV_HEADS, index % KV_HEADS
        record = records + row * RECORD
        cell = tl.load(record + CELL, row < rows, -1)
        if WINDOW[0]:
            number = span_of(spans, all_spans, row)
            span = spans + number * RECORD
            page = (tl.load(span + START) + row - tl.load(span + FIRST_ROW)) // PAGE_TOKENS
            page = page_at(pages, overflow, page_stride, span, number - short_spans, page, WINDOW)
        else:
            page = pages + (cell // PAGE_TOKENS).to(tl.int64) * page_stride
        at, token, real = row * stride + head * SIZE, cell % PAGE_TOKENS, cell >= 0
        KEY_BYTES: constexpr = head_bytes(CODECS[0], SIZE)
        if tl.program_id(1) == 1:
            out = _norm_and_rope(
                keys + at, real, record, key_gains, rope, magnitude, epsilon,
                SIZE, NORMED, CODECS[0], ARCH,
            )  # fmt: skip
            write(page + head * KEY_BYTES, token, out, real, CODECS[0])
        else:
            page += KV_HEADS * KEY_BYTES + head * head_bytes(CODECS[1], SIZE)
            out = tl.load(values + (at + dimension), real, 0.0)
            if NORMED_VALUES:
                out *= tl.rsqrt(tl.sum(out * out, 1, keep_dims=True) * (1.0 / SIZE) + epsilon)
                out *= tl.load(value_gains + dimension)
            if is_rotated(CODECS[1]):
                out = rotate(out, SIZE, False)
            write(page, token, out, real, CODECS[1])


@triton.jit
def _split(span: tensor, splits: tensor, least: tensor, WINDOW: constexpr) -> tuple[tensor, tensor]:
    """The length of a split of what the span sees, and how many splits that takes."""
    start = tl.load(span + START)
    seen = start + tl.load(span + COUNT) - first_seen(start, PAGE_TOKENS, WINDOW)
    length = tl.maximum(tl.cdiv(seen, splits * PAGE_TOKENS) * PAGE_TOKENS, least)
    return length, tl.cdiv(seen, length)


@triton.jit
def attend(
    queries: tensor,
    pages: tensor,
    overflow: tensor,
    spans: tensor,
    tables: tensor,
    partials: tensor,
    weights: tensor,
    page_stride: tensor,
    table_length: tensor,
    scale: tensor,
    splits: tensor,
    least: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    CODECS: constexpr,
    QUERIES: constexpr,
    KEYS: constexpr,
    SKIPS_FIRST: constexpr,
    WINDOW: constexpr,
    ARCH: constexpr,
) -> None:
    """Grid: blocks of a span's tokens, the last and longest first; KV heads by splits; spans.

    Each split leaves its mean of the values in `partials`, and its weight's logarithm in `weights`.
    The softmax is in base 2, which `scale` allows for.
    """
    gdc_launch_dependents(ARCH)
    GROUP: constexpr = HEADS // KV_HEADS
    TOKENS: constexpr = QUERIES // GROUP
    span = spans + tl.program_id(2) * RECORD
    count, start = tl.load(span + COUNT), tl.load(span + START)
    first_token = (tl.num_programs(0) - 1 - tl.program_id(0)) * TOKENS
    kv_head, split = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS
    length, used = _split(span, splits, least, WINDOW)
    gdc_wait(ARCH)
    if (first_token < count) & (split < used):
        query = tl.arange(0, QUERIES)
        token, head = first_token + query // GROUP, kv_head * GROUP + query % GROUP
        real = ((token < count) & (query < TOKENS * GROUP))[:, None]
        row = tl.load(span + FIRST_ROW) + token
        dimension = tl.arange(0, SIZE)[None, :]
        at = (row * HEADS + head)[:, None] * SIZE + dimension
        q = tl.load(queries + at, real, 0.0)

        KEY_BYTES: constexpr = head_bytes(CODECS[0], SIZE)
        keys = kv_head * KEY_BYTES
        values = KV_HEADS * KEY_BYTES + kv_head * head_bytes(CODECS[1], SIZE)
        table = tables + tl.program_id(2) * table_length
        begin = first_seen(start, PAGE_TOKENS, WINDOW) + split * length
        end = tl.minimum(begin + length, start + tl.minimum(first_token + TOKENS, count))
        if WINDOW[0]:
            begin = tl.maximum(begin, first_seen(start + first_token, KEYS, WINDOW))
        highest = tl.full((QUERIES,), LOWEST, tl.float32)
        weight = tl.zeros((QUERIES,), tl.float32)
        total = tl.zeros((QUERIES, SIZE), tl.float32)
        for first in range(begin, end, KEYS):
            if WINDOW[0]:
                number = first // PAGE_TOKENS
                page = page_at(pages, overflow, page_stride, span, tl.program_id(2), number, WINDOW)
            else:
                page = pages + tl.load(table + first // PAGE_TOKENS).to(tl.int64) * page_stride
            k = read(page + keys, first % PAGE_TOKENS, KEYS, SIZE, CODECS[0], True, ARCH)
            scores = tl.dot(q, k) * scale
            key, own = first + tl.arange(0, KEYS)[None, :], (start + token)[:, None]
            visible = key <= own
            if SKIPS_FIRST:
                visible &= key > 0
            if WINDOW[0]:
                visible &= key > own - WINDOW[0]
            scores = tl.where(visible, scores, float("-inf"))
            raised = tl.maximum(highest, tl.max(scores, 1))
            shares, rescale = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
            highest, weight = raised, weight * rescale + tl.sum(shares, 1)
            v = read(page + values, first % PAGE_TOKENS, KEYS, SIZE, CODECS[1], False, ARCH)
            total = tl.dot(shares.to(tl.float16), v, total * rescale[:, None])

        weight = tl.maximum(weight, 1e-30)
        total *= (1.0 / weight)[:, None]
        partial = ((row * HEADS + head) * splits + split)[:, None]
        tl.store(partials + (partial * SIZE + dimension), total.to(tl.float16), real)
        tl.store(weights + partial, (highest + tl.log2(weight))[:, None], real)


@triton.jit
def merge_splits(
    program: tensor,
    after: "After",
    gates: tensor,
    sinks: tensor,
    spans: tensor,
    partials: tensor,
    weights: tensor,
    out: tensor,
    stride: tensor,
    splits: tensor,
    least: tensor,
    blocks: tensor,
    HEADS: constexpr,
    SIZE: constexpr,
    GATED: constexpr,
    SINKS: constexpr,
    WINDOW: constexpr,
    ROTATED: constexpr,
    SPLITS: constexpr,
    GROUPS: constexpr,
    SHORT: constexpr,
    ARCH: constexpr,
) -> None:
    """Each span has `blocks` programs, which take GROUPS groups of 32. SPLITS are read at once.

    If the values were ROTATED, a block is whole heads. The `sinks` are logarithms to base 2.
    """
    gdc_launch_dependents(ARCH)
    span = spans + program // blocks * RECORD
    count = tl.load(span + COUNT)
    _, used = _split(span, splits, least, WINDOW)
    index = program % blocks * GROUPS + tl.arange(0, GROUPS)[:, None]
    token, group = index // (HEADS * SIZE // 32), index % (HEADS * SIZE // 32)
    row, head, real = tl.load(span + FIRST_ROW) + token, group // (SIZE // 32), token < count
    dimension = group % (SIZE // 32) * 32 + tl.arange(0, 32)[None, :]
    wait(after, ARCH)
    highest = tl.load(sinks + head) if SINKS else tl.full((GROUPS, 1), LOWEST, tl.float32)
    weight = tl.full((GROUPS, 1), 1.0 if SINKS else 0.0, tl.float32)
    total = tl.zeros((GROUPS, 32), tl.float32)
    for first in range(0, used, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None, None]
        partial = ((row * HEADS + head) * splits)[None, :, :] + split
        wanted = real[None, :, :] & (split < used)
        logs = tl.load(weights + partial, wanted, float("-inf"))
        means = tl.load(partials + (partial * SIZE + dimension[None, :, :]), wanted, 0.0)
        raised = tl.maximum(highest, tl.max(logs, 0))
        shares, rescale = tl.exp2(logs - raised[None, :, :]), tl.exp2(highest - raised)
        highest, weight = raised, weight * rescale + tl.sum(shares, 0)
        total = total * rescale + tl.sum(shares * means, 0)
    total *= 1.0 / tl.maximum(weight, 1e-30)
    if ROTATED:
        total = rotate(total, SIZE, True)
    if GATED:
        gate = row * stride + head * (2 * SIZE) + SIZE + dimension
        total *= sigmoid(tl.load(gates + gate, real, 0.0))
    emit(out, row, group, total, real, HEADS * SIZE, SHORT)

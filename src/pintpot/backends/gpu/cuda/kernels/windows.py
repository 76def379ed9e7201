"""Where a layer with a sliding window has its pages: see `ops.Attention.ring_pages`.

WINDOW is (tokens, pages in the ring, bytes of a page), or zeros for a layer that has none.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.constants import (
    COUNT,
    FIRST_ROW,
    PAGE_TOKENS,
    RECORD,
    SHORT_SPAN,
    SLOT,
    START,
)


@triton.jit
def first_seen(index: tensor, STEP: constexpr, WINDOW: constexpr) -> tensor:
    """The first cache index that a query sees, rounded down to a multiple of STEP."""
    return tl.maximum(index + 1 - WINDOW[0], 0) // STEP * STEP if WINDOW[0] else 0


@triton.jit
def _in_ring(
    rings: tensor, slot_stride: tensor, span: tensor, page: tensor, WINDOW: constexpr
) -> tensor:
    return rings + tl.load(span + SLOT).to(tl.int64) * slot_stride + page % WINDOW[1] * WINDOW[2]


@triton.jit
def page_at(
    rings: tensor,
    overflow: tensor,
    slot_stride: tensor,
    span: tensor,
    number: tensor,
    page: tensor,
    WINDOW: constexpr,
) -> tensor:
    """A page of the sequence, during a step. `number` is the span's among the long ones."""
    later = page - tl.load(span + START) // PAGE_TOKENS - 1
    apart = tl.load(span + FIRST_ROW) // PAGE_TOKENS + number + later
    overflows = (tl.load(span + COUNT) > SHORT_SPAN) & (later >= 0)
    in_ring = _in_ring(rings, slot_stride, span, page, WINDOW)
    return tl.where(overflows, overflow + apart * WINDOW[2], in_ring)


@triton.jit
def span_of(spans: tensor, count: tensor, row: tensor) -> tensor:
    """The number of each row's span. A row that only pads the step gets the last one's."""
    number = tl.zeros_like(row)
    for later in range(1, count):
        number += (row >= tl.load(spans + later * RECORD + FIRST_ROW)).to(tl.int32)
    return number


@triton.jit
def keep_window(
    rings: tensor,
    overflow: tensor,
    spans: tensor,
    slot_stride: tensor,
    WINDOW: constexpr,
    BLOCK: constexpr,
) -> None:
    """Copies a long span's last pages into the ring. Grid: blocks of a page, pages, long spans."""
    span = spans + tl.program_id(2) * RECORD
    start = tl.load(span + START)
    page = (start + tl.load(span + COUNT) - 1) // PAGE_TOKENS - tl.program_id(1)
    if page > start // PAGE_TOKENS:
        source = page_at(rings, overflow, slot_stride, span, tl.program_id(2), page, WINDOW)
        target = _in_ring(rings, slot_stride, span, page, WINDOW)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < WINDOW[2]), at < WINDOW[2])

"""A step's shape, which picks its recording, and the tables that say everything else about it."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Capacity, Span, pages_for

EXACT_ROWS = 8
"""Each count of rows up to this has a recording of its own. More are rounded up."""

MATVEC_ROWS = 32
"""Up to this many rows go through the matvec, and more through the GEMM."""


class StepShape(NamedTuple):
    rows: int  # rounded up, as is `outputs`
    outputs: int
    short_spans: int
    longest_short: int  # rounded up to 2, 4 or 8
    long_spans: int
    drafts: bool = False  # it goes through the MTP layer, not the model
    full_vocab: bool = False  # and through the whole head
    sampling: int = 0  # if not 0, it sends a few tokens and no logits: see `sampling_pass.py`

    @classmethod
    def of_draft(cls, rows: int, full_vocab: bool) -> "StepShape":
        return cls(rows, rows, rows, 2, 0, drafts=True, full_vocab=full_vocab)

    @classmethod
    def of(cls, spans: Sequence[Span], capacity: Capacity) -> "StepShape":
        counts, outputs = [len(span.tokens) for span in spans], sum(span.outputs for span in spans)
        return cls.of_counts(counts, outputs, capacity)

    @classmethod
    def of_counts(cls, counts: Sequence[int], outputs: int, capacity: Capacity) -> "StepShape":
        short = [count for count in counts if count <= SHORT_SPAN]
        return cls(
            _rounded(sum(counts), capacity.step_tokens),
            _rounded(outputs, capacity.step_outputs),
            len(short),
            power_of_two(max([2, *short])),
            len(counts) - len(short),
        )

    @property
    def spans(self) -> int:
        return self.short_spans + self.long_spans


def _rounded(rows: int, most: int) -> int:
    if rows <= EXACT_ROWS:
        return rows
    return min(power_of_two(rows) if rows <= 256 else cdiv(rows, 256) * 256, most)


def largest_shapes(capacity: Capacity) -> set[StepShape]:
    """No step needs more scratch space than one of these."""
    spans = capacity.step_spans
    sizes = [
        (min(most, MATVEC_ROWS), most) for most in (capacity.step_tokens, capacity.step_outputs)
    ]
    return {
        StepShape(rows, min(outputs, rows), spans, SHORT_SPAN, spans if rows > SHORT_SPAN else 0)
        for rows, outputs in product(*sizes)
    }


def usual_shapes(capacity: Capacity) -> Iterator[StepShape]:
    """Enough to name the kernels that serving needs. Others are compiled when first met."""
    for rows in (1, 2, 4, 8):
        if rows <= capacity.step_tokens:
            yield StepShape(rows, min(rows, capacity.step_outputs), 1, max(rows, 2), 0)
    for rows in {_rounded(16 << n, capacity.step_tokens) for n in range(13)}:
        if rows > SHORT_SPAN:
            yield StepShape(rows, 1, 0, 2, 1)
            yield StepShape(rows, min(2, capacity.step_outputs), 1, 2, 1)
            # Several requests, each checking a full draft.
            if rows <= _rounded(SHORT_SPAN * capacity.step_spans, capacity.step_tokens):
                outputs = min(rows, capacity.step_outputs)
                yield StepShape(rows, outputs, min(rows, capacity.step_spans), 2, 0)


class TableOffsets(NamedTuple):
    """Where each table starts, in int32s. Before them come the counts of rows and of outputs."""

    spans: int
    rows: int
    picks: int  # each output's row
    pages: int  # a page table of `capacity.pages` entries for each span
    end: int

    @classmethod
    def of(cls, shape: StepShape, capacity: Capacity) -> "TableOffsets":
        rows = tables.RECORD * (1 + shape.spans)
        picks = rows + tables.RECORD * shape.rows
        pages = picks + cdiv(shape.outputs, 4) * 4
        end = cdiv(pages + shape.spans * table_length(capacity), 64) * 64
        return cls(tables.RECORD, rows, picks, pages, end)


def table_length(capacity: Capacity) -> int:
    return cdiv(capacity.pages, 4) * 4


class Journal(NamedTuple):
    """What the host knows of a slot."""

    tokens: int = 0  # in the journal
    cursor: int = 0  # where the next token goes in the convolution's ring


def write_tables(
    out: NDArray[np.int32],
    at: TableOffsets,
    spans: Sequence[Span],
    journals: Sequence[Journal],
    capacity: Capacity,
) -> None:
    """`journals` has one entry for each span."""
    records = out[at.rows : at.picks].reshape(-1, tables.RECORD)
    records[:, tables.CELL :] = -1
    row = chunk = 0
    ends = {}
    order = sorted(range(len(spans)), key=lambda index: len(spans[index].tokens) > SHORT_SPAN)
    for number, index in enumerate(order):
        span, journal = spans[index], journals[index]
        count, first = len(span.tokens), at.spans + number * tables.RECORD
        out[first : first + 7] = row, count, span.start, span.slot, *journal, chunk
        used, first = pages_for(span.start + count), at.pages + number * table_length(capacity)
        out[first : first + used] = span.pages[:used]
        own, indices = records[row : row + count], np.arange(span.start, span.start + count)
        own[:, :3] = indices[:, None] if span.positions is None else span.positions
        pages = span.pages[indices // PAGE_TOKENS]
        own[:, tables.CELL] = pages * PAGE_TOKENS + indices % PAGE_TOKENS
        for tokens, target in span.snapshots:
            own[tokens - 1, tables.SNAPSHOT] = target
        chunk += cdiv(max(count - SHORT_SPAN, 0), tables.CHUNK)
        row = ends[index] = row + count
    picks = [r for i, span in enumerate(spans) for r in range(ends[i] - span.outputs, ends[i])]
    out[at.picks : at.pages] = 0
    out[at.picks : at.picks + len(picks)] = picks
    out[0], out[tables.OUTPUTS] = row, len(picks)

"""A back end whose logits hash exactly what its pages and slots hold.

Any fault in paging or snapshots changes the output, and any breach of the step's contract raises.
"""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot.core.step import (
    EMBEDDED,
    PAGE_TOKENS,
    SHORT_SPAN,
    Capacity,
    Draft,
    Span,
)


def successor(token: int) -> int:
    return (token + 1) % 23


class HashBackend:
    """With `rounding`, results also depend on how long spans were cut, as real ones do.

    `bias` is added to the logit of the last token's `successor`, which makes the text guessable.
    With `mtp`, it drafts by `draft_token`. With `lends_pages`, it overwrites those that are freed.
    """

    vocab_size = 50
    state_format = "hash"
    uses_top_k = False
    page_bytes = 8 * PAGE_TOKENS

    def __init__(
        self,
        capacity: Capacity,
        recurrent: bool = True,
        rounding: bool = False,
        alignment: int = 0,
        bias: float = 0,
        mtp: bool = False,
        lends_pages: bool = False,
    ) -> None:
        self.lends_pages = lends_pages
        self.bias = bias
        self.draft_token = successor
        self.confidence = 0.95
        self.rare_tokens = range(40, 50) if mtp else None
        self.drafted: list[tuple[list[int], bool]] = []  # each call's counts, and `full_vocab`
        self.slot_bytes = 64 * self.page_bytes * recurrent  # in the real model's proportion
        self.snapshot_alignment = alignment
        self.capacity = capacity
        self.recurrent = recurrent
        self.steps: list[list[Span]] = []
        self.seconds = 0.0  # by a clock of its own
        self.step_seconds = 2**-10
        self.token_cost = 1 / 16  # as a share of that, as is the next
        self.pass_cost = 1 / 8
        self.before_step: Callable[[], object] = lambda: None
        self.pages = np.full((capacity.pages, PAGE_TOKENS), -1, np.int64)
        self._rounding = rounding
        # Each slot's states, the current one last: those before it are where it can be rewound to.
        self._slots = [[-1 - slot] for slot in range(capacity.slots)]

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        self.before_step()
        self._check(spans)
        self.steps.append(list(spans))
        tokens = sum(len(span.tokens) for span in spans)
        self.seconds += self.step_seconds * (1 + tokens * self.token_cost)
        rows = [row for span in spans for row in self._run(span)]
        return np.array(rows, np.float32).reshape(-1, self.vocab_size)

    def draft(
        self,
        spans: Sequence[Span],
        counts: Sequence[int],
        floor: float = 0,
        full_vocab: bool = False,
    ) -> list[Draft]:
        assert self.rare_tokens is not None
        self.drafted.append((list(counts), full_vocab))
        self.seconds += self.step_seconds * self.pass_cost * max(counts)
        drafts = []
        for span, count in zip(spans, counts, strict=True):
            (token,) = span.tokens.tolist()
            assert span.start > 0
            for index in range(span.start, span.start + count + 1):
                self.pages[span.pages[index // PAGE_TOKENS], index % PAGE_TOKENS] = -2
            if self.confidence < floor:
                count = 1
            tokens = [token := self.draft_token(token) for _ in range(count)]
            drafts.append(
                Draft(np.array(tokens, np.int32), np.full(count, self.confidence, np.float32))
            )
        return drafts

    def free_pages(self, pages: NDArray[np.int32]) -> None:
        self.pages[pages] = -3

    def copy_page(self, source: int, target: int) -> None:
        self.pages[target] = self.pages[source]

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = list(self._slots[source])

    def rewind(self, slot: int, tokens: int) -> None:
        if not 0 < tokens < len(self._slots[slot]):
            raise ValueError(f"slot {slot} cannot go back {tokens} tokens")
        del self._slots[slot][-tokens:]

    def export_page(self, page: int, out: np.ndarray) -> None:
        out[:] = self.pages[page].view(np.uint8)

    def import_page(self, page: int, data: np.ndarray) -> None:
        self.pages[page] = data.view(np.int64)

    def export_slot(self, slot: int, out: np.ndarray) -> None:
        assert len(out) == self.slot_bytes
        states = self._slots[slot]
        out[:] = 0
        out.view(np.int64)[: len(states) + 1] = [len(states), *states]

    def import_slot(self, slot: int, data: np.ndarray) -> None:
        words = data.view(np.int64)
        self._slots[slot] = words[1 : 1 + words[0]].tolist()

    def close(self) -> None:
        pass

    def _check(self, spans: Sequence[Span]) -> None:
        assert 0 < len(spans) <= self.capacity.step_spans
        assert sum(len(span.tokens) for span in spans) <= self.capacity.step_tokens
        assert sum(span.outputs for span in spans) <= self.capacity.step_outputs
        slots = [span.slot for span in spans] + [s for span in spans for _, s in span.snapshots]
        assert len(set(slots)) == len(slots)
        pages = [page for span in spans for page in span.pages.tolist()]
        for span in spans:
            assert len(span.tokens) >= max(1, span.outputs)
            assert EMBEDDED <= span.tokens.min() <= span.tokens.max() < self.vocab_size
            embedded = 0 if span.embeddings is None else len(span.embeddings)
            assert (span.tokens == EMBEDDED).sum() == embedded
            for count, _ in span.snapshots:
                assert 0 < count <= len(span.tokens) - SHORT_SPAN
                assert count % self.snapshot_alignment == 0
            assert all(pages.count(page) == 1 for page in span.pages[span.start // PAGE_TOKENS :])

    def _run(self, span: Span) -> list[np.ndarray]:
        cut = len(span.tokens) if self._rounding and len(span.tokens) > SHORT_SPAN else 0
        states = [self._slots[span.slot][-1] if span.start else 0]
        for index, token in enumerate(_inputs(span), span.start):
            page, offset = divmod(index, PAGE_TOKENS)
            self.pages[span.pages[page], offset] = hash((index, token, cut))
            states.append(hash((states[-1], token)) if self.recurrent else 0)
        self._slots[span.slot] = states[-SHORT_SPAN - 1 :]
        for count, target in span.snapshots:
            self._slots[target] = [states[count]]
        first = len(span.tokens) - span.outputs + 1
        return [self._logits(span, count, states[count]) for count in range(first, len(states))]

    def _logits(self, span: Span, count: int, state: int) -> np.ndarray:
        held = self.pages[span.pages].ravel()[: span.start + count]
        seed = [zlib.crc32(held.tobytes()), state % 2**64]
        logits = np.random.default_rng(seed).normal(size=self.vocab_size)
        logits[successor(int(span.tokens[count - 1]))] += self.bias
        return logits


def _inputs(span: Span) -> list[int]:
    """One number for each token, its embedding and its position."""
    inputs = span.tokens.tolist()
    if span.embeddings is not None:
        for at, row in zip(np.flatnonzero(span.tokens == EMBEDDED), span.embeddings, strict=True):
            inputs[at] = zlib.crc32(row.tobytes())
    for at, position in enumerate([] if span.positions is None else span.positions.tolist()):
        if position != [span.start + at] * 3:
            inputs[at] = hash((inputs[at], *position))
    return inputs

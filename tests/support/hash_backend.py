"""A back end whose logits hash exactly what its pages and slots hold.

Any fault in paging or snapshots changes the output, and any breach of the step's contract raises.
"""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from pintpot.step import PAGE_TOKENS, SHORT_SPAN, Capacity, Span


class HashBackend:
    """With `rounding`, results also depend on how long spans were cut, as real ones do."""

    vocab_size = 50
    state_format = "hash"
    rare_tokens = None
    page_bytes = 8 * PAGE_TOKENS

    def __init__(
        self, capacity: Capacity, recurrent: bool = True, rounding: bool = False, grain: int = 0
    ) -> None:
        self.slot_bytes = 64 * self.page_bytes * recurrent  # in the real model's proportion
        self.snapshot_grain = grain
        self.capacity = capacity
        self.recurrent = recurrent
        self.steps: list[list[Span]] = []
        self.seconds = 0.0  # by a clock of its own
        self.step_seconds = 2**-10  # and as much again for each 16 tokens
        self.before_step: Callable[[], object] = lambda: None
        self.pages = np.full((capacity.pages, PAGE_TOKENS), -1, np.int64)
        self._rounding = rounding
        # Each slot's states, the current one last: those before it are where it can be rewound to.
        self._slots = [[-1 - slot] for slot in range(capacity.slots)]

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        self.before_step()
        self._check(spans)
        self.steps.append(list(spans))
        self.seconds += self.step_seconds * (1 + sum(len(span.tokens) for span in spans) / 16)
        rows = [row for span in spans for row in self._run(span)]
        return np.array(rows, np.float32).reshape(-1, self.vocab_size)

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
        slots = [span.slot for span in spans] + [s for span in spans for _, s in span.snapshots]
        assert len(set(slots)) == len(slots)
        pages = [page for span in spans for page in span.pages.tolist()]
        for span in spans:
            assert len(span.tokens) > 0
            for count, _ in span.snapshots:
                assert 0 < count <= len(span.tokens) - SHORT_SPAN
                assert count % self.snapshot_grain == 0
            assert all(pages.count(page) == 1 for page in span.pages[span.start // PAGE_TOKENS :])

    def _run(self, span: Span) -> list[np.ndarray]:
        cut = len(span.tokens) if self._rounding and len(span.tokens) > SHORT_SPAN else 0
        states = [self._slots[span.slot][-1] if span.start else 0]
        for index, token in enumerate(span.tokens.tolist(), span.start):
            page, offset = divmod(index, PAGE_TOKENS)
            self.pages[span.pages[page], offset] = hash((index, token, cut))
            states.append(hash((states[-1], token)) if self.recurrent else 0)
        self._slots[span.slot] = states[-SHORT_SPAN - 1 :]
        for count, target in span.snapshots:
            self._slots[target] = [states[count]]
        if not span.outputs:
            return []
        held = self.pages[span.pages].ravel()[: span.start + len(span.tokens)]
        seed = [zlib.crc32(held.tobytes()), states[-1] % 2**64]
        return [np.random.default_rng(seed).normal(size=self.vocab_size)]

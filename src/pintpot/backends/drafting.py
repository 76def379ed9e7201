"""`step.Backend.draft`, over whichever back end runs the MTP layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from pintpot.core.ops import Drafter, Floats
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Backend, Capacity, Draft, Span
from pintpot.core.tensor import Tensor


class DraftingBackend(Backend, Protocol):
    """A back end that inherits from this supplies the first two methods, and gets `draft`."""

    def last_hidden(self, slot: int) -> Floats:
        """The model's hidden state after the slot's last token."""

    def mtp_forward(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, Floats]:
        """For spans of one token and one output: the layer's states, and the logits of `heads`.

        Both may be overwritten by the next call.
        """

    def mtp_predict(
        self, spans: Sequence[Span], previous: Floats, full_vocab: bool
    ) -> tuple[Floats, list[tuple[int, float]]]:
        """As `mtp_forward`, with only each row's `likeliest` column and its probability."""
        states, logits = self.mtp_forward(spans, previous, full_vocab)
        return states, [likeliest(row) for row in logits]

    def draft(
        self,
        spans: Sequence[Span],
        counts: Sequence[int],
        floor: float = 0,
        full_vocab: bool = False,
    ) -> list[Draft]:
        rare = self.rare_tokens
        if rare is None:
            raise ValueError("invalid draft: the model has no MTP layer loaded")
        for span, count in zip(spans, counts, strict=True):
            if len(span.tokens) != 1 or span.start < 1 or count < 0:
                raise ValueError("invalid draft: it starts from one token, which is not the first")
            if span.start + count > len(span.pages) * PAGE_TOKENS:
                raise ValueError("invalid draft: a span has too few pages")
        tokens: list[list[int]] = [[] for _ in spans]
        chances: list[list[float]] = [[] for _ in spans]
        wanting = [index for index, count in enumerate(counts) if count]
        size = max_rows(self.capacity)
        for first in range(0, len(wanting), size):
            batch = wanting[first : first + size]
            live = {i: replace(spans[i], outputs=1, as_long=False) for i in batch}
            previous = np.stack([self.last_hidden(span.slot) for span in live.values()])
            while live:
                states, best = self.mtp_predict(list(live.values()), previous, full_vocab)
                going_on = []
                for row, (index, span) in enumerate(list(live.items())):
                    token, chance = best[row]
                    token += 0 if full_vocab or token < rare.start else len(rare)
                    tokens[index].append(token)
                    chances[index].append(chance)
                    if len(tokens[index]) < counts[index] and np.prod(chances[index]) >= floor:
                        live[index] = _after(span, token)
                        going_on.append(row)
                    else:
                        del live[index]
                previous = states[going_on]
        return [
            Draft(np.array(own, np.int32), np.array(their, np.float32))
            for own, their in zip(tokens, chances, strict=True)
        ]


def max_rows(capacity: Capacity) -> int:
    """Of one call of `mtp_forward`."""
    limits = SHORT_SPAN, capacity.step_tokens, capacity.step_spans, capacity.step_outputs
    return max(min(limits), 1)


def heads(drafter: Drafter, full_vocab: bool) -> dict[range, Tensor]:
    """The parts of the head that a pass reads, in the order of its logits."""
    size, rare = drafter.head.shape[0], drafter.rare
    parts = [range(size)] if full_vocab else [range(rare.start), range(rare.stop, size)]
    return {part: drafter.head.rows(part.start, part.stop) for part in parts if part}


def likeliest(logits: Floats, weights: Floats | None = None) -> tuple[int, float]:
    """The best one's index and probability. Each stands for its weight of equal logits."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):  # damaged weights cost only their drafts
        return best, 0.0
    masses = np.exp(logits - logits[best])
    return best, 1 / float(masses.sum() if weights is None else masses @ weights)


def _after(span: Span, token: int) -> Span:
    positions = (
        None if span.positions is None else np.full_like(span.positions, span.positions.max() + 1)
    )
    tokens = np.array([token], np.int32)
    return Span(tokens, span.start + 1, span.pages, span.slot, positions=positions)

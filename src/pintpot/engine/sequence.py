"""One request's tokens, and how far the back end has computed them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pintpot.core.step import EMBEDDED, SHORT_SPAN, Span
from pintpot.engine.context_shift import History
from pintpot.engine.images import Embeddings
from pintpot.engine.pool import Ids
from pintpot.engine.prefix_cache.blocks import SnapshotKind
from pintpot.engine.request import Pooler

SnapshotPoints = dict[int, SnapshotKind]  # where snapshots are wanted, in order, and why


class PendingSnapshot(NamedTuple):
    """A snapshot that the back end takes inside a span."""

    position: int
    kind: SnapshotKind
    slot: int


class Sequence:
    def __init__(self, prompt: History, room: int, use_cache: bool, wants_logits: bool) -> None:
        self.use_cache = use_cache
        self.wants_logits = wants_logits
        self.scoring = False  # whether it wants logits after every token of its prompt
        self.pooler: Pooler | None = None
        self.restart(prompt, room)

        # These hold while it runs.
        self.pages: Ids = np.empty(0, np.int32)
        self.slot = 0
        self.computed = 0  # tokens that its pages and slot hold
        self.earliest = 0  # the shortest prefix that its slot can be rewound to
        self.inserted = 0  # how many tokens' pages are in the radix tree
        self.snapshot_points: SnapshotPoints = {}
        self.next_periodic = 0  # where the next periodic snapshot is
        self.pending: list[PendingSnapshot] = []
        self.embeddings: dict[int, Embeddings] = {}  # of the next chunk's images, by start

        self.cached_tokens = 0
        self.reuse = ""  # for the log: why no more were cached
        self.admitted_at: float | None = None
        self.preempted = False
        self.overtaken = 0  # how many later requests started before it

    def restart(self, prompt: History, room: int) -> None:
        """Take these as its prompt, with room to append to it. Only while it is not running."""
        self.prompt_length = self.length = len(prompt.tokens)
        self.boundaries = prompt.boundaries
        self.images = prompt.images
        self._buffer = np.empty(self.length + room, np.int32)
        self._buffer[: self.length] = prompt.tokens

    @property
    def history(self) -> History:
        return History(self.tokens, self.boundaries, self.images)

    @property
    def tokens(self) -> Ids:
        return self._buffer[: self.length]

    @property
    def prefilling(self) -> bool:
        return self.computed < self.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether the token that was sampled last is all that it has left to compute."""
        return self.prompt_length <= self.computed == self.length - 1

    @property
    def draft_room(self) -> int:
        """How many drafts a step may verify without passing its last token, or a snapshot."""
        room = len(self._buffer) - self.length - 1
        return max(0, min(room, self.next_periodic - self.length) if self.next_periodic else room)

    def append(self, token: int) -> None:
        self._buffer[self.length] = token
        self.length += 1

    def span(self, count: int, as_long: bool) -> Span:
        start, end = self.computed, self.computed + count
        outputs = count if self.scoring else int(end == self.length and self.wants_logits)
        if self.pooler:
            outputs = count if self.pooler.every_token else int(end == self.length)
        snapshots = tuple((each.position - start, each.slot) for each in self.pending)
        tokens = self._buffer[start:end]
        positions = self.images.positions(start, end)
        embeddings = None if positions is None else self._take_embeddings(start, end)
        if embeddings is not None:
            tokens = np.maximum(tokens, EMBEDDED)
        return Span(
            tokens, start, self.pages, self.slot, outputs, positions, embeddings, snapshots, as_long
        )

    def with_drafts(self, span: Span, drafts: list[int]) -> Span:
        """Its span of one token, with these after it."""
        tokens = np.array([span.tokens[0], *drafts], np.int32)
        positions = self.images.positions(span.start, span.start + len(tokens))
        return replace(
            span, tokens=tokens, pages=self.pages, outputs=len(tokens), positions=positions
        )

    def span_after(self, span: Span) -> Span:
        """The one after its span of one token. Its own token is not known yet."""
        start = span.start + 1
        positions = self.images.positions(start, start + 1)
        return Span(span.tokens, start, self.pages, self.slot, positions=positions)

    def advance(self, count: int) -> None:
        self.computed += count
        self.earliest = self.computed - min(count, SHORT_SPAN)

    def _take_embeddings(self, start: int, end: int) -> Embeddings | None:
        parts = []
        for image in self.images.within(start, end):
            whole = self.embeddings[image.start]
            parts.append(whole[max(0, start - image.start) : end - image.start])
            if image.end <= end:
                del self.embeddings[image.start]
        return np.concatenate(parts) if parts else None

"""One request's tokens, and how far the back end has read them."""

from typing import NamedTuple

import numpy as np

from pintpot.engine.cache.blocks import Kind
from pintpot.engine.pictures import Embeddings, Gallery
from pintpot.engine.pool import Ids
from pintpot.engine.request import Picture
from pintpot.engine.shift import History
from pintpot.step import EMBEDDED, SHORT_SPAN, Span


class Pending(NamedTuple):
    """A snapshot that the back end takes inside a span."""

    position: int
    kind: Kind
    slot: int


class Sequence:
    def __init__(self, prompt: History, room: int, use_cache: bool, wants_logits: bool) -> None:
        self.use_cache = use_cache
        self.wants_logits = wants_logits
        self.restart(prompt, room)

        # These hold while it runs.
        self.pages: Ids = np.empty(0, np.int32)
        self.slot = 0
        self.read = 0  # tokens that its pages and slot hold
        self.earliest = 0  # the shortest prefix that its slot can be rewound to
        self.published = 0  # how far the cache knows its pages
        self.marks: dict[int, Kind] = {}  # where snapshots are wanted, in order
        self.due = 0  # where the next regular one is
        self.pending: list[Pending] = []
        self.half_read: tuple[Picture, Embeddings] | None = None

        self.cached_tokens = 0
        self.admitted_at: float | None = None
        self.preempted = False
        self.overtaken = 0  # how many later requests started before it

    def restart(self, prompt: History, room: int) -> None:
        """Take these as its prompt, with room to append to it. Only while it is not running."""
        self.prompt_length = self.length = len(prompt.tokens)
        self.boundaries = prompt.boundaries
        self.pictures = prompt.pictures
        self._buffer = np.empty(self.length + room, np.int32)
        self._buffer[: self.length] = prompt.tokens

    @property
    def history(self) -> History:
        return History(self.tokens, self.boundaries, self.pictures)

    @property
    def tokens(self) -> Ids:
        return self._buffer[: self.length]

    @property
    def prefilling(self) -> bool:
        return self.read < self.prompt_length

    def append(self, token: int) -> None:
        self._buffer[self.length] = token
        self.length += 1

    def span(self, count: int, as_long: bool, gallery: Gallery) -> Span:
        """Raises PictureError."""
        start, end = self.read, self.read + count
        outputs = int(end == self.length and self.wants_logits)
        snapshots = tuple((each.position - start, each.slot) for each in self.pending)
        tokens = self._buffer[start:end]
        positions = self.pictures.positions(start, end)
        embeddings = None if positions is None else self._embeddings(start, end, gallery)
        if embeddings is not None:
            tokens = np.maximum(tokens, EMBEDDED)
        return Span(
            tokens, start, self.pages, self.slot, outputs, positions, embeddings, snapshots, as_long
        )

    def advance(self, count: int) -> None:
        self.read += count
        self.earliest = self.read - min(count, SHORT_SPAN)

    def _embeddings(self, start: int, end: int, gallery: Gallery) -> Embeddings | None:
        parts = []
        for picture in self.pictures.within(start, end):
            held, self.half_read = self.half_read, None
            whole = held[1] if held and held[0] is picture else gallery.embeddings(picture)
            parts.append(whole[max(0, start - picture.start) : end - picture.start])
            if picture.end > end:
                self.half_read = picture, whole
        return np.concatenate(parts) if parts else None

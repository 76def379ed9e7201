"""One request's tokens, and how far the back end has read them."""

from typing import NamedTuple

import numpy as np

from pintpot.engine.cache.blocks import Kind
from pintpot.engine.pool import Ids
from pintpot.step import SHORT_SPAN, Span


class Pending(NamedTuple):
    """A snapshot that the back end takes inside a span."""

    position: int
    kind: Kind
    slot: int


class Sequence:
    def __init__(
        self, prompt: Ids, room: int, use_cache: bool, boundaries: list[int], wants_logits: bool
    ) -> None:
        self.use_cache = use_cache
        self.wants_logits = wants_logits
        self.restart(prompt, room, boundaries)

        # These hold while it runs.
        self.pages: Ids = np.empty(0, np.int32)
        self.slot = 0
        self.read = 0  # tokens that its pages and slot hold
        self.earliest = 0  # the shortest prefix that its slot can be rewound to
        self.published = 0  # how far the cache knows its pages
        self.marks: dict[int, Kind] = {}  # where snapshots are wanted, in order
        self.due = 0  # where the next regular one is
        self.pending: list[Pending] = []

        self.cached_tokens = 0
        self.admitted_at: float | None = None
        self.preempted = False
        self.overtaken = 0  # how many later requests started before it

    def restart(self, prompt: Ids, room: int, boundaries: list[int]) -> None:
        """Take these as its prompt, with room to append to it. Only while it is not running."""
        self.prompt_length = self.length = len(prompt)
        self.boundaries = boundaries  # in order
        self._buffer = np.empty(len(prompt) + room, np.int32)
        self._buffer[: len(prompt)] = prompt

    @property
    def tokens(self) -> Ids:
        return self._buffer[: self.length]

    @property
    def prefilling(self) -> bool:
        return self.read < self.prompt_length

    def append(self, token: int) -> None:
        self._buffer[self.length] = token
        self.length += 1

    def span(self, count: int, as_long: bool) -> Span:
        start, end = self.read, self.read + count
        outputs = int(end == self.length and self.wants_logits)
        snapshots = tuple((each.position - start, each.slot) for each in self.pending)
        tokens = self._buffer[start:end]
        return Span(
            tokens, start, self.pages, self.slot, outputs, snapshots=snapshots, as_long=as_long
        )

    def advance(self, count: int) -> None:
        self.read += count
        self.earliest = self.read - min(count, SHORT_SPAN)

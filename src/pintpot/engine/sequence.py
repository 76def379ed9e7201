"""One request's tokens, and how far the back end has read them."""

import numpy as np

from pintpot.engine.pool import Ids
from pintpot.step import SHORT_SPAN, Span


class Sequence:
    def __init__(self, prompt: Ids, max_tokens: int, use_cache: bool) -> None:
        self.prompt_length = self.length = len(prompt)
        self.max_tokens = max_tokens
        self.use_cache = use_cache
        self._buffer = np.empty(len(prompt) + max_tokens, np.int32)
        self._buffer[: len(prompt)] = prompt

        # These hold while it runs.
        self.pages: Ids = np.empty(0, np.int32)
        self.slot = 0
        self.read = 0  # tokens that its pages and slot hold
        self.earliest = 0  # the shortest prefix that its slot can be rewound to

        self.cached_tokens = 0
        self.admitted_at: float | None = None

    @property
    def tokens(self) -> Ids:
        return self._buffer[: self.length]

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def prefilling(self) -> bool:
        return self.read < self.prompt_length

    def append(self, token: int) -> None:
        self._buffer[self.length] = token
        self.length += 1

    def next_count(self, ubatch_size: int) -> int:
        """How many tokens to read next. Other cuts round differently, so load has no say."""
        if not self.prefilling:
            # More than one only after pre-emption: short spans give the bits that decoding gave.
            return min(self.length - self.read, SHORT_SPAN)
        left = self.prompt_length - self.read
        if left > ubatch_size >= SHORT_SPAN:
            # The snapshot at the prompt's end can be rewound only within its last chunk.
            return min(ubatch_size, left - SHORT_SPAN)
        return min(ubatch_size, left)

    def span(self, count: int) -> Span:
        end = self.read + count
        outputs = int(end == self.length and self.max_tokens > 0)
        return Span(self._buffer[self.read : end], self.read, self.pages, self.slot, outputs)

    def advance(self, count: int) -> None:
        self.read += count
        self.earliest = self.read - min(count, SHORT_SPAN)

"""Shortens chunks that would take long, since no step can be interrupted.

Deep in the context a CPU can take a minute over one chunk, and a hang-up, a new request or SIGTERM
would wait for all of it. There, every cut into long spans gives the same bits.
"""

import math

LEAST = 64
"""Smaller chunks read the weights for too few tokens, and say little about the pace."""

SHALLOW = 16384
"""From about this depth attention dominates, and a token's time grows with its depth."""


class Pace:
    def __init__(self, ubatch_size: int, step_seconds: float) -> None:
        self._ubatch_size = ubatch_size
        self._step_seconds = step_seconds
        self._affordable = float(ubatch_size * SHALLOW)  # tokens times depth; at first a guess

    def chunk(self, depth: int) -> int:
        """The most tokens to read at this depth."""
        if self._step_seconds == math.inf:
            return self._ubatch_size
        tokens = self._affordable / max(depth, SHALLOW)
        return int(min(self._ubatch_size, max(LEAST, tokens)))

    def note(self, depth: int, tokens: int, seconds: float) -> None:
        if tokens >= LEAST and seconds > 0:
            self._affordable = tokens * max(depth, SHALLOW) * self._step_seconds / seconds

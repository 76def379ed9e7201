"""How far a request has got with its prompt, and how long the rest should take."""

import time
from typing import NamedTuple

from pintpot.engine.chunking import ATTENTION_DEPTH, MIN_CHUNK
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Totals


class Progress(NamedTuple):
    total: int  # the prompt's tokens
    cached: int
    processed: int  # the cached ones included
    seconds: float  # since it left the queue
    seconds_left: float | None  # of the prompt; None until a speed is known
    generated: int = 0

    @property
    def reading(self) -> bool:
        return self.processed < self.total


class Meter:
    """The engine's thread notes each step, and any thread may read."""

    def __init__(self, sequence: Sequence, totals: Totals, predicted_rate: float = 0.0) -> None:
        self._sequence = sequence
        self._total = sequence.prompt_length
        self._totals = totals
        self._predicted_pace = 1 / predicted_rate if predicted_rate else None
        self._last = 0, 0.0  # tokens processed, and when

    def note_step(self) -> None:
        if self._last[0] < (processed := self._processed()):
            self._last = processed, time.perf_counter()

    def read(self) -> Progress | None:
        """None while it waits in the queue."""
        sequence, now = self._sequence, time.perf_counter()
        if (began := sequence.admitted_at) is None:
            return None
        cached, (processed, at) = sequence.cached_tokens, self._last
        if processed - cached < MIN_CHUNK:  # too few to time, so go by earlier requests or the plan
            at, pace = began, self._usual_pace()
        else:
            pace = (at - began) / (_work(processed) - _work(cached))
        processed = max(processed, cached, self._processed())
        left: float | None = 0.0
        if processed < self._total:
            left = pace and max(0.0, at + pace * (_work(self._total) - _work(processed)) - now)
        generated = max(0, sequence.length - self._total)
        return Progress(self._total, cached, processed, now - began, left, generated)

    def _processed(self) -> int:
        sequence = self._sequence  # it forgets `computed` when it ends
        return self._total if sequence.length > self._total else min(sequence.computed, self._total)

    def _usual_pace(self) -> float | None:
        read = self._totals.prompt_tokens - self._totals.cached_tokens
        return self._totals.prompt_seconds / read if read >= MIN_CHUNK else self._predicted_pace


def _work(tokens: int) -> float:
    """To read this many from the start, in first tokens: attention makes each later one dearer."""
    return tokens * (1 + tokens / (2 * ATTENTION_DEPTH))

"""A model's log-probabilities for given tokens, a few rows at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.core.step import Backend, Span, pages_for
from pintpot.errors import ModelError

Tokens = NDArray[np.int32]
LogProbs = NDArray[np.float32]

OUTPUTS = 256  # rows of logits in a step: 243 MiB with Qwen3.6's vocabulary
BLOCK_NUMBERS = 2**19  # logits processed at once, few enough to stay in the CPU's cache
SLOTS = 2  # one for a shared start, and one for whatever follows it


class ScoredRows(NamedTuple):
    """The model's predictions, and the tokens that came. Valid until the next rows are read."""

    log_probs: LogProbs  # [rows, vocabulary]
    actual: Tokens  # [rows]

    def of_actual(self) -> NDArray[np.float64]:
        return self.log_probs[np.arange(len(self.actual)), self.actual].astype(np.float64)


class Scorer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.vocab_size = backend.vocab_size

    def score(self, tokens: Tokens, unscored: int) -> Iterator[ScoredRows]:
        """Predictions of each token after the first `unscored`."""
        return self._read(tokens, 0, unscored, len(tokens) - 1, slot=0)

    def score_endings(
        self, texts: Sequence[Tokens], unscored: int
    ) -> Iterator[Iterator[ScoredRows]]:
        """The same for each of several texts, whose first `unscored` tokens are read only once."""
        shared = unscored - 1
        for _ in self._read(texts[0], 0, unscored, shared, slot=0):
            raise AssertionError("nothing is predicted from the shared tokens alone")
        for tokens in texts:
            if self._backend.recurrent and shared:
                self._backend.copy_slot(0, 1)
            yield self._read(tokens, shared, unscored, len(tokens) - 1, slot=1)

    def _read(
        self, tokens: Tokens, start: int, unscored: int, stop: int, slot: int
    ) -> Iterator[ScoredRows]:
        capacity = self._backend.capacity
        while start < stop:
            first_output = max(start, unscored - 1)
            end = min(stop, start + capacity.step_tokens, first_output + capacity.step_outputs)
            outputs = max(0, end - first_output)
            pages = np.arange(pages_for(end), dtype=np.int32)
            span = Span(tokens[start:end], start, pages, slot, outputs, as_long=True)
            logits = self._backend.step([span])
            actual = tokens[first_output + 1 : end + 1]
            rows = max(1, BLOCK_NUMBERS // self.vocab_size)
            for row in range(0, outputs, rows):
                yield ScoredRows(log_softmax(logits[row : row + rows]), actual[row : row + rows])
            start = end


def log_softmax(logits: NDArray[np.float32]) -> LogProbs:
    largest = logits.max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        raise ModelError(
            "The model gave logits that are not numbers. Its file may be damaged, or its keys "
            "and values may overflow this cache type: try --kv bf16."
        )
    shifted: LogProbs = logits - largest
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64))
    return shifted

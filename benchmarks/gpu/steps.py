"""Times a back end's steps, on random tokens and with no sampling, as llama-bench does."""

import time
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.compare.engines import BenchError
from benchmarks.gpu.work import STREAM_PROMPT
from pintpot.core.step import PAGE_TOKENS, Backend, Span, pages_for


class Steps:
    def __init__(self, backend: Backend, ubatch_size: int) -> None:
        self.ubatch_size = ubatch_size
        self._backend = backend
        self._pages = np.arange(backend.capacity.pages, dtype=np.int32)
        self._random = np.random.default_rng(0)

    def fill(self, tokens: int) -> None:
        """Reach a depth by copying one page of real keys and values."""
        self._backend.step([self.span(0, min(PAGE_TOKENS, self.ubatch_size))])
        for page in range(1, pages_for(tokens)):
            self._backend.copy_page(0, page)

    def span(self, start: int, count: int, outputs: int = 1, stream: int = 0) -> Span:
        """The second stream takes its pages from the far end."""
        tokens = self._random.integers(self._backend.vocab_size, size=count, dtype=np.int32)
        pages = self._pages[:: -1 if stream else 1][: pages_for(start + count)].copy()
        return Span(tokens, start, pages, stream, outputs)

    def prefill(self, depth: int, tokens: int) -> float:
        return tokens / self._seconds([[span] for span in self._prompt(depth, depth + tokens)])

    def decode(self, depth: int, tokens: int) -> float:
        return tokens / self._seconds([[self.span(depth + n, 1)] for n in range(tokens)])

    def two_streams(self, tokens: int) -> float:
        """Tokens/s of both together."""
        for stream in (0, 1):
            self._seconds([[span] for span in self._prompt(0, STREAM_PROMPT, stream)])
        starts = range(STREAM_PROMPT, STREAM_PROMPT + tokens)
        steps = [[self.span(start, 1, stream=stream) for stream in (0, 1)] for start in starts]
        return 2 * tokens / self._seconds(steps)

    def _prompt(self, first: int, end: int, stream: int = 0) -> Iterable[Span]:
        for start in range(first, end, self.ubatch_size):
            count = min(self.ubatch_size, end - start)
            yield self.span(start, count, int(start + count == end), stream)

    def _seconds(self, steps: Sequence[Sequence[Span]]) -> float:
        """The last step asks for logits, so the GPU has finished when the clock stops."""
        began = time.perf_counter()
        for spans in steps:
            logits = self._backend.step(spans)
        seconds = time.perf_counter() - began
        if not np.isfinite(logits).all():
            raise BenchError("the logits are not finite, so the timing means nothing")
        return seconds

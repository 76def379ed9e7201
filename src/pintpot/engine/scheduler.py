"""Chooses each step's batch: every decoding sequence, and at most one prefill chunk."""

import logging
import time
from collections import deque

import numpy as np

from pintpot.core.step import Span, pages_for
from pintpot.engine.chunking import Chunker
from pintpot.engine.images import EmbeddingCache, ImageError
from pintpot.engine.kv_manager import KvManager
from pintpot.engine.prefix_cache.explain import explain
from pintpot.engine.prefix_cache.tree import MatchResult
from pintpot.engine.request import PromptImage
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Clock, Totals

log = logging.getLogger(__name__)

MAX_OVERTAKEN = 16
"""How many later requests may start before one that does not fit. Then they wait behind it."""

MIN_SHARED_TOKENS = 256
"""A prompt waits for a running one that is about to compute this many of its tokens."""


class SequenceError(Exception):
    """One sequence could not be resumed, or its image encoded. The others are unharmed."""

    def __init__(self, sequence: Sequence, message: str) -> None:
        super().__init__(message)
        self.sequence = sequence


class Scheduler:
    def __init__(
        self, kv: KvManager, chunker: Chunker, parallel: int, totals: Totals, clock: Clock
    ) -> None:
        self._kv = kv
        self._chunker = chunker
        self._parallel = parallel
        self._totals = totals
        self._embeddings = EmbeddingCache()
        self._clock = clock
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._prefills: deque[Sequence] = deque()  # round robin
        self._last_prefill: Sequence | None = None
        self._owed = 0.0  # seconds of decoding before a long prompt's next chunk
        self._changed = False  # whether a sequence that could not start might now
        self._sharing = False  # whether one waits for a prefix that another is prefilling

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self.waiting.insert(0 if first else len(self.waiting), sequence)
        self._changed = True

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """With `keep`, what it has computed stays in the prefix cache."""
        self._changed = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence not in self.running:
            return
        self.running.remove(sequence)
        if sequence in self._prefills:
            self._prefills.remove(sequence)
        self._embeddings.abandon(sequence)
        self._kv.detach(sequence, keep)

    def record(self, sequence: Sequence) -> None:
        """Cache what it has just computed, with a snapshot if one is due."""
        self._kv.record(sequence, self._chunker.snapshot_here(sequence))

    def admit(self) -> None:
        """Start the waiting sequences that fit."""
        if not self._changed:
            return
        passed: list[Sequence] = []
        self._sharing = False
        for sequence in list(self.waiting):
            if len(self.running) == self._parallel:
                break
            try:
                started = self._start(sequence)
            except Exception as error:
                raise SequenceError(sequence, str(error)) from error
            if started:
                for earlier in passed:
                    earlier.overtaken += 1
            elif started is None:
                self._sharing = True
            elif sequence.overtaken < MAX_OVERTAKEN:
                passed.append(sequence)
            else:
                break
        self._changed = False

    def schedule(self) -> dict[Sequence, Span]:
        """The next step, with pages reserved for it."""
        prefill = self._next_prefill() if self._prefills else None
        if prefill and prefill.images.all and not self._encode(prefill):
            prefill = None
        batch = {}
        for sequence in list(self.running):
            if (sequence is prefill or not sequence.prefilling) and sequence in self.running:
                count, snapshots = self._chunker.next_span(sequence)
                if self._make_room(sequence, count):
                    self._kv.reserve_snapshots(sequence, snapshots)
                    batch[sequence] = sequence.span(count, self._chunker.as_long_span(sequence))
        return batch

    def advance(self, batch: dict[Sequence, Span], seconds: float) -> None:
        """Note that a step has run, and how long it took."""
        self._owed -= seconds
        for sequence, span in batch.items():
            if sequence.prefilling:
                self._changed |= self._sharing
                if self._is_long(sequence):
                    self._owed = seconds
                self._chunker.sizer.observe(span.start, len(span.tokens), seconds)
            sequence.advance(len(span.tokens))

    def _encode(self, sequence: Sequence) -> bool:
        """Work on the images of its next chunk. True once it has all their embeddings."""
        began = self._clock()
        for image in self._unencoded(sequence):
            ahead = sequence.images.within(image.end, sequence.length)
            try:
                embeddings = self._embeddings.get(image, sequence, ahead)
            except ImageError as error:
                raise SequenceError(sequence, str(error)) from error
            if embeddings is None:
                self._owed = max(self._owed, self._clock() - began)
                return False
            sequence.embeddings[image.start] = embeddings
        return True

    def _unencoded(self, sequence: Sequence) -> list[PromptImage]:
        end = sequence.computed + self._chunker.limit(sequence)
        ahead = sequence.images.within(sequence.computed, end)
        return [image for image in ahead if image.start not in sequence.embeddings]

    def _start(self, sequence: Sequence) -> bool | None:
        """True if it started, False if it does not fit, and None if it waits to share a prefix."""
        began = time.perf_counter()
        while True:
            # The last token is computed again, for its logits.
            match = self._kv.match(sequence, sequence.length - 1)
            if self._shares_soon(sequence, match):
                return None
            if not self._fits(sequence, match):
                return False
            report = explain(match, sequence.length, sequence.boundaries, sequence.use_cache)
            if self._kv.attach(sequence, match):
                break
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._prefills.append(sequence)
        if sequence.admitted_at is None:
            sequence.admitted_at = began
            sequence.cached_tokens, sequence.reuse = match.tokens, report
        self._chunker.begin(sequence, match)
        self.record(sequence)
        return True

    def _shares_soon(self, sequence: Sequence, match: MatchResult) -> bool:
        for other in self.running if sequence.use_cache else ():
            if other.prefilling:
                length = min(sequence.length, other.prompt_length)
                differs = np.flatnonzero(sequence.tokens[:length] != other.tokens[:length])
                common = int(differs[0]) if len(differs) else length
                same = common == sequence.length == other.prompt_length
                enough = 2 if same else MIN_SHARED_TOKENS
                if other.computed < common and common - match.tokens >= enough:
                    return True
        return False

    def _fits(self, sequence: Sequence, match: MatchResult) -> bool:
        """Whether its tokens so far fit beside the running ones, if cached pages are evicted."""
        total = self._kv.pages.size
        held, wanted = self._kv.pages_needed(sequence, match, self.running)
        # A small request borrows pages that a long prompt has yet to fill: it should end first.
        if wanted > total // 8 or sequence.preempted:
            held += sum(max(0, pages_for(each.length) - len(each.pages)) for each in self.running)
        return held + wanted <= total

    def _next_prefill(self) -> Sequence | None:
        # The last one goes to the back only now, behind those that came during its chunk.
        if self._prefills[0] is self._last_prefill:
            self._prefills.rotate(-1)
        self._prefills = deque(sequence for sequence in self._prefills if sequence.prefilling)
        # One token for each chunk would leave a stream all but stopped, so they share the time.
        paused = self._owed > 0 and len(self._prefills) < len(self.running)
        ready = (
            each
            for each in self._prefills
            if not (paused and (self._is_long(each) or self._unencoded(each)))
        )
        self._last_prefill = next(ready, None)
        return self._last_prefill

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.prompt_length - sequence.computed > self._chunker.limit(sequence)

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Pre-empt the newest request until it has its pages. False if it was pre-empted itself."""
        while not self._kv.reserve(sequence, count):
            newest = self.running[-1]
            log.info("the context is full: a request of %d tokens waits", newest.length)
            self._totals.preemptions += 1
            newest.preempted = True
            self.remove(newest)
            self.add(newest, first=True)
            if newest is sequence:
                return False
        return True

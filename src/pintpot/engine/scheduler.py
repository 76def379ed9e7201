"""Chooses who runs, and what each step reads: every decoding sequence and at most one chunk."""

import logging
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from pintpot.core.step import Span, pages_for
from pintpot.engine.chunking import Cutter
from pintpot.engine.images import Gallery, ImageError
from pintpot.engine.kv_manager import KvManager
from pintpot.engine.prefix_cache.explain import explain
from pintpot.engine.prefix_cache.tree import Match
from pintpot.engine.request import PromptImage
from pintpot.engine.sequence import Sequence
from pintpot.engine.stats import Totals

log = logging.getLogger(__name__)

MAX_OVERTAKEN = 16
"""How many later requests may start before one that does not fit. Then they wait behind it."""

WORTH_SHARING = 256
"""A prompt waits for a running one that is about to read this many of its tokens."""


class SequenceError(Exception):
    """One sequence could not be resumed, or its image encoded. The others are unharmed."""

    def __init__(self, sequence: Sequence, cause: Exception) -> None:
        super().__init__(cause)
        self.sequence = sequence
        self.cause = cause


class Scheduler:
    def __init__(
        self,
        memory: KvManager,
        cutter: Cutter,
        parallel: int,
        totals: Totals,
        clock: Callable[[], float],
    ) -> None:
        self._memory = memory
        self._cutter = cutter
        self._parallel = parallel
        self._totals = totals
        self._gallery = Gallery()
        self._clock = clock
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._turns: deque[Sequence] = deque()  # those still reading their prompts
        self._had_turn: Sequence | None = None
        self._owed = 0.0  # seconds of decoding before a long prompt's next chunk
        self._changed = False  # whether a sequence that could not start might now
        self._sharing = False  # whether one waits for a prefix that another is reading

    def add(self, sequence: Sequence, first: bool = False) -> None:
        self.waiting.insert(0 if first else len(self.waiting), sequence)
        self._changed = True

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """With `keep`, what it has read stays in the prefix cache."""
        self._changed = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence not in self.running:
            return
        self.running.remove(sequence)
        if sequence in self._turns:
            self._turns.remove(sequence)
        self._gallery.abandon(sequence)
        self._memory.detach(sequence, keep)

    def record(self, sequence: Sequence) -> None:
        """Cache what it has just read, with a snapshot if one is due."""
        self._memory.record(sequence, self._cutter.snapshot_here(sequence))

    def admit(self) -> None:
        """Start those that can start."""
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
                raise SequenceError(sequence, error) from error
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
        reader = self._next_turn() if self._turns else None
        if reader and reader.images.all and not self._encode(reader):
            reader = None
        batch = {}
        for sequence in list(self.running):
            if (sequence is reader or not sequence.prefilling) and sequence in self.running:
                count, snapshots = self._cutter.next_span(sequence)
                if self._make_room(sequence, count):
                    self._memory.expect(sequence, snapshots)
                    batch[sequence] = sequence.span(count, self._cutter.reads_long(sequence))
        return batch

    def advance(self, batch: dict[Sequence, Span], seconds: float) -> None:
        """Note that a step has run, and how long it took."""
        self._owed -= seconds
        for sequence, span in batch.items():
            if sequence.prefilling:
                self._changed |= self._sharing
                if self._is_long(sequence):
                    self._owed = seconds
                self._cutter.pace.note(span.start, len(span.tokens), seconds)
            sequence.advance(len(span.tokens))

    def _encode(self, sequence: Sequence) -> bool:
        """Work on the images of its next chunk. True once it has all their embeddings."""
        began = self._clock()
        for image in self._unencoded(sequence):
            ahead = sequence.images.within(image.end, sequence.length)
            try:
                embeddings = self._gallery.advance(image, sequence, ahead)
            except ImageError as error:
                raise SequenceError(sequence, error) from error
            if embeddings is None:
                self._owed = max(self._owed, self._clock() - began)
                return False
            sequence.embeddings[image.start] = embeddings
        return True

    def _unencoded(self, sequence: Sequence) -> list[PromptImage]:
        end = sequence.read + self._cutter.pace.chunk(sequence.read)
        ahead = sequence.images.within(sequence.read, end)
        return [image for image in ahead if image.start not in sequence.embeddings]

    def _start(self, sequence: Sequence) -> bool | None:
        """True if it started, False if it does not fit, and None if it waits to share a prefix."""
        began = time.perf_counter()
        while True:
            # The last token is read again, for its logits.
            match = self._memory.match(sequence, sequence.length - 1)
            if self._shares_soon(sequence, match):
                return None
            if not self._fits(sequence, match):
                return False
            report = _report(sequence, match)
            if self._memory.attach(sequence, match):
                break
        log.info("%s", report)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._turns.append(sequence)
        if sequence.admitted_at is None:
            sequence.admitted_at = began
            sequence.cached_tokens = match.tokens
        self._cutter.begin(sequence, match)
        self.record(sequence)
        return True

    def _shares_soon(self, sequence: Sequence, match: Match) -> bool:
        for other in self.running if sequence.use_cache else ():
            if other.prefilling:
                length = min(sequence.length, other.prompt_length)
                differs = np.flatnonzero(sequence.tokens[:length] != other.tokens[:length])
                common = int(differs[0]) if len(differs) else length
                same = common == sequence.length == other.prompt_length
                if other.read < common and common - match.tokens >= (2 if same else WORTH_SHARING):
                    return True
        return False

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        """Whether its tokens so far fit beside the running ones, once the cache has given way."""
        total = self._memory.pages.size
        held, wanted = self._memory.pages_needed(sequence, match, self.running)
        # A small request borrows pages that a long prompt has yet to fill: it should end first.
        if wanted > total // 8 or sequence.preempted:
            held += sum(max(0, pages_for(each.length) - len(each.pages)) for each in self.running)
        return held + wanted <= total

    def _next_turn(self) -> Sequence | None:
        # The last reader goes to the back only now, behind those that came during its chunk.
        if self._turns[0] is self._had_turn:
            self._turns.rotate(-1)
        self._turns = deque(sequence for sequence in self._turns if sequence.prefilling)
        # One token for each chunk would leave a stream all but stopped, so they share the time.
        paused = self._owed > 0 and len(self._turns) < len(self.running)
        ready = (
            each
            for each in self._turns
            if not (paused and (self._is_long(each) or self._unencoded(each)))
        )
        self._had_turn = next(ready, None)
        return self._had_turn

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.prompt_length - sequence.read > self._cutter.pace.chunk(sequence.read)

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Pre-empt the youngest until it has its pages. False if it was pre-empted itself."""
        while not self._memory.reserve(sequence, count):
            youngest = self.running[-1]
            log.info("the context is full: a request of %d tokens waits", youngest.length)
            self._totals.preemptions += 1
            youngest.preempted = True
            self.remove(youngest)
            self.add(youngest, first=True)
            if youngest is sequence:
                return False
        return True


def _report(sequence: Sequence, match: Match) -> str:
    used = [*match.path[: pages_for(match.tokens)], *filter(None, [match.snapshot])]
    away = [block for block in used if block.device is None]
    tier = " from disk" if any(b.data is None for b in away) else " from RAM" if away else ""
    why = "the request turned the cache off"
    if sequence.use_cache:
        why = explain(match, sequence.length, sequence.boundaries)
    return f"prompt of {sequence.length} tokens: {match.tokens} reused{tier}; {why}"

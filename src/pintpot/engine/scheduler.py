"""Chooses what each step reads: every decoding sequence, and at most one chunk of a prompt."""

import logging
import time
from collections import deque

from pintpot.engine.memory import Memory
from pintpot.engine.sequence import Sequence
from pintpot.step import Span

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, memory: Memory, parallel: int, ubatch_size: int) -> None:
        self._memory = memory
        self._parallel = parallel
        self._ubatch_size = ubatch_size
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._turns: deque[Sequence] = deque()  # those still reading their prompts
        self._had_turn: Sequence | None = None
        self._full = False  # the first in line does not fit: don't ask again until one leaves

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """With `keep`, what it has read stays in the prefix cache."""
        self._full = False
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if sequence in self._turns:
            self._turns.remove(sequence)
        self._memory.detach(sequence, keep)

    def schedule(self) -> dict[Sequence, Span]:
        """The next step, with pages reserved for it."""
        self._admit()
        reader = self._next_turn()
        batch = {}
        for sequence in list(self.running):
            if sequence is reader or not sequence.prefilling:
                count = sequence.next_count(self._ubatch_size)
                if self._make_room(sequence, count):
                    batch[sequence] = sequence.span(count)
        return batch

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._parallel and not self._full:
            sequence = self.waiting[0]
            match = self._memory.match(sequence)
            if not self._memory.fits(sequence, match, self.running):
                self._full = True
                return
            self.running.append(self.waiting.popleft())
            self._turns.append(sequence)
            self._memory.attach(sequence, match)
            if sequence.admitted_at is None:
                sequence.admitted_at = time.perf_counter()
                sequence.cached_tokens = sequence.read
            log.info("prompt of %d tokens: %d reused", sequence.length, sequence.read)

    def _next_turn(self) -> Sequence | None:
        # The last reader goes to the back only now, behind those that came during its chunk.
        if self._turns and self._turns[0] is self._had_turn:
            self._turns.rotate(-1)
        self._turns = deque(sequence for sequence in self._turns if sequence.prefilling)
        self._had_turn = self._turns[0] if self._turns else None
        return self._had_turn

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Pre-empt the youngest until it has its pages. False if it was pre-empted itself."""
        while sequence in self.running:
            if self._memory.reserve(sequence, count):
                return True
            youngest = self.running[-1]
            log.info("the context is full: a request of %d tokens waits", youngest.length)
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        return False

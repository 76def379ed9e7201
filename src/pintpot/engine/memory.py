"""Shares the back end's pages and slots among running sequences and cached prefixes.

A page is written only by its sole holder, so neither another sequence nor a failed step can change
what a cache entry holds.
"""

import math
from collections.abc import Collection

import numpy as np

from pintpot.engine.pool import Pool
from pintpot.engine.prefix_cache import Entry, Match, PrefixCache
from pintpot.engine.sequence import Sequence
from pintpot.step import PAGE_TOKENS, Backend, pages_for

MAX_ENTRIES = 128
"""Every look-up scans the entries, and without recurrent state no count of slots bounds them."""


class Memory:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.pages = Pool(backend.capacity.pages)
        self.slots = Pool(backend.capacity.slots)
        self.cache = PrefixCache()

    def match(self, sequence: Sequence) -> Match | None:
        # The last token is always read again: its logits were not kept.
        return self.cache.match(sequence.tokens[:-1]) if sequence.use_cache else None

    def fits(self, sequence: Sequence, match: Match | None, running: Collection[Sequence]) -> bool:
        """Whether its tokens so far, and those of `running`, fit once the cache has given way."""
        held = np.zeros(self.pages.size, bool)
        shared = match.entry.pages[: match.tokens // PAGE_TOKENS] if match else sequence.pages
        held[shared] = True
        wanted = pages_for(sequence.length) - len(shared)
        for other in running:
            held[other.pages] = True
            wanted += pages_for(other.length) - len(other.pages)
        return int(held.sum()) + wanted <= self.pages.size

    def attach(self, sequence: Sequence, match: Match | None) -> None:
        """Give the sequence a slot, and the pages and state of its match."""
        self.cache.note_request(match)
        if match:
            entry = match.entry
            sequence.pages = self.pages.share(entry.pages[: pages_for(match.tokens)])
            sequence.read, sequence.earliest = match.tokens, entry.earliest
        if not self.slots.free:
            self._drop_cheapest()
        sequence.slot = self.slots.take()
        if match and entry.slot is not None:
            if entry.slot != sequence.slot:  # the same if the match itself was just dropped
                self._backend.copy_slot(entry.slot, sequence.slot)
            if len(entry.tokens) > match.tokens:
                self._backend.rewind(sequence.slot, len(entry.tokens) - match.tokens)

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Give it pages of its own for `count` more tokens. False if the cache cannot free them."""
        while self.pages.free < self._missing(sequence, count):
            if not self.cache:
                return False
            self._drop_cheapest_pages()
        if self._shares_last_page(sequence):
            shared, own = int(sequence.pages[-1]), self.pages.take()
            sequence.pages[-1] = own
            self.pages.release(shared)
            self._backend.copy_page(shared, own)
        if missing := self._missing(sequence, count):
            fresh = np.array([self.pages.take() for _ in range(missing)], np.int32)
            sequence.pages = np.concatenate([sequence.pages, fresh])
        return True

    def snapshot(self, sequence: Sequence) -> None:
        """Cache what a running sequence has read, unless everything cached is worth more."""
        entry = self._remember(sequence)
        if entry is None or not self._backend.recurrent:
            return
        if not self.slots.free:
            self._drop_cheapest()
        if entry in self.cache:
            entry.slot = self.slots.take()
            try:
                self._backend.copy_slot(sequence.slot, entry.slot)
            except Exception:
                self._drop(entry)
                raise

    def detach(self, sequence: Sequence, keep: bool) -> None:
        """Take back its memory. With `keep`, what it has read goes to the cache."""
        entry = self._remember(sequence) if keep and sequence.read else None
        if entry and self._backend.recurrent:
            entry.slot = sequence.slot
        else:
            self.slots.release(sequence.slot)
        self.pages.release(sequence.pages)
        sequence.pages = np.empty(0, np.int32)
        sequence.read = sequence.earliest = 0

    def _shares_last_page(self, sequence: Sequence) -> bool:
        partial = sequence.read < len(sequence.pages) * PAGE_TOKENS
        return partial and bool(self.pages.holders[sequence.pages[-1]] > 1)

    def _missing(self, sequence: Sequence, count: int) -> int:
        growth = pages_for(sequence.read + count) - len(sequence.pages)
        return growth + self._shares_last_page(sequence)

    def _remember(self, sequence: Sequence) -> Entry | None:
        pages = self.pages.share(sequence.pages[: pages_for(sequence.read)])
        earliest = sequence.earliest if self._backend.recurrent else 0
        entry = Entry(sequence.tokens[: sequence.read].copy(), pages, earliest)
        for duplicate in self.cache.add(entry):
            self._drop(duplicate)
        if len(self.cache) > MAX_ENTRIES:
            self._drop_cheapest()
        return entry if entry in self.cache else None

    def _drop_cheapest(self) -> None:
        self._drop(min(self.cache, key=self.cache.worth))

    def _drop_cheapest_pages(self) -> None:
        """Drop the entry worth least for each page that no running sequence needs."""
        running = self.pages.holders.copy()
        for entry in self.cache:
            running[entry.pages] -= 1

        def price(entry: Entry) -> float:
            idle = int(np.count_nonzero(running[entry.pages] == 0))
            return self.cache.worth(entry) / idle if idle else math.inf

        self._drop(min(self.cache, key=price))

    def _drop(self, entry: Entry) -> None:
        self.cache.remove(entry)
        self.pages.release(entry.pages)
        if entry.slot is not None:
            self.slots.release(entry.slot)

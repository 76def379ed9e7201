"""Chooses which experts a GPU keeps copies of: those used most in the last few dozen tokens.

`python -m benchmarks.routing` shows what the constants give a trained router.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DECAY = 0.98
"""What a use is still worth one token later. A longer memory is slow to follow a new subject."""

MARGIN = 2.0
"""The lead, in uses, that evicts an expert. A copy costs one miss, and some leads are chance."""

ADMISSIONS_PER_USE = 0.05
"""Limits the copies after a step, so that they end before the next one does."""

EMPTY = -1


class Admissions(NamedTuple):
    experts: NDArray[np.integer]
    places: NDArray[np.int32]


class ExpertCache:
    """One pool. Experts are numbered across the pool's layers."""

    def __init__(self, experts: int, size: int) -> None:
        self.size = size
        self.scores = np.zeros(experts, np.float32)
        self.places = np.full(experts, EMPTY, np.int32)  # of those that have been copied
        self._residents = np.full(size, EMPTY, np.int32)  # with those still being copied
        self._arriving = np.empty(0, np.int32)  # places
        self.hits = self.misses = 0

    def observe(self, used: NDArray[np.integer], tokens: int, count_hits: bool = True) -> None:
        self.scores *= DECAY**tokens
        mean_worth = (1 - DECAY**tokens) / (1 - DECAY) / tokens
        np.add.at(self.scores, used, np.float32(mean_worth))
        if count_hits:
            hits = int(np.count_nonzero(self.places[used] != EMPTY))
            self.hits, self.misses = self.hits + hits, self.misses + used.size - hits

    def admit(self, used: NDArray[np.integer]) -> Admissions:
        """Evict for the best of a step's experts. Call `arrived` once they have been copied."""
        return self._admit(used, math.ceil(ADMISSIONS_PER_USE * used.size))

    def fill(self) -> Admissions:
        """The same at start: any experts are better than none, until some have been used."""
        return self._admit(np.arange(self.size) * self.places.size // max(self.size, 1), self.size)

    def _admit(self, candidates: NDArray[np.integer], most: int) -> Admissions:
        assert not self._arriving.size
        absent = np.unique(candidates[self.places[candidates] == EMPTY])
        count = min(most, absent.size, self._residents.size)
        if not count:
            return Admissions(absent[:0], self._arriving)
        best = absent[np.argsort(-self.scores[absent], kind="stable")[:count]]
        worth = np.where(self._residents == EMPTY, -np.inf, self.scores[self._residents])
        worst = np.argpartition(worth, count - 1)[:count]
        worst = worst[np.argsort(worth[worst], kind="stable")]
        better = self.scores[best] > worth[worst] + MARGIN
        best, self._arriving = best[better], worst[better].astype(np.int32)
        evicted = self._residents[self._arriving]
        self.places[evicted[evicted != EMPTY]] = EMPTY
        self._residents[self._arriving] = best
        return Admissions(best, self._arriving)

    def arrived(self) -> None:
        self.places[self._residents[self._arriving]] = self._arriving
        self._arriving = self._arriving[:0]

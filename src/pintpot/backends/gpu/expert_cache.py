"""Chooses which experts a card keeps copies of: those used most in the last few dozen tokens."""

import numpy as np
from numpy.typing import NDArray

FADING = 0.98
"""What a use is still worth one token later."""

MARGIN = 1.0
"""A copy costs the RAM as much as one miss, so a newcomer must be a whole use better."""

EMPTY = -1


class ExpertCache:
    """One pool. Experts are numbered across the pool's layers."""

    def __init__(self, experts: int, size: int) -> None:
        self.size = size
        self.scores = np.zeros(experts, np.float32)
        self.places = np.full(experts, EMPTY, np.int32)  # of those that have arrived
        self._tenants = np.full(size, EMPTY, np.int32)  # those on their way too
        self._arriving = np.empty(0, np.int32)  # places
        self.hits = self.misses = 0

    def observe(self, used: NDArray[np.integer], tokens: int, count_hits: bool = True) -> None:
        self.scores *= FADING**tokens
        np.add.at(self.scores, used, np.float32(FADING ** (tokens // 2)))
        if count_hits:
            hits = int(np.count_nonzero(self.places[used] != EMPTY))
            self.hits, self.misses = self.hits + hits, self.misses + used.size - hits

    def admit(
        self, candidates: NDArray[np.integer], most: int
    ) -> tuple[NDArray[np.integer], NDArray[np.int32]]:
        """Evict for the best candidates, and return them and their places. Then call `arrived`."""
        assert not self._arriving.size
        absent = np.unique(candidates[self.places[candidates] == EMPTY])
        count = min(most, absent.size, self._tenants.size)
        if not count:
            return absent[:0], self._arriving
        best = absent[np.argsort(-self.scores[absent], kind="stable")[:count]]
        worth = np.where(self._tenants == EMPTY, -np.inf, self.scores[self._tenants])
        worst = np.argpartition(worth, count - 1)[:count]
        worst = worst[np.argsort(worth[worst], kind="stable")]
        better = self.scores[best] > worth[worst] + MARGIN
        best, self._arriving = best[better], worst[better].astype(np.int32)
        evicted = self._tenants[self._arriving]
        self.places[evicted[evicted != EMPTY]] = EMPTY
        self._tenants[self._arriving] = best
        return best, self._arriving

    def arrived(self) -> None:
        self.places[self._tenants[self._arriving]] = self._arriving
        self._arriving = self._arriving[:0]

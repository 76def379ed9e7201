"""Chooses which experts a GPU keeps copies of: those used most in the last few dozen tokens.

`python -m benchmarks.routing` shows what the constants give a trained router.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DECAY = 0.98
"""What a use is still worth one token later. A longer memory is slow to follow a new subject."""

MARGIN = 2.0
"""The lead, in uses, that evicts an expert. A copy costs one miss, and some leads are chance."""

EMPTY, _WITHDRAWN = -1, -2


class Admissions(NamedTuple):
    experts: NDArray[np.intp]
    entries: NDArray[np.intp]


class ExpertCache:
    """One pool, whose entries each hold an expert. Experts are numbered across its layers."""

    def __init__(
        self, experts: int, size: int, decay: float = DECAY, margin: float = MARGIN
    ) -> None:
        self._decay, self._margin = decay, margin
        # The last two are read for entries with no expert: one is never taken, the other first.
        self._worth = np.r_[np.zeros(experts), np.inf, -np.inf]
        self.scores = self._worth[:experts]
        self.entries = np.full(experts, EMPTY)  # of the experts that have been copied
        self._residents = np.full(size, EMPTY)  # with those still being copied
        self._withdrawals = [0] * size
        self.arriving = np.empty(0, np.intp)  # entries
        self.hits = self.misses = 0

    @property
    def size(self) -> int:
        """How many experts it can hold now."""
        return self._withdrawals.count(0)

    def observe(self, used: NDArray[np.integer], tokens: int, count_hits: bool = True) -> None:
        left = self._decay**tokens
        self.scores *= left
        self.scores += 1e-30  # or an unused expert's would end as a denormal, which is slow
        np.add.at(self.scores, used, (1 - left) / (1 - self._decay) / tokens)
        if count_hits:
            hits = int(np.count_nonzero(self.entries[used] != EMPTY))
            self.hits, self.misses = self.hits + hits, self.misses + used.size - hits

    def admit(self, most: int) -> Admissions:
        """Evict for the best of the absent experts. Call `arrived` once they have been copied."""
        assert not self.arriving.size
        worth = self._worth[self._residents] + self._margin
        leading = self.scores > worth.min(initial=np.inf)
        absent = np.flatnonzero(leading & (self.entries == EMPTY))
        count = min(most, absent.size, worth.size)
        if not count:
            return Admissions(absent[:0], self.arriving)
        best = absent[np.argsort(-self.scores[absent], kind="stable")[:count]]
        beaten = np.flatnonzero(worth < self.scores[best[0]])
        worst = beaten[np.argsort(worth[beaten], kind="stable")[:count]]
        count = np.count_nonzero(self.scores[best[: worst.size]] > worth[worst])
        best, self.arriving = best[:count], worst[:count]
        evicted = self._residents[self.arriving]
        self.entries[evicted[evicted != EMPTY]] = EMPTY
        self._residents[self.arriving] = best
        return Admissions(best, self.arriving)

    def arrived(self) -> None:
        kept = self.arriving[self._residents[self.arriving] >= 0]
        self.entries[self._residents[kept]] = kept
        self.arriving = self.arriving[:0]

    def withdraw(self, entry: int) -> int | None:
        """Stop using it until it has been restored as often. Returns the expert that it loses."""
        expert = int(self._residents[entry])
        self._withdrawals[entry] += 1
        self._residents[entry] = _WITHDRAWN
        if expert < 0:
            return None
        self.entries[expert] = EMPTY
        return expert

    def restore(self, entry: int) -> None:
        self._withdrawals[entry] -= 1
        if not self._withdrawals[entry]:
            self._residents[entry] = EMPTY

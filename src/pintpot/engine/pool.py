"""Reference counts for the back end's pages and slots."""

import heapq
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class BlockPool:
    """Allocates the ids below `size`. One is free again when its last reference is released."""

    def __init__(self, size: int, on_free: Callable[[Ids], None] | None = None) -> None:
        self.size, self._on_free = size, on_free
        self.ref_counts = np.zeros(size, np.int32)
        # The lowest first: resident memory is used before untouched memory, and what is free
        # lies in long runs, which a GPU can fill with experts.
        self._free = list(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        allocated = heapq.heappop(self._free)
        self.ref_counts[allocated] = 1
        return allocated

    def share(self, ids: Ids) -> Ids:
        """Add a reference to each, and return a copy of the list for the new owner."""
        assert self.ref_counts[ids].all()
        self.ref_counts[ids] += 1
        return ids.copy()

    def share_one(self, held: int) -> int:
        assert self.ref_counts[held]
        self.ref_counts[held] += 1
        return held

    def release(self, held: Ids | int) -> None:
        ids = np.atleast_1d(held)
        assert self.ref_counts[ids].all()
        self.ref_counts[ids] -= 1
        freed = ids[self.ref_counts[ids] == 0]
        for each in freed.tolist():
            heapq.heappush(self._free, each)
        if self._on_free and freed.size:
            self._on_free(freed)

"""Reference counts for the back end's pages and slots."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class BlockPool:
    """Allocates the ids below `size`. One is free again when its last reference is released."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = np.zeros(size, np.int32)
        # A stack, so that memory which is already resident is used before untouched memory.
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        allocated = self._free.pop()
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
        ids = np.atleast_1d(held)[::-1]
        assert self.ref_counts[ids].all()
        self.ref_counts[ids] -= 1
        self._free += ids[self.ref_counts[ids] == 0].tolist()

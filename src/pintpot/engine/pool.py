"""Reference counts for the back end's pages and slots."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Pool:
    """Hands out the numbers below `size`. One is free again when its last holder releases it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = np.zeros(size, np.int32)
        # A stack, so that memory which is already resident is used before untouched memory.
        self._free = list(reversed(range(size)))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        taken = self._free.pop()
        self.holders[taken] = 1
        return taken

    def share(self, ids: Ids) -> Ids:
        """Add a holder to each, and return that holder's own list of them."""
        assert self.holders[ids].all()
        self.holders[ids] += 1
        return ids.copy()

    def share_one(self, held: int) -> int:
        assert self.holders[held]
        self.holders[held] += 1
        return held

    def release(self, held: Ids | int) -> None:
        ids = np.atleast_1d(held)[::-1]
        assert self.holders[ids].all()
        self.holders[ids] -= 1
        self._free += ids[self.holders[ids] == 0].tolist()

"""Lends the KV cache's free pages to the expert cache, and takes them back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.buffers import OffloadBuffers
from pintpot.backends.gpu.moe_offload.expert_cache import EMPTY, ExpertCache


class LentPages:
    """An entry of the cache is in use only while every page that it overlaps is free."""

    def __init__(
        self,
        offload: OffloadBuffers,
        caches: Sequence[ExpertCache],
        places: NDArray[np.int32],
        memory: DeviceMemory,
    ) -> None:
        """`places` is the table that the next step will read: [layers, experts]."""
        self._offload, self._caches, self._places, self._memory = offload, caches, places, memory
        self._overlaps: dict[int, list[tuple[int, int]]] = {}  # each page's (pool, entry)
        for number, pool in enumerate(offload.pools):
            for entry in range(pool.size):
                for page in offload.pages_under(pool, entry):
                    self._overlaps.setdefault(page, []).append((number, entry))
        self._is_lent = np.zeros(offload.lent_pages, bool)
        self._is_lent[list(self._overlaps)] = True

    def take_back(self, pages: NDArray[np.int32]) -> None:
        """Before anything that uses them is queued, and with every queued step served."""
        for page in pages[self._is_lent.take(pages)].tolist():
            if self._is_lent[page]:  # a page table may name it twice
                self._clear(page)

    def lend(self, pages: NDArray[np.int32]) -> None:
        for page in pages.tolist():
            if page in self._overlaps and not self._is_lent[page]:
                self._is_lent[page] = True
                for pool, entry in self._overlaps[page]:
                    self._caches[pool].restore(entry)

    def _clear(self, page: int) -> None:
        offload, device, arriving = self._offload, self._memory.device, False
        self._is_lent[page] = False
        for pool, entry in self._overlaps[page]:
            if (evicted := self._caches[pool].withdraw(entry)) is not None:
                layer, expert = divmod(evicted, offload.experts)
                self._places[offload.pools[pool].layers[layer], expert] = EMPTY
                arriving |= entry in self._caches[pool].arriving
        if arriving:
            device.record_event("admitted", "copy")()
            device.wait_event("admitted", "compute")()
        # Attention weighs a page's unfilled end by zero, but weights read as values can be NaN.
        target = Buffer("pages", page * offload.page_bytes, "u8")
        self._memory.run(Copy(target, offload.zeros, offload.page_bytes))

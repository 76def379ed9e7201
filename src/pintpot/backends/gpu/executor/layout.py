"""One GPU's memory, as offsets in its arenas."""

from collections.abc import Hashable
from typing import NamedTuple

from pintpot.backends.gpu.commands import Arena, Buffer
from pintpot.backends.gpu.moe_offload.buffers import OffloadBuffers
from pintpot.backends.gpu.weights import WeightStore
from pintpot.core.ops import Attention, DeltaNet, Experts
from pintpot.core.step import Capacity


class MtpBuffers(NamedTuple):
    """An MTP layer's part of the slots, and of the host's memory."""

    rings: Buffer  # in slot 0
    length: int  # of a ring, in hidden states
    embedded: Buffer  # on the host: each row's embedding


class MemoryLayout:
    def __init__(self, capacity: Capacity, weights: WeightStore) -> None:
        self.capacity, self.weights = capacity, weights
        self.scratch = Arena("scratch")  # each recording starts it afresh
        self.fixed = Arena("fixed")
        self.host = Arena("host")  # pinned, so the GPU can reach it
        self.state: dict[Attention | DeltaNet, Buffer] = {}  # in page 0, or slot 0
        self.page_bytes = self.slot_bytes = 0
        self.offload: OffloadBuffers | None = None
        self.mtp: MtpBuffers | None = None
        self._kept: dict[Hashable, Buffer] = {}

    def offload_of(self, experts: Experts | None) -> OffloadBuffers | None:
        """None unless these experts live in RAM."""
        return self.offload if self.offload and experts in self.offload.numbers else None

    def indices(self, key: Hashable, count: int) -> Buffer:
        """Room that nothing else overwrites, so that a profile can safely repeat any launch."""
        if key not in self._kept:
            self._kept[key] = self.fixed.take("i32", count)
        return self._kept[key]

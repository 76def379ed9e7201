"""Copies experts from RAM into a pool of the GPU's cache, on the copy stream."""

from functools import cache

from pintpot.backends.gpu.device import Call
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.buffers import (
    MAX_ADMISSIONS,
    PLACE_BYTES,
    ExpertPool,
    OffloadBuffers,
)
from pintpot.backends.gpu.moe_offload.expert_cache import Admissions


class PoolCopies:
    """It runs after every step, so addresses are plain numbers, and launches are bound once."""

    def __init__(self, offload: OffloadBuffers, pool: ExpertPool, memory: DeviceMemory) -> None:
        self._offload, self._pool, self._memory = offload, pool, memory
        blocks = [offload.layers[layer].routed.matrices for layer in pool.layers]
        self._stacks = blocks[0]
        self.most = min(MAX_ADMISSIONS, *map(offload.per_buffer, self._stacks))
        self._sources = [
            [
                stack.data.ctypes.data + expert * stack.data.strides[0]
                for stack in stacks
                for expert in range(offload.experts)
            ]
            for stacks in zip(*blocks, strict=True)
        ]
        self._incoming = memory.view(pool.incoming, MAX_ADMISSIONS)
        self._repack = cache(self._bind_repack)

    def send(self, admitted: Admissions) -> None:
        """The copy stream must be idle. No entry is written until the queued steps have ended."""
        device, address = self._memory.device, self._memory.address
        experts, places = admitted.experts.tolist(), self._pool.places[admitted.entries].tolist()
        self._incoming[: len(places)] = places
        writes: list[Call] = []
        for part, stack in enumerate(self._stacks):
            sources, size = [self._sources[part][each] for each in experts], stack.data[0].nbytes
            if self._offload.weights.repack_table(stack.type):
                staging = address(self._offload.buffers[part])
                for index, source in enumerate(sources):
                    device.copy(staging + index * size, source, size, "copy")()
                writes.append(self._repack(part, len(experts)))
            else:
                first = address(self._pool.stacks[part])
                for place, source in zip(places, sources, strict=True):
                    writes.append(device.copy(first + place * PLACE_BYTES, source, size, "copy"))
        device.record_event("queued steps", "compute")()
        device.wait_event("queued steps", "copy")()
        for write in writes:
            write()

    def _bind_repack(self, part: int, count: int) -> Call:
        stack, pool, offload = self._stacks[part], self._pool, self._offload
        buffers = offload.buffers[part], pool.stacks[part], pool.incoming
        shape = count, *stack.shape[1:]
        launch = offload.weights.repack(stack.type, shape, *buffers, "copy", PLACE_BYTES)
        self._memory.device.load([launch.kernel])
        return self._memory.bind(launch)

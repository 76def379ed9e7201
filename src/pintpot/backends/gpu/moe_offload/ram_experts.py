"""The host's side of offloading: computes experts, and copies some into the GPU's cache."""

import math
from collections.abc import Sequence

import numpy as np

from pintpot.backends.cpu.host_experts import HostExperts, StagingBuffers
from pintpot.backends.gpu import waiting
from pintpot.backends.gpu.commands import HostCall
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.buffers import OffloadBuffers
from pintpot.backends.gpu.moe_offload.expert_cache import EMPTY, ExpertCache
from pintpot.backends.gpu.moe_offload.lent_pages import LentPages
from pintpot.backends.gpu.moe_offload.pool_copies import PoolCopies
from pintpot.core.step import Span, pages_for


class RamExperts:
    def __init__(self, offload: OffloadBuffers, memory: DeviceMemory, threads: int) -> None:
        self._offload = offload
        self._device, self.max_rows = memory.device, offload.rows
        layers, rows, used = len(offload.layers), offload.rows, offload.used
        self._staging = StagingBuffers(
            memory.view(offload.flags, layers, 2, 32).view(np.uint32),
            memory.view(offload.inputs, rows, offload.hidden),
            memory.view(offload.choices, layers, rows, used),
            memory.view(offload.shares, rows, used),
            memory.view(offload.host_places, layers, offload.experts),
            memory.view(offload.results, rows, offload.hidden),
        )
        self._staging.places[:] = EMPTY
        blocks = [experts.routed for experts in offload.layers]
        self.cpu = HostExperts(blocks, self._staging, threads)
        self.arrays = [stack.data for block in blocks for stack in block.matrices]
        self.caches = [ExpertCache(len(p.layers) * offload.experts, p.size) for p in offload.pools]
        self._copies = [PoolCopies(offload, pool, memory) for pool in offload.pools]
        self._firsts = [
            offload.experts * np.arange(len(pool.layers))[:, None, None] for pool in offload.pools
        ]
        self._turn = 0  # the pool that admitted experts last
        self.lent: LentPages | None = None
        if offload.lent_pages:
            self.lent = LentPages(offload, self.caches, self._staging.places, memory)

    def begin_step(self, spans: Sequence[Span]) -> None:
        """Before any of it is queued."""
        if self.lent:
            for span in spans:
                self.lent.take_back(span.pages[: pages_for(span.start + len(span.tokens))])
        self._staging.flags[:, :, 0] = 0

    def serve(self, calls: Sequence[HostCall], tokens: int, outputs: int) -> None:
        """The calls are for consecutive layers."""
        rows, served = [outputs if call.per_output else tokens for call in calls], 0
        for _ in range(math.ceil(waiting.WAIT_SECONDS)):
            served += self.cpu.serve(calls[0].layer + served, rows[served:], 1.0)
            if served == len(calls):
                return
            self._device.is_idle("compute")  # raises if a kernel has failed
        raise waiting.DeviceTimeoutError

    def end_step(self, tokens: int, outputs: int | None) -> None:
        """Learn from its routing. `outputs` is the last layer's rows, if it keeps only those.

        Call it once the step is served, while the GPU finishes it, and before the next is queued.
        Neither side then reads the table of places, on which the two must agree.
        """
        offload = self._offload
        rows = min(tokens, offload.rows)
        if rows < tokens:  # it streams its experts, so the CPU has not waited for its routing
            self._device.synchronize("compute")
        for pool, cache, firsts in zip(offload.pools, self.caches, self._firsts, strict=True):
            used = self._staging.choices[pool.layers, :rows] + firsts
            if outputs is not None and pool.layers[-1] == len(offload.layers) - 1:
                used = np.concatenate([used[:-1], used[-1, :outputs]], axis=None)
            cache.observe(used.ravel(), rows, count_hits=tokens == rows)
        if not self.caches[self._turn].arriving.size or self._device.is_idle("copy"):
            self._publish()
            self._turn = (self._turn + 1) % len(self.caches)
            self._admit()

    def fill(self) -> None:
        """At start: any experts are better than none, until some have been used."""
        self._device.make_current()
        for turn in range(len(self.caches)):
            self._turn = turn
            while self._admit():
                self._device.synchronize("copy")
                self._publish()

    def _admit(self) -> bool:
        """The pools share the staging buffers, so they take turns."""
        cache, copies = self.caches[self._turn], self._copies[self._turn]
        admitted = cache.admit(copies.most)
        if not admitted.experts.size:
            return False
        self._write_places()
        copies.send(admitted)
        self._device.is_idle("copy")  # under WSL2, asking is what sends the queued work
        return True

    def _publish(self) -> None:
        if (cache := self.caches[self._turn]).arriving.size:
            cache.arrived()
            self._write_places()

    def _write_places(self) -> None:
        pool, entries = self._offload.pools[self._turn], self.caches[self._turn].entries
        places = np.append(pool.places, np.int32(EMPTY))[entries]
        self._staging.places[pool.layers, :] = places.reshape(len(pool.layers), -1)

"""The host's side of offloading: computes experts, and copies some into the GPU's cache."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pintpot.backends.cpu.host_experts import HostExperts, StagingBuffers
from pintpot.backends.gpu import waiting
from pintpot.backends.gpu.commands import Copy, HostCall, KernelLaunch
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.buffers import MAX_ADMISSIONS, ExpertPool, OffloadBuffers
from pintpot.backends.gpu.moe_offload.expert_cache import EMPTY, Admissions, ExpertCache


class RamExperts:
    def __init__(self, offload: OffloadBuffers, memory: DeviceMemory, threads: int) -> None:
        self._offload, self._memory = offload, memory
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

    def begin_step(self) -> None:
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
        """Learn from its routing. `outputs` is the last layer's rows, if it keeps only those."""
        offload, settled = self._offload, self._device.is_idle("copy")
        rows = min(tokens, offload.rows)
        for pool, cache in zip(offload.pools, self.caches, strict=True):
            layers = np.array(pool.layers)
            firsts = offload.experts * np.arange(len(layers))[:, None, None]
            used = self._staging.choices[layers, :rows] + firsts
            if outputs is not None and outputs < rows and layers[-1] == len(offload.layers) - 1:
                used = np.concatenate([used[:-1], used[-1, :outputs]], axis=None)
            cache.observe(used.ravel(), rows, count_hits=tokens == rows)
            if settled:
                cache.arrived()
                self._send(pool, cache.admit(used.ravel()))
                self._staging.places[layers] = cache.places.reshape(len(layers), -1)

    def fill(self) -> None:
        self._device.make_current()
        for pool, cache in zip(self._offload.pools, self.caches, strict=True):
            self._send(pool, cache.fill())
            self._device.synchronize("copy")
            cache.arrived()
            self._staging.places[list(pool.layers)] = cache.places.reshape(len(pool.layers), -1)

    def _send(self, pool: ExpertPool, admitted: Admissions) -> None:
        experts, places = admitted
        stacks = self._offload.layers[pool.layers[0]].routed.matrices
        batch = min(MAX_ADMISSIONS, *map(self._offload.per_buffer, stacks))
        for first in range(0, len(experts), batch):
            if first:
                self._device.synchronize("copy")  # the kernels have read the last batch's places
            run = places[first : first + batch]
            self._memory.view(pool.incoming, len(run))[:] = run
            for command in self._copies(pool, experts[first:][:batch].tolist(), run.tolist()):
                self._memory.run(command)

    def _copies(
        self, pool: ExpertPool, experts: list[int], places: list[int]
    ) -> Iterator[Copy | KernelLaunch]:
        offload, weights = self._offload, self._offload.weights
        owners = [offload.layers[pool.layers[each // offload.experts]].routed for each in experts]
        for part, (room, buffer) in enumerate(zip(pool.stacks, offload.buffers, strict=True)):
            stack = owners[0].matrices[part]
            repacked, size = weights.repack_table(stack.type), weights.stored_bytes(stack)
            for index, (owner, expert) in enumerate(zip(owners, experts, strict=True)):
                data = owner.matrices[part].data[expert % offload.experts]
                to = buffer.at(index * data.nbytes) if repacked else room.at(places[index] * size)
                yield Copy(to, data, data.nbytes, "copy")
            if repacked:
                shape = len(experts), *stack.shape[1:]
                yield weights.repack(stack.type, shape, buffer, room, pool.incoming, "copy")

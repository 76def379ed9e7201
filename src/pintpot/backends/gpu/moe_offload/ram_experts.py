"""Runs the host's side of `offload.py`: the CPU's turns, and the copies into the GPU's cache."""

from collections.abc import Iterator, Sequence

import numpy as np

from pintpot.backends.cpu.host_experts import HostExperts, StagingBuffers
from pintpot.backends.gpu.cuda.weight_layout import FLOAT_TYPES
from pintpot.backends.gpu.executor.commands import Copy, HostTurn, KernelLaunch
from pintpot.backends.gpu.executor.memory import DeviceMemory
from pintpot.backends.gpu.executor.weights import Store, stored_bytes
from pintpot.backends.gpu.moe_offload.buffers import MOST_ARRIVALS, ExpertPool, Offload
from pintpot.backends.gpu.moe_offload.expert_cache import EMPTY, Arrivals, ExpertCache

PATIENCE = 120
"""Seconds to wait for the GPU, between checks that it is alive, before giving the step up."""


class RamExperts:
    def __init__(self, offload: Offload, store: Store, memory: DeviceMemory, threads: int) -> None:
        self._offload, self._store, self._memory = offload, store, memory
        self._device, self.most_rows = memory.device, offload.rows
        layers, rows, used = len(offload.layers), offload.rows, offload.used
        self._mail = StagingBuffers(
            memory.view(offload.flags, layers, 2, 32).view(np.uint32),
            memory.view(offload.inputs, rows, offload.hidden),
            memory.view(offload.choices, layers, rows, used),
            memory.view(offload.shares, rows, used),
            memory.view(offload.host_places, layers, offload.experts),
            memory.view(offload.results, rows, offload.hidden),
        )
        self._mail.places[:] = EMPTY
        blocks = [experts.routed for experts in offload.layers]
        self.cpu = HostExperts(blocks, self._mail, threads)
        self.arrays = [stack.data for block in blocks for stack in block.matrices]
        self.caches = [ExpertCache(len(p.layers) * offload.experts, p.size) for p in offload.pools]

    def begin_step(self) -> None:
        self._mail.flags[:, :, 0] = 0

    def serve(self, turns: Sequence[HostTurn], tokens: int, outputs: int) -> None:
        """The turns are of consecutive layers."""
        rows, served = [outputs if turn.per_output else tokens for turn in turns], 0
        for _ in range(PATIENCE):
            served += self.cpu.serve(turns[0].layer + served, rows[served:], 1.0)
            if served == len(turns):
                return
            self._device.is_idle("compute")  # raises if a kernel has failed
        raise RuntimeError("the GPU stopped answering in the middle of a step")

    def release_gpu(self) -> None:
        """After a failed step, or the GPU would wait for ever."""
        self._mail.flags[:, 1, 0] = 1

    def end_step(self, tokens: int, outputs: int | None) -> None:
        """Learn from its routing. `outputs` is the last layer's rows, if it keeps only those."""
        offload, settled = self._offload, self._device.is_idle("copy")
        rows = min(tokens, offload.rows)
        for pool, cache in zip(offload.pools, self.caches, strict=True):
            layers = np.array(pool.layers)
            used = (
                self._mail.choices[layers, :rows]
                + offload.experts * np.arange(len(layers))[:, None, None]
            )
            if outputs is not None and outputs < rows and layers[-1] == len(offload.layers) - 1:
                used = np.concatenate([used[:-1], used[-1, :outputs]], axis=None)
            cache.observe(used.ravel(), rows, count_hits=tokens == rows)
            if settled:
                cache.arrived()
                self._send(pool, cache.admit(used.ravel()))
                self._mail.places[layers] = cache.places.reshape(len(layers), -1)

    def fill(self) -> None:
        self._device.enter()
        for pool, cache in zip(self._offload.pools, self.caches, strict=True):
            self._send(pool, cache.fill())
            self._device.wait("copy")
            cache.arrived()
            self._mail.places[list(pool.layers)] = cache.places.reshape(len(pool.layers), -1)

    def _send(self, pool: ExpertPool, arrivals: Arrivals) -> None:
        experts, places = arrivals
        stacks = self._offload.layers[pool.layers[0]].routed.matrices
        batch = min(MOST_ARRIVALS, *map(self._offload.per_buffer, stacks))
        for first in range(0, len(experts), batch):
            if first:
                self._device.wait("copy")  # the kernels have read the last batch's places
            run = places[first : first + batch]
            self._memory.view(pool.arrivals, len(run))[:] = run
            for command in self._copies(
                pool, experts[first : first + batch].tolist(), run.tolist()
            ):
                self._memory.run(command)

    def _copies(
        self, pool: ExpertPool, experts: list[int], places: list[int]
    ) -> Iterator[Copy | KernelLaunch]:
        offload = self._offload
        owners = [offload.layers[pool.layers[each // offload.experts]].routed for each in experts]
        for part, (room, buffer) in enumerate(zip(pool.stacks, offload.buffers, strict=True)):
            stack = owners[0].matrices[part]
            for index, (owner, expert) in enumerate(zip(owners, experts, strict=True)):
                data = owner.matrices[part].data[expert % offload.experts]
                direct = stack.type in FLOAT_TYPES
                target = (
                    room.at(places[index] * stored_bytes(stack))
                    if direct
                    else buffer.at(index * data.nbytes)
                )
                yield Copy(target, data, data.nbytes, "copy")
            if stack.type not in FLOAT_TYPES:
                shape = len(experts), *stack.shape[1:]
                yield self._store.repack(stack.type, shape, buffer, room, pool.arrivals, "copy")

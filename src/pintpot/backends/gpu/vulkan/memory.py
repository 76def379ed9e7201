"""A device's memory, in blocks of up to 1 GiB, behind addresses that run on from block to block.

Drivers refuse larger allocations, or cannot place them. So an arena is cut wherever nothing lies
across the cut. The host turns an arena's virtual address into the device's own when it records a
dispatch. For pages, slots and experts, whose numbers change from step to step, a shader does so
from a table of the blocks.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan import driver
from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.physical import (
    DEVICE_LOCAL,
    HOST_CACHED,
    HOST_COHERENT,
    HOST_VISIBLE,
    PhysicalDevice,
)
from pintpot.errors import GpuFullError

MAX_BLOCKS = 4096
VIRTUAL = 1 << 62
"""Added to a virtual address, which sets it apart from every address in RAM."""

_USAGE = 0x1 | 0x2 | 0x20 | 0x20000  # copies both ways, storage, and a device address
_WITH_ADDRESS = 2
_ORDINARY = DEVICE_LOCAL | HOST_VISIBLE | HOST_COHERENT | HOST_CACHED


class Block(NamedTuple):
    start: int  # a virtual address, or where it is mapped in RAM
    size: int
    buffer: int
    memory: int
    address: int  # the device's


class Allocator:
    def __init__(self, physical: PhysicalDevice, device: int) -> None:
        self._physical, self._vk, self._device = physical, physical.instance, device

    def allocate(self, size: int, start: int | None = None) -> Block:
        """On the GPU, or with no `start` in RAM that the GPU can reach."""
        size = max(size + -size % 4, 256)
        if size > self._physical.largest_allocation:
            raise GpuFullError(
                f"{self._physical.name} cannot allocate {size / 2**30:.1f} GiB in one piece",
                "Lower -ub, or use a smaller quant.",
            )
        info = vk.BufferCreateInfo(size=size, usage=_USAGE)
        buffer = self._vk.get("CreateBuffer", self._device, byref(info), None)
        with ExitStack() as undo:
            undo.callback(self._vk.DestroyBuffer, self._device, buffer, None)
            memory = self._memory_for(buffer, on_host=start is None)
            undo.callback(self._vk.FreeMemory, self._device, memory, None)
            self._vk.BindBufferMemory(self._device, buffer, memory, 0)
            if start is None:
                start = self._vk.get("MapMemory", self._device, memory, 0, size, 0)
            undo.pop_all()
        info = vk.BufferDeviceAddressInfo(buffer=buffer)
        address = self._vk.GetBufferDeviceAddress(self._device, byref(info))
        return Block(start, size, buffer, memory, address)

    def _memory_for(self, buffer: int, on_host: bool) -> int:
        needs = vk.MemoryRequirements()
        self._vk.GetBufferMemoryRequirements(self._device, buffer, byref(needs))
        for index in self._types(needs.memoryTypeBits, needs.size, on_host):
            info = vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            vk.chained(info, vk.MemoryAllocateFlagsInfo(flags=_WITH_ADDRESS))
            try:
                return self._vk.get("AllocateMemory", self._device, byref(info), None)
            except driver.VulkanError as error:
                if error.code not in driver.OUT_OF_MEMORY:
                    raise
        free = sum(heap.free for heap in self._physical.usable_heaps())
        raise GpuFullError(
            f"{self._physical.name} has no room for another {needs.size / 2**30:.1f} GiB, with "
            f"{free / 2**30:.1f} GiB free",
            "Close other programs that use it, lower -c, or raise --n-cpu-moe.",
        )

    def _types(self, allowed: int, size: int, on_host: bool) -> list[int]:
        """Best first. Past its heap's budget an allocation may succeed, and lose the device later.

        The CPU crawls through memory that is not cached, even on an integrated GPU.
        """
        types, heaps = self._physical.memory()
        needed = 0 if self._physical.is_unified else DEVICE_LOCAL
        wanted = [(DEVICE_LOCAL, True), (HOST_CACHED, False), (HOST_VISIBLE, False)]
        if on_host:
            needed = HOST_VISIBLE | HOST_COHERENT
            wanted = [(HOST_CACHED, True), (DEVICE_LOCAL, False)]
        usable = [
            ([bool(flags & flag) != is_set for flag, is_set in wanted], index)
            for index, (flags, heap) in enumerate(types)
            if allowed >> index & 1 and flags & needed == needed and not flags & ~_ORDINARY
            if on_host or heaps[heap].free >= size
        ]
        return [index for _, index in sorted(usable)]

    def free(self, block: Block) -> None:
        self._vk.DestroyBuffer(self._device, block.buffer, None)
        self._vk.FreeMemory(self._device, block.memory, None)


def cut(size: int, boundaries: Sequence[int], most: int) -> Iterator[tuple[int, int]]:
    """Runs of up to `most` bytes. One is longer only if it has no boundary inside."""
    start, ends = 0, [*sorted(boundaries), size]
    while start < size:
        end = ends[max(bisect_right(ends, start + most) - 1, bisect_right(ends, start))]
        yield start, end
        start = end


class AddressSpace:
    """Every block of one open device."""

    def __init__(self, block_bits: int) -> None:
        self.block_bits = block_bits
        self.blocks: list[Block] = []  # in the order of their starts
        self._entries: list[tuple[int, int]] = []

    @property
    def next_arena(self) -> int:
        """So that the entry of address a is never before entry a >> block_bits."""
        return VIRTUAL + (len(self._entries) << self.block_bits)

    def add(self, block: Block) -> None:
        self.blocks = sorted([*self.blocks, block])
        if block.start >= VIRTUAL:
            entry = block.start - VIRTUAL, block.address
            self._entries += [entry] * cdiv(block.size, 1 << self.block_bits)
            assert len(self._entries) < MAX_BLOCKS

    def table(self) -> NDArray[np.uint64]:
        """For `locate` in `common.glsl`: each block's virtual address, and the device's."""
        return np.array(
            [*self._entries, *[(2**64 - 1, 0)] * (MAX_BLOCKS - len(self._entries))], np.uint64
        )

    def find(self, address: int) -> Block | None:
        """None for ordinary RAM. An empty thing may lie at the very end of an arena."""
        index = bisect_right(self.blocks, address, key=lambda block: block.start) - 1
        block = self.blocks[index]
        inside = index >= 0 and address < block.start + block.size + (address >= VIRTUAL)
        return block if inside else None

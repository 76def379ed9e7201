"""A Vulkan GPU as a `device.Device`."""

import ctypes
import struct
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu import commands
from pintpot.backends.gpu.commands import Buffer, KernelLaunch
from pintpot.backends.gpu.device import GRAPHS, Call
from pintpot.backends.gpu.sizes import BLOCK_BITS, cdiv
from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.context import context_of
from pintpot.backends.gpu.vulkan.launch import MAX_SECONDS, SECONDS, ShaderKernel
from pintpot.backends.gpu.vulkan.memory import MAX_BLOCKS, VIRTUAL, AddressSpace, Block
from pintpot.backends.gpu.vulkan.memory import cut as cut_into_blocks
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice
from pintpot.backends.gpu.vulkan.pipelines import COMPUTE_STAGE, PUSH_BYTES, Build
from pintpot.backends.gpu.vulkan.staging import Staging
from pintpot.backends.gpu.vulkan.streams import Piece, RecordedGraph, Stream
from pintpot.backends.gpu.vulkan.variants import PLAIN, Variants
from pintpot.errors import DeviceError

MAX_WORKGROUPS = 65535
"""Along one axis of a dispatch: the least that Vulkan promises."""

_COPY_RATE = 3e9  # bytes a second, over a slow bus
_COMPUTE_PIPELINE = 1


@dataclass(frozen=True)
class Commands:
    """A `Call` that a graph can hold."""

    stream: Stream
    pieces: Sequence[Piece]

    def __call__(self) -> None:
        self.stream.append(self.pieces)


class VulkanDevice:
    def __init__(
        self, physical: PhysicalDevice, variants: Variants, block_bits: int = BLOCK_BITS
    ) -> None:
        # Vulkan has no sound way for a queue to wait on the host's memory, so events stand in.
        self.features = {GRAPHS}
        self.physical, self._variants = physical, variants
        self._context = context = context_of(physical)
        self._vk, self._allocator = context.vk, context.allocator
        self.streams = {name: Stream(context, name) for name in context.queues}
        self._space = AddressSpace(block_bits)
        self._owned: list[Block] = []
        self._arrays: list[NDArray[np.uint8]] = []
        self._events: dict[str, tuple[Stream, int]] = {}
        self._builds: dict[ShaderKernel, Build] = {}
        self._staging = {
            name: Staging(stream, lambda size: self._own(self._allocator.allocate(size)))
            for name, stream in self.streams.items()
        }
        self._table = self._own(self._allocator.allocate(16 * MAX_BLOCKS, start=0))
        self._new_table = self.allocate_host(16 * MAX_BLOCKS)

    def _own(self, block: Block) -> Block:
        self._owned.append(block)
        return block

    def make_current(self) -> None:
        pass

    def allocate(self, size: int, boundaries: Sequence[int] = ()) -> int:
        base, compute = self._space.next_arena, self.streams["compute"]
        for start, end in cut_into_blocks(max(size, 1), boundaries, 1 << self._space.block_bits):
            block = self._own(self._allocator.allocate(end - start, base + start))
            self._space.add(block)
            fill = partial(self._fill, block)
            compute.append([Piece(fill, True, block.size / _COPY_RATE / 10)])
        table = self._space.table().view(np.uint8).ravel()
        self._new_table[: table.size] = table
        source = self._block(self._new_table.ctypes.data)
        compute.append([self._copy(self._table, 0, source, 0, table.size)])
        self.synchronize("compute")
        return base

    def _fill(self, block: Block, buffer: int) -> None:
        self._vk.CmdFillBuffer(buffer, block.buffer, 0, block.size, 0)

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        block = self._allocator.allocate(size)
        self._space.add(block)
        memory = (ctypes.c_ubyte * size).from_address(block.start)
        weakref.finalize(memory, self._allocator.free, block).atexit = False
        self._arrays.append(np.ctypeslib.as_array(memory))
        self._arrays[-1][:] = 0
        return self._arrays[-1]

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        """Drivers do not import a mapped file."""
        return False

    def load(self, kernels: Collection[ShaderKernel]) -> None:
        facts = self.physical.matrix_shape, self._space.block_bits
        new = {
            kernel: Build.of(kernel, PLAIN if kernel.plain else self._variants, *facts)
            for kernel in set(kernels) - self._builds.keys()
        }
        self._context.pipelines.load(set(new.values()))
        self._builds |= new

    def launch(self, command: KernelLaunch, values: Mapping[str, int | float], early: bool) -> Call:
        """A grid that is too wide, or might take too long, is cut along its first axis."""
        build, (across, *others) = self._builds[command.kernel], (*command.grid, 1, 1)[:3]
        assert max(others) <= MAX_WORKGROUPS
        pipeline = self._context.pipelines.handles[build]
        seconds = values[SECONDS] * self.physical.slowness
        layout = spirv.shader(build.file).arguments
        packed = self._pack(layout, command, values)
        each = min(cdiv(across, int(seconds / MAX_SECONDS) + 1), MAX_WORKGROUPS)
        pieces = []
        for first in range(0, across, each):
            struct.pack_into("<I", packed, layout["first_workgroup"].offset, first)
            grid = min(each, across - first), *others
            record = partial(self._dispatch, pipeline, bytes(packed), grid)
            pieces.append(Piece(record, False, seconds * grid[0] / across))
        return Commands(self.streams[command.stream], pieces)

    def _pack(
        self,
        layout: Mapping[str, spirv.Argument],
        command: KernelLaunch,
        values: Mapping[str, int | float],
    ) -> bytearray:
        packed, scratch = bytearray(PUSH_BYTES), 0
        # A driver may load through an address ahead of the branch that skips it, so none is null.
        # `blocks` is among these, and is never given.
        for offset, kind in layout.values():
            if kind == "2I":
                struct.pack_into("<Q", packed, offset, self._table.address)
        for name, given in command.arguments.items():
            if name == SECONDS:
                continue
            (offset, kind), value = layout[name], values[name]
            if isinstance(given, Buffer) and kind == "I":
                assert given.arena == "scratch" and given.offset % 4 == 0, name
                scratch, value = int(value) - given.offset, given.offset // 4
            elif kind == "2I":
                block = self._block(int(value))
                kind, value = "Q", block.address + value - block.start
            elif kind == "2i":
                kind, value = "Q", value - VIRTUAL
            struct.pack_into(f"<{kind}", packed, offset, value)
        if scratch:
            struct.pack_into("<Q", packed, layout["scratch"].offset, self._block(scratch).address)
        return packed

    def _block(self, address: int) -> Block:
        block = self._space.find(address)
        assert block, "the GPU cannot reach that address"
        return block

    def _dispatch(self, pipeline: int, packed: bytes, grid: tuple[int, ...], buffer: int) -> None:
        layout = self._context.pipelines.layout
        self._vk.CmdBindPipeline(buffer, _COMPUTE_PIPELINE, pipeline)
        self._vk.CmdPushConstants(buffer, layout, COMPUTE_STAGE, 0, PUSH_BYTES, packed)
        self._vk.CmdDispatch(buffer, *grid)

    def copy(self, target: int, source: int, size: int, stream: commands.Stream) -> Call:
        to, start = self._block(target), self._space.find(source)
        if not start:
            return partial(self._stage, to, target - to.start, source, size, stream)
        piece = self._copy(to, target - to.start, start, source - start.start, size)
        return Commands(self.streams[stream], [piece] if size else [])

    def _copy(self, to: Block, at: int, source: Block, start: int, size: int) -> Piece:
        assert at + size <= to.size and start + size <= source.size
        region = vk.BufferCopy(srcOffset=start, dstOffset=at, size=size)

        def record(buffer: int) -> None:
            self._vk.CmdCopyBuffer(buffer, source.buffer, to.buffer, 1, ctypes.byref(region))

        return Piece(record, True, size / _COPY_RATE)

    def _stage(self, to: Block, at: int, source: int, size: int, stream: commands.Stream) -> None:
        for block, start, count in self._staging[stream].carry(source, size):
            self.streams[stream].append([self._copy(to, at, block, start, count)])
            at += count

    def record_event(self, name: str, stream: commands.Stream) -> Call:
        def call() -> None:
            self._events[name] = self.streams[stream], self.streams[stream].flush()

        return call

    def wait_event(self, name: str, stream: commands.Stream) -> Call:
        def call() -> None:
            if name in self._events:
                self.streams[stream].wait_for(*self._events[name])

        return call

    def synchronize_event(self, event: str) -> None:
        stream, value = self._events.get(event, (self.streams["compute"], 0))
        self.streams["copy"].flush()
        stream.reach(value, spin=not self.physical.is_unified)

    def write_flag(self, address: int) -> NoReturn:
        raise AssertionError("MEMORY_OPERATIONS is not among its features")

    wait_flag = write_flag

    def capture(self, calls: Sequence[Call]) -> RecordedGraph:
        pieces: list[Piece] = []
        for call in calls:
            assert isinstance(call, Commands)
            pieces += call.pieces
        return RecordedGraph(self.streams["compute"], pieces)

    def _flush(self, stream: commands.Stream) -> int:
        """Both, so that no copy waits unsent while the host waits for the kernels."""
        return {name: each.flush() for name, each in self.streams.items()}[stream]

    def is_idle(self, stream: commands.Stream) -> bool:
        return self.streams[stream].has_reached(self._flush(stream))

    def synchronize(self, stream: commands.Stream) -> None:
        self.streams[stream].reach(self._flush(stream))

    def time(self, calls: Sequence[Call]) -> float:
        """By the host's clock, less the time of a submission that does nothing."""
        nothing = Commands(self.streams["compute"], [Piece(lambda buffer: None, False, 0)])
        busy, idle = (self._time(self.capture(each)) for each in (calls, [nothing]))
        return max(busy - idle, busy / 100)

    def _time(self, graph: RecordedGraph) -> float:
        times = []
        for _ in range(4):
            self.synchronize("compute")
            began = time.perf_counter()
            graph.launch()
            self.streams["compute"].reach(self._flush("compute"), not self.physical.is_software)
            times.append(time.perf_counter() - began)
        graph.close()
        return min(times)

    def memory_used(self) -> int:
        return sum(heap.size - heap.free for heap in self.physical.usable_heaps())

    def close(self) -> None:
        with suppress(DeviceError):
            self.synchronize("compute")
            self.synchronize("copy")
        if any(stream.has_hung for stream in self.streams.values()):
            return  # it may still be using its memory
        while self.streams:
            self.streams.popitem()[1].close()
        while self._staging:
            self._staging.popitem()[1].close()
        while self._owned:
            self._allocator.free(self._owned.pop())
        self._arrays, self._new_table = [], np.empty(0, np.uint8)

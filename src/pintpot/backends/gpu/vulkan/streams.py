"""A stream of commands, as command buffers that a timeline semaphore counts off.

Every command follows a barrier, so each sees all that came before it. The kernels are fused until
no two neighbours could run side by side anyway.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref
from typing import NamedTuple

from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.context import Context
from pintpot.backends.gpu.vulkan.driver import VulkanError
from pintpot.backends.gpu.vulkan.launch import MAX_SECONDS
from pintpot.backends.gpu.waiting import DeviceTimeoutError, wait_until, watchdog
from pintpot.errors import DeviceError

_SHADER, _TRANSFER, _HOST, _ALL_COMMANDS = 0x800, 0x1000, 0x4000, 0x10000
_WRITES, _ACCESSES = {_SHADER: 0x40, _TRANSFER: 0x1000}, {_SHADER: 0x60, _TRANSFER: 0x1800}
_WRITES[_SHADER | _TRANSFER], _ACCESSES[_HOST] = 0x1040, 0x2000
_RESETTABLE, _TIMELINE = 2, 1
_BLOCKING_NANOSECONDS = 50_000_000


class Piece(NamedTuple):
    """One command, which `record` puts in the command buffer that it is given."""

    record: Callable[[int], None]
    is_copy: bool
    seconds: float  # at most: see `launch.MAX_SECONDS`


class Stream:
    def __init__(self, context: Context, name: str) -> None:
        self._context, self._vk, self._queue = context, context.vk, context.queues[name]
        self._queue_submit = watchdog().watched("The GPU's driver", self._vk.QueueSubmit)
        info = vk.CommandPoolCreateInfo(flags=_RESETTABLE, queueFamilyIndex=context.family)
        self._pool = self._vk.get("CreateCommandPool", context.device, byref(info), None)
        info = vk.SemaphoreCreateInfo()
        vk.chained(info, vk.SemaphoreTypeCreateInfo(semaphoreType=_TIMELINE))
        self.semaphore = self._vk.get("CreateSemaphore", context.device, byref(info), None)
        self.submitted = self._reached = 0  # the semaphore's values
        self.has_hung = False
        self._pending: list[Piece] = []
        self._pending_seconds = 0.0
        self._awaited: dict[int, int] = {}  # other streams' semaphores, for the next submission
        self._used: deque[tuple[int, int]] = deque()  # command buffers, free from that value on

    def append(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if self._pending_seconds + piece.seconds > MAX_SECONDS:
                self.flush()
            self._pending.append(piece)
            self._pending_seconds += piece.seconds

    def flush(self) -> int:
        """Returns the value at which everything so far is done."""
        if self._pending:
            pieces, self._pending, self._pending_seconds = self._pending, [], 0
            self.submit(buffer := self.record(pieces))
            self.release(buffer)
        return self.submitted

    def record(self, pieces: Sequence[Piece]) -> int:
        if self._used and self.has_reached(self._used[0][0]):
            _, buffer = self._used.popleft()
        else:
            info = vk.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
            buffer = self._vk.get("AllocateCommandBuffers", self._context.device, byref(info))
        self._vk.BeginCommandBuffer(buffer, byref(vk.CommandBufferBeginInfo()))
        stage = 0
        for piece in pieces:
            before, stage = stage, _TRANSFER if piece.is_copy else _SHADER
            # Between two dispatches, the barrier need not wait for the copy engine.
            self._barrier(
                buffer, _SHADER if before == stage == _SHADER else _SHADER | _TRANSFER, stage
            )
            piece.record(buffer)
        self._barrier(buffer, _SHADER | _TRANSFER, _HOST)
        self._vk.EndCommandBuffer(buffer)
        return buffer

    def _barrier(self, buffer: int, before: int, after: int) -> None:
        barrier = vk.MemoryBarrier(srcAccessMask=_WRITES[before], dstAccessMask=_ACCESSES[after])
        self._vk.CmdPipelineBarrier(buffer, before, after, 0, 1, byref(barrier), 0, None, 0, None)

    def release(self, buffer: int) -> None:
        self._used.append((self.submitted, buffer))

    def submit(self, buffer: int) -> None:
        awaited, self._awaited = self._awaited, {}
        values = vk.TimelineSemaphoreSubmitInfo(
            waitSemaphoreValueCount=len(awaited),
            pWaitSemaphoreValues=vk.array("u64", *awaited.values()),
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=vk.array("u64", self.submitted + 1),
        )
        info = vk.SubmitInfo(
            pNext=values,
            waitSemaphoreCount=len(awaited),
            pWaitSemaphores=vk.array("u64", *awaited),
            pWaitDstStageMask=vk.array("u32", *[_ALL_COMMANDS] * len(awaited)),
            commandBufferCount=1,
            pCommandBuffers=vk.array("u64", buffer),
            signalSemaphoreCount=1,
            pSignalSemaphores=vk.array("u64", self.semaphore),
        )
        with self._noting_loss(), self._context.submitting:
            self._queue_submit(self._queue, 1, byref(info), 0)
        self.submitted += 1

    def wait_for(self, other: "Stream", value: int) -> None:
        """Later commands start once `other` has reached a value that it has already submitted."""
        if other is not self and value:
            self.flush()
            self._awaited[other.semaphore] = max(value, self._awaited.get(other.semaphore, 0))

    def has_reached(self, value: int, nanoseconds: int = 0) -> bool:
        if value > self._reached:
            semaphores, values = vk.array("u64", self.semaphore), vk.array("u64", value)
            info = vk.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=semaphores, pValues=values)
            with self._noting_loss():
                if not self._vk.WaitSemaphores(self._context.device, byref(info), nanoseconds):
                    self._reached = value
        return value <= self._reached

    def reach(self, value: int, spin: bool = False) -> None:
        """To `spin` saves the time that a thread takes to wake, and costs a core."""
        if self.has_hung:
            raise DeviceTimeoutError
        try:
            wait_until(lambda: self.has_reached(value, 0 if spin else _BLOCKING_NANOSECONDS))
        except DeviceTimeoutError:
            self.has_hung = self._context.is_lost = True
            raise

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        if self._context.is_lost:
            raise DeviceError("the device was lost")
        try:
            yield
        except VulkanError:
            self._context.is_lost = True
            raise

    def close(self) -> None:
        self._vk.DestroyCommandPool(self._context.device, self._pool, None)
        self._vk.DestroySemaphore(self._context.device, self.semaphore, None)


class RecordedGraph:
    """Command buffers that are recorded once. There is one, unless it might meet the watchdog."""

    def __init__(self, stream: Stream, pieces: Sequence[Piece]) -> None:
        self._stream, self._done_at = stream, 0
        runs: list[list[Piece]] = []
        seconds = 0.0
        for piece in pieces:
            seconds += piece.seconds
            if not runs or seconds > MAX_SECONDS:
                runs.append([])
                seconds = piece.seconds
            runs[-1].append(piece)
        self._buffers = [stream.record(run) for run in runs]

    def launch(self) -> None:
        self._stream.flush()
        self._stream.reach(self._done_at)  # a command buffer cannot be queued twice at once
        for buffer in self._buffers:
            self._stream.submit(buffer)
        self._done_at = self._stream.submitted

    def close(self) -> None:
        while self._buffers:
            self._stream.release(self._buffers.pop())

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
_BARRIERS = {  # from the writes of some stages, to the reads and writes of another
    (before, after): vk.MemoryBarrier(srcAccessMask=writes, dstAccessMask=accesses)
    for before, writes in {_SHADER: 0x40, _SHADER | _TRANSFER: 0x1040}.items()
    for after, accesses in {_SHADER: 0x60, _TRANSFER: 0x1800, _HOST: 0x2000}.items()
}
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
        self._awaited: tuple[int, int] | None = None  # the other stream's semaphore, and its value
        self._used: deque[tuple[int, int]] = deque()  # command buffers, free from that value on

        # With experts in RAM a token takes 80 submissions, so these are made only once.
        own, *cells = (vk.array("u64", value) for value in (self.semaphore, 0, 0, 0, 0, 0))
        self._buffer, self._signalled, self._other, self._other_value, self._wanted = cells
        self._wait = vk.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=own, pValues=self._wanted)
        self._values = vk.TimelineSemaphoreSubmitInfo(
            pWaitSemaphoreValues=self._other_value,
            signalSemaphoreValueCount=1,
            pSignalSemaphoreValues=self._signalled,
        )
        self._submit = vk.SubmitInfo(
            pNext=self._values,
            pWaitSemaphores=self._other,
            pWaitDstStageMask=vk.array("u32", _ALL_COMMANDS),
            commandBufferCount=1,
            pCommandBuffers=self._buffer,
            signalSemaphoreCount=1,
            pSignalSemaphores=own,
        )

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
        barrier = _BARRIERS[before, after]
        self._vk.CmdPipelineBarrier(buffer, before, after, 0, 1, byref(barrier), 0, None, 0, None)

    def release(self, buffer: int) -> None:
        self._used.append((self.submitted, buffer))

    def submit(self, buffer: int) -> None:
        self._submit.waitSemaphoreCount = self._values.waitSemaphoreValueCount = bool(self._awaited)
        self._buffer[0], self._signalled[0] = buffer, self.submitted + 1
        self._other[0], self._other_value[0] = self._awaited or (0, 0)
        self._awaited = None
        with self._noting_loss(), self._context.submitting:
            self._queue_submit(self._queue, 1, byref(self._submit), 0)
        self.submitted += 1

    def wait_for(self, other: "Stream", value: int) -> None:
        """Later commands start once `other` has reached a value that it has already submitted."""
        if other is not self and value:
            self.flush()
            self._awaited = max((other.semaphore, value), self._awaited or (0, 0))

    def has_reached(self, value: int, nanoseconds: int = 0) -> bool:
        if value > self._reached:
            self._wanted[0], info = value, self._wait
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

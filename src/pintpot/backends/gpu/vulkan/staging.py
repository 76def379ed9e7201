"""Carries copies from ordinary RAM, which the GPU cannot reach, such as a mapped file's experts."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from pintpot.backends.gpu.vulkan.memory import Block
from pintpot.backends.gpu.vulkan.streams import Stream

BUFFER_BYTES, BUFFERS = 16 << 20, 4
_THREADS, _THREAD_BYTES = 4, 4 << 20  # one core does not fill the bus


class Staging:
    """The CPU fills one buffer while the GPU empties the others. They are made when first used."""

    def __init__(self, stream: Stream, allocate: Callable[[int], Block]) -> None:
        self._stream, self._allocate = stream, allocate
        self._full: deque[tuple[Block, int]] = deque()  # each is free from that value on
        self._block: Block | None = None
        self._used = 0
        self._copiers = ThreadPoolExecutor(_THREADS, "pintpot-staging")

    def carry(self, source: int, size: int) -> Iterator[tuple[Block, int, int]]:
        """Each run's buffer, its offset there and its size. Queue its copy before the next."""
        end = source + size
        while source < end:
            if not self._block or self._used == BUFFER_BYTES:
                self._block, self._used = self._next(), 0
            count = min(end - source, BUFFER_BYTES - self._used)
            self._copy(self._block.start + self._used, source, count)
            yield self._block, self._used, count
            source, self._used = source + count, self._used + count

    def _next(self) -> Block:
        if self._block:
            self._full.append((self._block, self._stream.flush()))
        if len(self._full) < BUFFERS:
            return self._allocate(BUFFER_BYTES)
        block, value = self._full.popleft()
        self._stream.reach(value)
        return block

    def _copy(self, target: int, source: int, size: int) -> None:
        def move(at: int) -> None:
            ctypes.memmove(target + at, source + at, min(_THREAD_BYTES, size - at))

        others = self._copiers.map(move, range(_THREAD_BYTES, size, _THREAD_BYTES))
        move(0)
        list(others)

    def close(self) -> None:
        self._copiers.shutdown()

"""Arenas once they are allocated: turns offsets into addresses, and commands into calls."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import (
    Buffer,
    Copy,
    DeviceCommand,
    KernelLaunch,
    RecordEvent,
    WaitEvent,
    WaitFlag,
    WriteFlag,
)
from pintpot.backends.gpu.device import Call, Device
from pintpot.backends.gpu.weights import UPLOAD_BYTES
from pintpot.formats.files import release_pages

_PIECE = 4 << 20
_DTYPES = {"u8": np.uint8, "fp16": np.float16, "i32": np.int32, "fp32": np.float32, "i64": np.int64}


class DeviceMemory:
    def __init__(
        self,
        device: Device,
        arena_bytes: Mapping[str, int],
        host_bytes: int,
        threads: int,
        boundaries: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """The last UPLOAD_BYTES of the host's arena carry copies to and from unpinned RAM.

        The driver would do that with one thread, and refuses bytes that are only partly pinned.
        """
        self.device = device
        self._host = device.allocate_host(host_bytes)
        self._pinned: list[NDArray[np.uint8]] = []
        self._bounce = self._host[-UPLOAD_BYTES:]
        self._copiers = ThreadPoolExecutor(threads, "pintpot-copy")
        self._sizes = {**arena_bytes, "host": host_bytes}
        sizes = dict(arena_bytes)
        if lends := "cache" in sizes:  # one allocation, so that the cache can reach into the pages
            sizes["cache"] = self._sizes["cache"] = sizes["cache"] + sizes.pop("pages")
        cuts = boundaries or {}
        self._bases = {name: device.allocate(n, cuts.get(name, ())) for name, n in sizes.items()}
        if lends:
            self._bases["pages"] = self._bases["cache"] + arena_bytes["cache"]
        self._bases["host"] = self._host.ctypes.data

    def add_pinned(self, arena: str, size: int) -> None:
        """Another arena in RAM that kernels can reach."""
        self._pinned.append(block := self.device.allocate_host(size))
        self._sizes[arena], self._bases[arena] = size, block.ctypes.data

    def address(self, buffer: Buffer) -> int:
        assert buffer.offset <= self._sizes[buffer.arena], f"{buffer} is outside its arena"
        return self._bases[buffer.arena] + buffer.offset

    def view(self, buffer: Buffer, *shape: int) -> NDArray[Any]:
        assert buffer.arena == "host"
        flat = np.frombuffer(self._host, _DTYPES[buffer.element], prod(shape), buffer.offset)
        return flat.reshape(shape)

    def upload(self, commands: Iterable[Copy | KernelLaunch]) -> None:
        for command in commands:
            if isinstance(command, Copy) and not isinstance(command.source, Buffer):
                self.write(command.target, command.source.reshape(-1))
                release_pages(command.source)
            else:
                self.run(command)
        self.device.synchronize("compute")

    def write(self, target: Buffer, data: NDArray[np.uint8]) -> None:
        for at in range(0, data.size, self._bounce.size):
            piece = data[at : at + self._bounce.size]
            self.device.synchronize("compute")
            self._copy_in_ram(self._bounce[: piece.size], piece)
            start = self.address(target) + at
            self.device.copy(start, self._bounce.ctypes.data, piece.size, "compute")()

    def read(self, source: Buffer, out: NDArray[np.uint8]) -> None:
        for at in range(0, out.size, self._bounce.size):
            piece, start = out[at : at + self._bounce.size], self.address(source) + at
            self.device.copy(self._bounce.ctypes.data, start, piece.size, "compute")()
            self.device.synchronize("compute")
            self._copy_in_ram(piece, self._bounce[: piece.size])

    def _copy_in_ram(self, target: NDArray[np.uint8], source: NDArray[np.uint8]) -> None:
        """Most of the time goes on page faults, which threads take side by side."""
        first, *rest = (slice(at, at + _PIECE) for at in range(0, source.size, _PIECE))
        others = [self._copiers.submit(np.copyto, target[at], source[at]) for at in rest]
        np.copyto(target[first], source[first])
        for other in others:
            other.result()

    def close(self) -> None:
        self._copiers.shutdown()
        self._pinned = []
        self._host = self._bounce = np.empty(0, np.uint8)

    def run(self, command: DeviceCommand) -> None:
        if isinstance(command, KernelLaunch):
            self.device.load([command.kernel])
        self.bind(command)()

    def bind(self, command: DeviceCommand, early: bool = False) -> Call:
        """With `early`, a kernel that knows how may start before the one before it ends."""
        device = self.device
        match command:
            case KernelLaunch(arguments=given):
                values = {
                    k: self.address(v) if isinstance(v, Buffer) else v for k, v in given.items()
                }
                return device.launch(command, values, early)
            case Copy(target, source, size, stream):
                start = self.address(source) if isinstance(source, Buffer) else source.ctypes.data
                return device.copy(self.address(target), start, size, stream)
            case RecordEvent(name, stream):
                return device.record_event(name, stream)
            case WaitEvent(name, stream):
                return device.wait_event(name, stream)
            case WriteFlag(flag):
                return device.write_flag(self.address(flag))
            case WaitFlag(flag):
                return device.wait_flag(self.address(flag))

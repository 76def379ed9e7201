"""An emulated GPU: RAM for memory, and Triton's interpreter for the same kernels.

Commands run at once and in order, so it shows wrong arithmetic and wrong addresses, and no races.
"""

import ctypes
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import KernelLaunch, Stream
from pintpot.backends.gpu.cuda.launch import TritonKernel
from pintpot.backends.gpu.device import Call, CaptureError, Graph

_ONE_AT_A_TIME = threading.Lock()  # Triton's interpreter is one object for the process


class InterpreterDevice:
    def __init__(self, arch: int = 86) -> None:
        """At `arch` 0, kernels take their portable fallbacks."""
        from pintpot.backends.gpu.cuda import emulation

        self.features: set[str] = set()
        self._run, self._arch = emulation.run, arch
        self._blocks: list[NDArray[np.uint8]] = []

    def make_current(self) -> None:
        pass

    def allocate(self, size: int, boundaries: Sequence[int] = ()) -> int:
        return self.allocate_host(size).ctypes.data

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        self._blocks.append(np.zeros(max(size, 1), np.uint8))
        return self._blocks[-1]

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        return False

    def load(self, kernels: Collection[TritonKernel]) -> None:
        pass

    def launch(self, command: KernelLaunch, values: Mapping[str, int | float], early: bool) -> Call:
        return partial(self.run, command.kernel, command.grid, values)

    def run(self, kernel: TritonKernel, grid: tuple[int, ...], values: Mapping[str, float]) -> None:
        bounds = [(block.ctypes.data, block.ctypes.data + block.size) for block in self._blocks]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            self._run(kernel, grid, values, self._arch, bounds)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> Call:
        return partial(ctypes.memmove, target, source, size)

    def record_event(self, name: str, stream: Stream) -> Call:
        return lambda: None

    def wait_event(self, name: str, stream: Stream) -> Call:
        return lambda: None

    def write_flag(self, address: int) -> Call:
        return partial(setattr, ctypes.c_uint32.from_address(address), "value", 1)

    def wait_flag(self, address: int) -> Call:
        def call() -> None:
            assert ctypes.c_uint32.from_address(address).value == 1, "a GPU would wait for ever"

        return call

    def capture(self, calls: Sequence[Call]) -> Graph:
        raise CaptureError("The interpreter has no graphs")

    def is_idle(self, stream: Stream) -> bool:
        return True

    def synchronize(self, stream: Stream) -> None:
        pass

    def synchronize_event(self, event: str) -> None:
        pass

    def time(self, calls: Sequence[Call]) -> float:
        began = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - began

    def memory_used(self) -> int:
        return sum(block.size for block in self._blocks)

    def close(self) -> None:
        self._blocks.clear()

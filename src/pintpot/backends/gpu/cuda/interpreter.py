"""A pretend GPU: RAM for memory, and Triton's interpreter for the very same kernels.

Commands run at once and in order, so it shows wrong arithmetic and wrong addresses, and no races.
"""

import ctypes
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.executor.commands import Kernel, Lane
from pintpot.backends.gpu.executor.device import Call, Graph

_ONE_AT_A_TIME = threading.Lock()  # Triton's interpreter is one object for the process


class Interpreter:
    def __init__(self, arch: int = 86) -> None:
        """At `arch` 0, kernels take their portable twins."""
        from pintpot.backends.gpu.cuda import emulation

        self._run, self._arch = emulation.run, arch
        self._blocks: list[NDArray[np.uint8]] = []

    def enter(self) -> None:
        pass

    def allocate(self, size: int) -> int:
        return self.allocate_host(size).ctypes.data

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        self._blocks.append(np.zeros(max(size, 1), np.uint8))
        return self._blocks[-1]

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        return False

    def prepare(self, kernels: Collection[Kernel]) -> None:
        pass

    def launch(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        arguments: Mapping[str, int | float],
        lane: Lane,
        early: bool,
    ) -> Call:
        def call() -> None:
            bounds = [(block.ctypes.data, block.ctypes.data + block.size) for block in self._blocks]
            with _ONE_AT_A_TIME, np.errstate(all="ignore"):
                self._run(kernel, grid, arguments, self._arch, bounds)

        return call

    def copy(self, target: int, source: int, size: int, lane: Lane) -> Call:
        return partial(_copy, target, source, size)

    def mark(self, name: str, lane: Lane) -> Call:
        return _nothing

    def follow(self, name: str, lane: Lane) -> Call:
        return _nothing

    def raise_flag(self, address: int) -> Call:
        return partial(setattr, ctypes.c_uint32.from_address(address), "value", 1)

    def await_flag(self, address: int) -> Call:
        def call() -> None:
            assert ctypes.c_uint32.from_address(address).value == 1, "a GPU would wait for ever"

        return call

    def capture(self, calls: Sequence[Call]) -> Graph | None:
        return None

    def is_idle(self, lane: Lane) -> bool:
        return True

    def wait(self, lane: Lane) -> None:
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


def _copy(target: int, source: int, size: int) -> None:
    ctypes.memmove(target, source, size)


def _nothing() -> None:
    pass

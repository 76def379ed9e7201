"""What the back end needs of a GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.executor.commands import Kernel, Lane

Call = Callable[[], None]
"""Queues one command, with its arguments as they were when it was made."""


class CaptureError(RuntimeError):
    """The calls cannot become a graph. They still work one by one."""


class Graph(Protocol):
    def launch(self) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    def enter(self) -> None:
        """Make this the calling thread's GPU, which every other method expects."""

    def allocate(self, size: int) -> int:
        """The address of that many zeros on the GPU. Raises SettingsError if it has no room."""

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        """Zeros in RAM that kernels can reach at the same address. They outlive `close`."""

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        """Try to page-lock them until `close`, so that copies are fast and need no CPU."""

    def prepare(self, kernels: Collection[Kernel]) -> None:
        """Compile and load those that are new."""

    def launch(
        self,
        kernel: Kernel,
        grid: tuple[int, ...],
        arguments: Mapping[str, int | float],
        lane: Lane,
        early: bool,
    ) -> Call: ...

    def copy(self, target: int, source: int, size: int, lane: Lane) -> Call: ...

    def mark(self, name: str, lane: Lane) -> Call: ...

    def follow(self, name: str, lane: Lane) -> Call: ...

    def raise_flag(self, address: int) -> Call: ...

    def await_flag(self, address: int) -> Call: ...

    def capture(self, calls: Sequence[Call]) -> Graph | None:
        """The compute lane's calls as one launch, or None on a device that has no graphs."""

    def is_idle(self, lane: Lane) -> bool: ...

    def wait(self, lane: Lane) -> None: ...

    def time(self, calls: Sequence[Call]) -> float:
        """The seconds that they take, at best, when repeated."""

    def memory_used(self) -> int: ...

    def close(self) -> None: ...

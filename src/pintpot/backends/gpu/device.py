"""What the executor needs of one open GPU: memory, streams and graphs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Kernel, KernelLaunch, Stream

Call = Callable[[], object]
"""Queues one command, with its arguments as they were when it was made."""


class DeviceError(RuntimeError):
    """A call to the driver failed. After a kernel's fault, every call does."""


class CaptureError(RuntimeError):
    """The calls cannot become a graph. They still work one by one."""


class Graph(Protocol):
    def launch(self) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    has_graphs: bool

    def make_current(self) -> None:
        """Make this the calling thread's GPU, which every other method expects."""

    def allocate(self, size: int) -> int:
        """The address of that many zeros on the GPU. Raises SettingsError if it has no room."""

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        """Zeros in RAM that kernels can reach at the same address. They outlive `close`."""

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        """Try to page-lock them until `close`, so that copies are fast and need no CPU."""

    def load(self, kernels: Collection[Kernel]) -> None:
        """Compile and load those that are new."""

    def launch(self, command: KernelLaunch, values: Mapping[str, int | float], early: bool) -> Call:
        """`values` are its arguments, with addresses. If `early`, it may overlap the last one."""

    def copy(self, target: int, source: int, size: int, stream: Stream) -> Call: ...

    def record_event(self, name: str, stream: Stream) -> Call: ...

    def wait_event(self, name: str, stream: Stream) -> Call: ...

    def write_flag(self, address: int) -> Call: ...

    def wait_flag(self, address: int) -> Call: ...

    def capture(self, calls: Sequence[Call]) -> Graph:
        """The compute stream's calls as one launch. Raises CaptureError."""

    def is_idle(self, stream: Stream) -> bool: ...

    def synchronize(self, stream: Stream) -> None: ...

    def time(self, calls: Sequence[Call]) -> float:
        """The seconds that they take, at best, when repeated."""

    def memory_used(self) -> int: ...

    def close(self) -> None: ...

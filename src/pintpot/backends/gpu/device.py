"""What the executor needs of one open GPU: memory, streams and graphs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Kernel, KernelLaunch, Stream

# Ways to be faster, each of which a device can do without.
GRAPHS = "graphs"
MEMORY_OPERATIONS = "stream memory operations"  # `write_flag` and `wait_flag`
OVERLAPPED_LAUNCHES = "overlapped launches"

Call = Callable[[], object]
"""Queues one command, with its arguments as they were when it was made."""


class CaptureError(RuntimeError):
    """The calls cannot become a graph. They still work one by one."""


class Graph(Protocol):
    def launch(self) -> None: ...

    def close(self) -> None: ...


class Device(Protocol):
    """Its methods and calls raise DeviceError, as does a wait of over `waiting.WAIT_SECONDS`."""

    features: set[str]  # those in use; one can be removed until the next step is recorded

    def make_current(self) -> None:
        """Make this the calling thread's GPU, which every other method expects."""

    def allocate(self, size: int, boundaries: Sequence[int] = ()) -> int:
        """The address of that many zeros on the GPU. Raises SettingsError if it has no room.

        Nothing that is stored there will lie across one of the `boundaries`.
        """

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

    def synchronize_event(self, event: str) -> None:
        """Wait for its latest `record_event`, if any. That must be outside any graph."""

    def time(self, calls: Sequence[Call]) -> float:
        """The seconds that they take, at best, when repeated."""

    def memory_used(self) -> int: ...

    def close(self) -> None: ...
